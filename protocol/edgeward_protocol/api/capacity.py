"""Whether a device can carry its live cameras, as estimated from what devices have reported."""

from typing import Literal

from msgspec import Struct

PROCESSOR = "cpu"


class ResourceLoad(Struct, frozen=True, kw_only=True):
    """What a device's cameras need of its processor, in cores, or of one accelerator, as a share of its time."""

    resource: str
    """`cpu`, or the provider of a variant, such as `dpu`."""
    least: float
    most: float | None
    """None if a part of the load has not been measured."""
    available: float
    """What there is, less a reserve for the work that is not measured."""


class Capacity(Struct, frozen=True, kw_only=True):
    """An estimate for one device, with all its live cameras and workloads."""

    device: str
    verdict: Literal["fits", "overloaded", "unknown"]
    reason: str
    """The figures in words, and what is not known."""
    cameras: int
    loads: tuple[ResourceLoad, ...] = ()
    worst_case: bool = False
    """A motion gate or crops make the load depend on the scene, and the figures are those of a busy one."""
    assumptions: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    """The ways out of an overload."""
    simulated: bool = False
