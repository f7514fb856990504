"""What a variant must show on a device before it serves."""

from msgspec import Struct


class Case(Struct, frozen=True, kw_only=True):
    """Both are paths among the manifest's `proof_files`."""

    input: str
    expected: str | None = None


class Proof(Struct, frozen=True, kw_only=True):
    reference: str | None = None
    """The digest of the model that gave the expected outputs."""
    cases: tuple[Case, ...] = ()
    warm_up_s: float = 1800.0
    """The deadline for loading and warming up; a first compile for a GPU or NPU takes many minutes."""
    deadline_s: float = 600.0
    """The deadline for the proof itself."""
