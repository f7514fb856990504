"""Which variants of a bundle fit a device, by the capabilities that it last reported."""

from dataclasses import dataclass
from functools import lru_cache

from msgspec import structs

from edgeward_bundles.matching import match, why_not
from edgeward_controller.domain.bundles.service import parsed_manifest
from edgeward_controller.store.tables import DeviceRow
from edgeward_protocol.capabilities import Capabilities
from edgeward_protocol.errors import NotFound, suggest
from edgeward_protocol.features import NAMED_VARIANTS
from edgeward_protocol.wire import decode, encode


@dataclass(frozen=True)
class DeviceFit:
    """The variants that fit one device."""

    variants: tuple[str, ...]
    why_not: str
    """About the variants that do not fit."""
    hardware: str | None = None
    """As in `Candidate`."""


@dataclass(frozen=True)
class Candidate:
    id: str
    hardware: str | None
    """Equal for devices that would run the same variants on the same silicon; None if none fits."""
    online: bool


class VariantMatcher:
    """Matches the variants of one manifest to devices. Like devices are matched once."""

    def __init__(self, payload: bytes, only: str | None = None) -> None:
        """With `only`, no other variant counts. Raises `NotFound` if the manifest has none of that name."""
        self.manifest = parsed_manifest(payload)
        self._requires = frozenset(self.manifest.requires)
        if only:
            variants = {one.name: one for one in self.manifest.variants}
            if only not in variants:
                release = f"{self.manifest.name}:{self.manifest.version}"
                raise NotFound(f'{release} has no variant "{only}"{suggest(only, variants)}')
            self.manifest = structs.replace(self.manifest, variants=(variants[only],))
            self._requires |= {NAMED_VARIANTS}
        self._matched = lru_cache(maxsize=1024)(self._match)

    def fit(self, device: DeviceRow) -> DeviceFit:
        if (identity := device.identity) is None:
            return DeviceFit((), "it has not reported its capabilities yet")
        if lacking := self._requires.difference(identity.features):
            return DeviceFit((), f"agent {identity.agent_version} lacks {', '.join(sorted(lacking))}: update the agent")
        # The device itself checks its disk, just before it downloads.
        return self._matched(encode(structs.replace(identity.capabilities, disk_bytes=None, disk_free_bytes=None)))

    def candidate(self, device: DeviceRow) -> Candidate:
        return Candidate(device.id, self.fit(device).hardware, device.online and not device.set_aside)

    def _match(self, encoded: bytes) -> DeviceFit:
        capabilities = decode(encoded, Capabilities, "capabilities")
        fits = match(self.manifest, capabilities)
        variants = tuple(fit.variant.name for fit in fits if not fit.mismatches)
        return DeviceFit(variants, why_not(fits), " ".join((capabilities.kind, *variants)) if variants else None)


variant_matcher = lru_cache(maxsize=32)(VariantMatcher)
"""By a manifest's bytes, and the variant that a policy names."""
