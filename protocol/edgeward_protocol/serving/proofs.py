"""What a device found when it proved a variant."""

from msgspec import Struct


class Check(Struct, frozen=True, kw_only=True):
    name: str
    passed: bool
    detail: str
    """What was found and what was needed."""


class ProofReport(Struct, frozen=True, kw_only=True):
    variant: str
    passed: bool
    reason: str = ""
    checks: tuple[Check, ...] = ()
    p50_ms: float | None = None
    p99_ms: float | None = None
    memory_bytes: int | None = None
    """The worker's peak."""
    accuracy: float | None = None
    """Agreement with the reference, from 0 to 1: of classes or boxes on samples, or else 1 less the tensors' error."""
    accelerator_share: float | None = None
