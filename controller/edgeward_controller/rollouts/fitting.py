"""What a bundle would do on a device, by the capabilities that the device last reported."""

from dataclasses import dataclass

from edgeward_bundles.manifest import Manifest
from edgeward_bundles.matching import match, why_not
from edgeward_controller.inventory.tables import DeviceRow
from edgeward_controller.rollouts.waves import Candidate


@dataclass(frozen=True)
class Prospect:
    variants: tuple[str, ...]
    why_not: str
    """About the variants that do not fit."""


def prospect(manifest: Manifest, device: DeviceRow) -> Prospect:
    if device.identity is None:
        return Prospect((), "it has not reported its capabilities yet")
    if lacking := sorted(set(manifest.requires) - set(device.identity.features)):
        return Prospect((), f"agent {device.identity.agent_version} lacks {', '.join(lacking)}: update the agent")
    fits = match(manifest, device.capabilities)
    return Prospect(tuple(fit.variant.name for fit in fits if not fit.mismatches), why_not(fits))


def candidate(manifest: Manifest, device: DeviceRow) -> Candidate:
    variants = prospect(manifest, device).variants
    hardware = " ".join((device.capabilities.kind, *variants)) if variants else None
    return Candidate(device.id, hardware, device.online and not device.set_aside)
