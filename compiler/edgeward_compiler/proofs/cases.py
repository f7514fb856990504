"""Finds the author's samples or generates reproducible seeded inputs, and runs the reference on them."""

import hashlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from msgspec import structs

from edgeward_bundles.manifest import Case
from edgeward_compiler.recipes.files import is_clutter, suggest_file
from edgeward_inference.proof.cases import PROOF_CONTEXT, OutputSummary, read_case, summarise_outputs
from edgeward_inference.proof.checks import why_empty
from edgeward_inference.sandbox.custom_code import CodeFailed
from edgeward_inference.tasks.pictures import PICTURE_SUFFIXES
from edgeward_inference.tensor_io import TENSOR_SUFFIXES, write_tensors
from edgeward_inference.tensors import STRING, Array, Tensors, is_float
from edgeward_inference.workload import NO_CONTEXT, Context, Workload
from edgeward_protocol.errors import BadInput, EdgewardError, TooLarge
from edgeward_protocol.serving.tensors import TensorSpec

MAX_SAMPLES = 256
"""Every device downloads and runs them all."""

_SUFFIXES = (*PICTURE_SUFFIXES, *TENSOR_SUFFIXES)

SEEDED_CASES = 3
MAX_SEEDED_ELEMENTS = 64_000_000
_PATTERN = 1021
"""A prime, so that the pattern falls differently on every row."""
_TOKENS = range(1000, 10_000)
"""A vocabulary starts with unused entries, on which an honest int8 model is far from its original."""
_WORDS = ("edge", "ward", "north gate", "Straße", "7", "a")

GIVE_SAMPLES = "give real inputs with --samples DIR, or `inputs` under [proof] in a bundle.toml"


def find_samples(place: Path, *, limit: int | None = MAX_SAMPLES) -> list[Path]:
    """List one file, or those in and below a folder, in the same order on every system."""
    if not place.exists():
        raise BadInput(f"the samples {place} do not exist{suggest_file(place)}")
    found = [place] if place.is_file() and place.suffix.lower() in _SUFFIXES else []
    for folder, folders, files in os.walk(place):
        folders[:] = sorted(name for name in folders if not is_clutter(Path(name)))
        paths = (Path(folder, name) for name in sorted(files))
        found += [path for path in paths if path.suffix.lower() in _SUFFIXES and not is_clutter(path)]
        if limit and len(found) > limit:
            raise TooLarge(f"{place} holds more than {limit} samples, and every device would run each: keep fewer")
    if not found:
        raise BadInput(f"{place} holds no sample: the proof needs files ending in {', '.join(_SUFFIXES)}")
    return found


@dataclass(frozen=True)
class Guess:
    """Sizes and values to try as inputs, since a model does not say which it accepts."""

    side: int
    """For dynamic dimensions other than the batch."""
    lowest: float
    integers: range
    channels: int | None
    """For the second of four dimensions, if it is dynamic."""


GUESSES = tuple(
    Guess(side, lowest, integers, channels)
    for side in (8, 64, 224, 1)
    for channels in (3, 1, None)
    for lowest, integers in (
        (-1.0, _TOKENS),
        (-1.0, range(10)),
        (0.05, range(2)),
        (0.05, range(1, 2)),
        (1.05, range(1)),
    )
)


def seeded_shapes(specs: Sequence[TensorSpec], guess: Guess) -> dict[str, tuple[int, ...]]:
    batches = {spec.shape[0] for spec in specs if spec.shape and len(spec.shape) > 1}

    def size(spec: TensorSpec, axis: int, declared: int | str | None) -> int:
        rank = len(spec.shape or ())
        if isinstance(declared, int):
            return declared
        if (axis == 0 and rank > 1) or (declared is not None and declared in batches):
            return 1
        return guess.channels if guess.channels and (rank, axis) == (4, 1) else guess.side

    return {
        spec.name: (1, guess.side) if spec.shape is None else tuple(size(spec, *each) for each in enumerate(spec.shape))
        for spec in specs
    }


def seeded_patterns(specs: Sequence[TensorSpec], guess: Guess, seed: int) -> Tensors:
    shapes = seeded_shapes(specs, guess)
    return {
        spec.name: _values(spec, guess, _noise(f"{seed}/{number}", min(_PATTERN, math.prod(shapes[spec.name]))))
        for number, spec in enumerate(specs)
    }


