"""The manifest: the signed description of a bundle, with its variants, their requirements and its proof."""

import re

from msgspec import UNSET, Struct, UnsetType, structs

from edgeward_bundles.task import Task
from edgeward_protocol.errors import BadInput, TooLarge
from edgeward_protocol.names import Count, Digest, Word, check_version
from edgeward_protocol.serving.tensors import TensorSpec
from edgeward_protocol.wire import decode, encode
from edgeward_system.digests import digest_of

FLOAT_TOLERANCE = 0.02
HALF_TOLERANCE = 0.05
QUANTIZED_TOLERANCE = 0.35
"""Shares of the spread of the reference's output, by the variant's arithmetic; see docs/performance.md."""

VART_ML = "vart-ml"
"""The runtime of snapshots, for the NPU IP of a Versal AI Edge."""
CODE_RUNTIMES = ("torch",)
"""Those whose model files can run code as they load."""

WORD_BYTES = 4
ALL_BITS = 0xFFFFFFFF

MAX_MANIFEST_BYTES = 4 * 1024 * 1024

_BATCH_NAME = re.compile(r"n|b|.*batch.*", re.IGNORECASE)


class Needs(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a variant requires of a device. All that its files can tell is read from them, never typed."""

    ir_version: int | None = None
    opset: int | None = None
    min_runtime_version: str | None = None
    memory_bytes: int = 0
    cma_bytes: int = 0
    vram_bytes: int = 0
    instruction_sets: tuple[str, ...] = ()
    fingerprint: str | None = None
    """Of the DPU that the model was compiled for, as `0x...`."""
    overlay_kind: str | None = None
    """`cnn`, `transformer` or `custom`."""
    gfx: tuple[str, ...] = ()
    """Any one of these GPU targets will do; none means any GPU."""
    gfx_override: bool = False
    """A GPU of the same family may stand in through HSA_OVERRIDE_GFX_VERSION, if it passes the proof."""
    number_formats: tuple[str, ...] = ()
    """Names from `capabilities.Gpu.number_formats`, all of which the GPU must have."""
    stand_in: bool = False
    """The model was made by the simulator: no real device may take it."""


class Overlay(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A variant's design for programmable logic or AI Engines. Paths are those of the variant's `files`."""

    image: str
    """The .bit, .bin, .pdi or .xclbin that is programmed."""
    hwh: str | None = None
    xclbin: str | None = None
    dtbo: str | None = None
    shell: str | None = None
    part: str | None = None
    """The die, in lower case with its `xc`: `xck26`, `xc7z020`."""
    design: str | None = None
    uuid: str | None = None
    """Of its .xclbin."""
    firmware_name: str | None = None
    """The name under /lib/firmware at which its .dtbo looks for the image. It need not be the image's own."""
    partial: bool = False
    region: str | None = None
    """The reconfigurable partition that a partial design fills."""
    static: "Overlay | None" = None
    """The whole design that a partial one was built against. Without it, the one that is loaded is trusted."""
    kind: str = "custom"
    """`cnn`, `transformer` or `custom`."""
    fingerprint: str | None = None
    """Of the DPU in it, as `0x...`."""
    stand_in: bool = False
    """Made by the simulator: no real device may take it."""


class Port(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Maps a tensor that callers know to those of a model whose compiler renamed and reordered them."""

    name: str
    """One of the variant's `inputs` or `outputs`."""
    tensors: tuple[str, ...]
    """The compiled model's. Several are a detector's heads, whose cells follow one another in the output."""
    channels_first: bool = False
    """Callers have the channels right after the batch, and the compiled model has them last."""
    sigmoid_from: int | None = None
    """The channels from this one on still need the sigmoid that the compiled model left out."""


class Case(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One input of a proof, with its expected outputs. Both are paths among the manifest's `proof_files`."""

    input: str
    expected: str | None = None
    picture: bool = False
    """Otherwise the input is a .npy or .npz file."""
    sample: str | None = None
    """The name of the author's file. A seeded case has none, and is compared on tensors alone."""
    shapes: dict[str, tuple[int, ...]] = {}
    """Seeded tensors are stored as short patterns, which are repeated to fill these shapes."""
    inputs: dict[str, str] = {}
    """For a model with several sensors: each one's file, by its camera or input. `input` is then one of these."""


class Proof(Struct, frozen=True, kw_only=True):
    """The check that a variant must pass on a device before it serves."""

    reference: str | None = None
    """The digest of the model that gave the expected outputs."""
    cases: tuple[Case, ...] = ()
    tolerances: dict[str, float] = {}
    """By variant."""
    ignore: tuple[str, ...] = ()
    """Outputs, such as random ones, whose values are not compared. They must still be there, with no NaN."""
    min_agreement: float = 0.8
    """The share of the samples' classes or boxes that must match the reference's."""
    min_accelerator_share: float = 0.5
    max_p99_ms: float | None = None
    max_memory_bytes: int | None = None
    warm_up_s: float = 1800.0
    """The deadline for loading and warming up; a first compile for a GPU or NPU takes many minutes."""
    deadline_s: float = 600.0
    """The deadline for the proof itself."""

    def tolerance(self, variant: str) -> float:
        return self.tolerances.get(variant, FLOAT_TOLERANCE)


class RegisterStep(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One 32-bit register access in the proof of an overlay with no model. It has either `write` or `expect`."""

    name: str
    """For people: `adder.sum`, or `adder+0x20`."""
    address: int
    """Physical. The build has checked that the design answers there, as an access elsewhere can hang a board."""
    write: int | None = None
    expect: int | None = None
    mask: int = ALL_BITS
    within_ms: float = 0.0
    """How long the register may take to show what is expected."""


class Stream(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How the runtime `dma` sends a variant's one input through an AXI DMA, and receives its one output."""

    dma: str
    """The name of the DMA's block in the design."""
    address: int
    parameters: dict[str, str]
    """The DMA's build parameters from the .hwh, which PYNQ's driver takes."""
    input_format: str
    output_format: str
    """The number format on the stream: a NumPy type, or fixed point as in `fix16_15`."""
    before: tuple[RegisterStep, ...] = ()
    """Registers that are written before each transfer."""
    timeout_ms: float


class File(Struct, frozen=True, kw_only=True):
    """One file of a bundle."""

    path: str
    """Relative, with `/` between its parts."""
    digest: Digest
    size: Count


class Variant(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The files for one kind of silicon: a model, its runtime and perhaps an overlay."""

    name: Word
    runtime: Word
    provider: Word = "cpu"
    """Where the runtime runs the model: `cpu`, `migraphx`, `vitisai` or `dpu`."""
    options: dict[str, str] = {}
    """For the runtime."""
    model: str | None = None
    """The path of one of `files`."""
    overlay: Overlay | None = None
    files: tuple[File, ...]
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    ports: tuple[Port, ...] = ()
    """Where `inputs` and `outputs` lie in an .xmodel. With `postprocess`, its inputs take the outputs' place."""
    postprocess: str | None = None
    """The path of an ONNX model among `files`, which turns an .xmodel's outputs into `outputs` on the CPU."""
    needs: Needs = Needs()
    registers: tuple[RegisterStep, ...] = ()
    """The proof of a variant that has an overlay and no model."""
    stream: Stream | None = None
    """Only for the runtime `dma`. An agent that ignores this field lacks that runtime too."""
    independent_rows: bool | None = None
    """Whether the build showed that no row of the inputs changes another's answer. None if it did not test that."""


class Manifest(Struct, frozen=True, kw_only=True):
    """The signed description of a bundle. It has digests, never URLs, and no time, so equal builds are equal."""

    name: Word
    version: str
    requires: tuple[str, ...]
    """Names from `edgeward_protocol.features`. A field that old agents must not ignore comes with one."""
    variants: tuple[Variant, ...]
    task: Task | None = None
    proof: Proof = Proof()
    proof_files: tuple[File, ...] = ()
    """The files that `proof.cases` name."""
    prefer: Word = "speed"
    """What autotune looks for: `speed` or `energy`."""
    code_files: tuple[File, ...] | UnsetType = UNSET
    """Of a custom task."""

    def variant(self, name: str) -> Variant:
        return next(variant for variant in self.variants if variant.name == name)

    def files_for(self, *variants: Variant) -> tuple[File, ...]:
        """Return the files that a device fetches to prove and serve these variants."""
        files = (*(file for variant in variants for file in variant.files), *self.proof_files, *(self.code_files or ()))
        return tuple(dict.fromkeys(files))

    @property
    def files(self) -> tuple[File, ...]:
        return self.files_for(*self.variants)

    @property
    def content(self) -> str:
        """A digest of what the author gave. It leaves out what the build measured, which varies with the CPU."""
        computed = {case.expected for case in self.proof.cases}
        given = tuple(file for file in self.proof_files if file.path not in computed)
        variants = tuple(structs.replace(variant, independent_rows=None) for variant in self.variants)
        return digest_of(encode(structs.replace(self, version="", variants=variants, proof_files=given)))


def parse_manifest(payload: bytes) -> Manifest:
    """Decode and validate a manifest. It does not check signatures."""
    if len(payload) > MAX_MANIFEST_BYTES:
        raise TooLarge(f"the manifest has {len(payload)} bytes: the limit is {MAX_MANIFEST_BYTES}")
    manifest = decode(payload, Manifest, "the manifest")
    check_version(manifest.version)
    names = [variant.name for variant in manifest.variants]
    if not names or len(set(names)) < len(names):
        raise BadInput(f"the manifest of {manifest.name} needs one or more variants, each with a name of its own")
    paths = [check_path(file.path) for file in manifest.files]
    if len(set(paths)) < len(paths):
        raise BadInput(f"the manifest of {manifest.name} lists two different files under one path")
    return manifest


def check_path(path: str) -> str:
    """Return the path, or raise BadInput if it could leave the bundle's folder on any system."""
    if re.search(r"[\\:\x00-\x1f]", path) or any(part in ("", ".", "..") for part in path.split("/")):
        raise BadInput(f'"{path}" cannot be a path in a bundle: it must be relative, with no "..", ":" or backslash')
    return path


def runs_code(manifest: Manifest, variant: Variant) -> bool:
    """Whether serving this variant runs code that came with the bundle."""
    return bool(manifest.task and manifest.task.code) or variant.runtime in CODE_RUNTIMES


def names_a_batch(variant: Variant) -> bool:
    """Whether the first dimension of every input and output has one name, and that is a usual name for a batch."""
    firsts = {spec.shape[0] if spec.shape else None for spec in (*variant.inputs, *variant.outputs)}
    return len(firsts) == 1 and all(isinstance(name, str) and _BATCH_NAME.fullmatch(name) for name in firsts)


def has_batch(variant: Variant) -> bool:
    """Whether one caller's input may be split by rows. In a bundle whose build did not test that, the name decides."""
    return names_a_batch(variant) and variant.independent_rows is not False
