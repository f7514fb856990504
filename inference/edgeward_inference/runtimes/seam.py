"""What a runtime implements. It is found by its name in the entry point group `edgeward.runtimes`."""

from abc import ABC, abstractmethod
from pathlib import Path

from edgeward_bundles.folder import BundleFolder
from edgeward_bundles.manifest import Variant
from edgeward_inference.dtypes import Tensors
from edgeward_protocol import capabilities
from edgeward_protocol.serving.proofs import Check


class Runtime(ABC):
    """Its module imports the vendor's library at the top: an ImportError means that it is not installed."""

    @staticmethod
    @abstractmethod
    def available() -> capabilities.Runtime | None:
        """What this machine's installation can do, or None if it can run nothing."""

    @abstractmethod
    def load(self, variant: Variant, release: BundleFolder, *, cache: Path, threads: int | None) -> None:
        """`cache` is an existing folder that outlives the worker."""

    @abstractmethod
    def run(self, inputs: Tensors) -> Tensors:
        """The inputs fit `variant.inputs`. The outputs must not be buffers that the next run overwrites."""

    @abstractmethod
    def placement(self) -> float | None:
        """The measured share of the latest run that the accelerator did; None for a variant that claims none.

        It is called once, at the end of the warm-up.
        """

    def own_checks(self) -> list[Check]:
        """The whole proof of a variant that has no model whose answers could be compared."""
        return []