def seeded_picture(seed: int) -> bytes:
    """Return a PPM file of coloured patches. Scaled up, it has edges and areas, which plain noise lacks."""
    side = 6 << seed % 3
    patches = _noise(f"picture/{seed}", side * side * 3).reshape(-1, 3) * 150
    patches[:, seed % 3] += 105
    return f"P6 {side} {side} 255\n".encode() + patches.astype(np.uint8).tobytes()


def _noise(seed: str, count: int) -> Array:
    """Return values from 0 to 1, from a hash: NumPy's generators may change, and a default version must not."""
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(2 * count), "<u2").astype(np.float64) / 65536


def _values(spec: TensorSpec, guess: Guess, noise: Array) -> Array:
    if spec.dtype == STRING:
        return np.array([_WORDS[int(share * len(_WORDS))] for share in noise], str)
    if is_float(spec.dtype):
        return (guess.lowest + noise * (1 - guess.lowest if guess.lowest < 1 else 1)).astype(np.float32)
    if "mask" in spec.name.lower():
        return np.ones(len(noise), spec.dtype)
    if "token_type" in spec.name.lower():
        return np.zeros(len(noise), spec.dtype)
    integers = range(10) if guess.integers == _TOKENS and "input_ids" not in spec.name.lower() else guess.integers
    # Wide integers are usually indices, which must stay small; bytes are usually pixels.
    choices = {"bool": range(2), "uint8": range(256), "int8": range(-128, 128)}.get(spec.dtype, integers)
    return np.asarray(choices.start + np.floor(noise * len(choices)), spec.dtype)


@dataclass(frozen=True)
class ReferenceCase:
    """A proof case, with its input file and the reference's outputs."""

    case: Case
    source: Path
    expected: OutputSummary
    others: Mapping[str, Path] = field(default_factory=dict)
    """The files of further sensors, by their paths in the bundle."""

    @property
    def sources(self) -> dict[str, Path]:
        return {self.case.input: self.source, **self.others}


def answer_sample(workload: Workload, source: Path, number: int) -> ReferenceCase:
    suffix = source.suffix.lower()
    case = _case(f"sample-{number}", suffix, picture=suffix in PICTURE_SUFFIXES, sample=source.name)
    try:
        return _answer(workload, case, source)
    except (EdgewardError, OSError) as error:
        raise BadInput(f"the sample {source} cannot be used: {error}") from None


def answer_samples(workload: Workload, place: Path) -> list[ReferenceCase]:
    """Run the reference on the author's samples. Several sensors have a folder each, whose files pair up in order."""
    if len(names := sensor_names(workload)) < 2:
        return [answer_sample(workload, source, number) for number, source in enumerate(find_samples(place))]
    if missing := [name for name in names if not (place / name).is_dir()]:
        raise BadInput(f'{place} has no folder "{missing[0]}": the samples need one for each of {", ".join(names)}')
    columns = [find_samples(place / name) for name in names]
    if len({*map(len, columns)}) > 1:
        counts = ", ".join(f"{name} has {len(files)}" for name, files in zip(names, columns, strict=True))
        raise BadInput(f"the folders in {place} need as many samples each, but {counts}")
    answers = []
    for number, files in enumerate(zip(*columns, strict=True)):
        try:
            answers.append(_answer_together(workload, f"sample-{number}", files, sample=files[0].name))
        except (EdgewardError, OSError) as error:
            raise BadInput(f"the sample {files[0]} cannot be used: {error}") from None
    return answers


def sensor_names(workload: Workload) -> list[str]:
    """Return a task's cameras, and then the inputs that must be given beside them."""
    cameras = dict(workload.task.cameras or ()) if workload.task else {}
    if not cameras or (workload.code and workload.code.has_preprocess):
        return [*cameras]
    return [*cameras, *(spec.name for spec in workload.fed_inputs if spec.name not in cameras.values())]


def in_sequence(workload: Workload, answers: Sequence[ReferenceCase]) -> list[ReferenceCase]:
    """Answer the cases again as a device will, each with the state that those before it left."""
    return [replace(each, expected=_expected(workload, each.case, each.sources, PROOF_CONTEXT)) for each in answers]


