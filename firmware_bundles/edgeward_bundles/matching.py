"""Which variants a device can run, and exactly why not the others."""

from msgspec import Struct

from edgeward_bundles.manifest import Manifest, Variant
from edgeward_protocol.capabilities import Capabilities


class Mismatch(Struct, frozen=True):
    field: str
    needed: str
    found: str

    def __str__(self) -> str:
        return f"{self.field}: needs {self.needed}, found {self.found}"


class Fit(Struct, frozen=True, kw_only=True):
    variant: Variant
    mismatches: tuple[Mismatch, ...] = ()
    environment: dict[str, str] = {}
    """What the variant's worker needs set on this device."""


def match(manifest: Manifest, capabilities: Capabilities) -> list[Fit]:
    """One entry for each variant, in the order in which the device tries them."""
    return [_fit(variant, capabilities) for variant in manifest.variants]


def why_not(fits: list[Fit]) -> str:
    return "; ".join(
        f'variant "{fit.variant.name}": {", ".join(map(str, fit.mismatches))}' for fit in fits if fit.mismatches
    )


def _fit(variant: Variant, capabilities: Capabilities) -> Fit:
    installed = [runtime.name for runtime in capabilities.runtimes]
    if variant.runtime in installed:
        return Fit(variant=variant)
    return Fit(variant=variant, mismatches=(Mismatch("runtime", variant.runtime, ", ".join(installed) or "none"),))
