"""The base class of inference runtimes."""

from abc import ABC, abstractmethod
from pathlib import Path

from edgeward_bundles.folder import BundleFolder
from edgeward_bundles.manifest import Variant
from edgeward_inference.tensors import Tensors
from edgeward_protocol import capabilities
from edgeward_protocol.serving.proofs import Check


class Runtime(ABC):
    """Loads one variant's model in a worker process, and runs it.

    List a subclass in the entry point group `edgeward.runtimes`, under the name that variants give as `runtime`.
    Import the vendor's library at the top of its module: an ImportError there means that it is not installed.
    """

    is_reentrant = False
    """Whether several threads may be in `run` at once. Like the next two, `load` or `placement` may set it.

    On the CPU, camera frames then go to an instance loaded with `threads=1`, which should run them side by side. On
    an accelerator, one run then converts its tensors while another has the hardware.
    """
    hardware_batch = 1
    """How many independent rows a run computes in the time of one. Waiting frames fill them."""
    max_batch = 4
    """The rows with which to try batching frames, if the model's first dimension is free. With 1 it is not tried."""

    @staticmethod
    @abstractmethod
    def available() -> capabilities.Runtime | None:
        """Return this installation's name, version and providers, or None if it can run nothing here."""

    @abstractmethod
    def load(self, variant: Variant, release: BundleFolder, *, cache: Path, threads: int | None) -> None:
        """Load the variant's model. It is called once, before `run`.

        Args:
            variant: Has the model's path, the provider and the options.
            release: The bundle's verified files; `release.file(variant.model)` is the model.
            cache: An existing folder that outlives the worker, for compiled programs.
            threads: How many CPU threads to use, or None for the runtime's default.

        Raises:
            EdgewardError: The model cannot be loaded. The message is shown to the user.
        """

    @abstractmethod
    def run(self, inputs: Tensors) -> Tensors:
        """Run the model once.

        Args:
            inputs: Arrays by name, which already fit `variant.inputs`.

        Returns:
            Arrays by name. They must not be buffers that the next run overwrites.

        Raises:
            BadInput: The input is at fault, and not the device.
        """

    @abstractmethod
    def placement(self) -> float | None:
        """Return the measured share of the latest run that the accelerator did, or None on the CPU.

        It is called once, at the end of the warm-up.
        """

    def own_checks(self) -> list[Check]:
        """Return checks that replace the proof, for a variant with no model whose outputs could be compared."""
        return []