def answer_seeded(workload: Workload, model: Path, scratch: Path) -> list[ReferenceCase]:
    """Run the reference on seeded inputs, trying one guess at their shapes and values after another."""
    faults: list[EdgewardError | str] = []
    takes_pictures = workload.task and workload.task.cameras != ()
    if len(names := sensor_names(workload)) > 1:
        pictures = [source for _, source in next(_pictures(scratch))]
        try:
            return [
                _answer_together(
                    workload, f"seeded-{seed}", [pictures[(seed + n) % SEEDED_CASES] for n in range(len(names))]
                )
                for seed in range(SEEDED_CASES)
            ]
        except EdgewardError as error:
            raise _unprovable(model, "pictures", error) from None
    for attempt in _pictures(scratch) if takes_pictures else _tensors(workload, scratch):
        try:
            answers = [_answer(workload, case, source) for case, source in attempt]
        except EdgewardError as error:
            faults.append(error)
            continue
        if not (empty := why_empty(None, [each.expected for each in answers], [])):
            return answers
        faults.append(empty)
    raise _unprovable(model, "inputs", faults[0] if faults else "its inputs are too large")


def _unprovable(model: Path, inputs: str, fault: EdgewardError | str) -> BadInput:
    """Explain why seeded inputs make no proof. Samples do not mend the bundle's code, so its error comes last."""
    if isinstance(fault, CodeFailed):
        return BadInput(f"the bundle's code fails on the proof's seeded {inputs}: {fault}")
    return BadInput(f"{model} cannot be proved on seeded {inputs} ({fault}): {GIVE_SAMPLES}")


def _case(
    stem: str,
    suffix: str,
    *,
    picture: bool = False,
    sample: str | None = None,
    shapes: dict[str, tuple[int, ...]] | None = None,
) -> Case:
    # No variant's name starts with an underscore.
    place = f"_proof/{stem}"
    return Case(input=place + suffix, expected=f"{place}.expected", picture=picture, sample=sample, shapes=shapes or {})


def _answer(workload: Workload, case: Case, source: Path) -> ReferenceCase:
    return ReferenceCase(case, source, _expected(workload, case, {case.input: source}))


def _answer_together(workload: Workload, stem: str, files: Sequence[Path], sample: str | None = None) -> ReferenceCase:
    sources = {f"_proof/{stem}-{number}{file.suffix.lower()}": file for number, file in enumerate(files)}
    inputs = dict(zip(sensor_names(workload), sources, strict=True))
    case = structs.replace(_case(stem, "", picture=True, sample=sample), input=next(iter(sources)), inputs=inputs)
    return ReferenceCase(case, files[0], _expected(workload, case, sources), sources)


def _expected(
    workload: Workload, case: Case, files: Mapping[str, Path], context: Context = NO_CONTEXT
) -> OutputSummary:
    expected = summarise_outputs(workload.answer(read_case(case, files.__getitem__), context))
    if expected.with_nan:
        raise BadInput(f'the reference gives NaN in output "{expected.with_nan[0]}"')
    return expected


def _pictures(scratch: Path) -> Iterator[Sequence[tuple[Case, Path]]]:
    attempt = []
    for seed in range(SEEDED_CASES):
        source = scratch / f"seeded-{seed}.ppm"
        source.write_bytes(seeded_picture(seed))
        attempt.append((_case(source.stem, source.suffix, picture=True), source))
    yield attempt


def _tensors(workload: Workload, scratch: Path) -> Iterator[Sequence[tuple[Case, Path]]]:
    tried = set()
    for guess in GUESSES:
        shapes = seeded_shapes(workload.fed_inputs, guess)
        patterns = [seeded_patterns(workload.fed_inputs, guess, seed) for seed in range(SEEDED_CASES)]
        identity = (*shapes.values(), *(array.tobytes() for array in patterns[0].values()))
        if identity in tried or sum(map(math.prod, shapes.values())) > MAX_SEEDED_ELEMENTS:
            continue
        tried.add(identity)
        attempt = []
        for seed, tensors in enumerate(patterns):
            source = scratch / f"seeded-{seed}.npz"
            write_tensors(source, tensors)
            attempt.append((_case(source.stem, source.suffix, shapes=shapes), source))
        yield attempt
