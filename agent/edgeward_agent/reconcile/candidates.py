"""Lists the variants and settings with which a bundle could run on this device now, given what else is on its FPGA."""

from contextlib import suppress

from msgspec.structs import replace

from edgeward_agent.context import DeviceContext
from edgeward_agent.fpga.conflicts import displaces, uses_fabric
from edgeward_agent.reconcile.autotune_rules import choices_for
from edgeward_agent.store.state import Design
from edgeward_agent.supervision.model_loader import Candidate, OverlayOwner, candidate_of, fits_here
from edgeward_bundles.manifest import Manifest
from edgeward_bundles.matching import Fit, Mismatch, why_not
from edgeward_protocol.errors import EdgewardError
from edgeward_system.resources import usable_cores


class Incompatible(EdgewardError):
    """No variant of the bundle can run on this device."""


def known_candidate(host: DeviceContext, digest: str, name: str, variants: tuple[str, ...]) -> Candidate | None:
    """Return the candidate that won here before, on the same hardware and software."""
    record = host.state.now.workloads.get(name)
    for release in filter(None, (record.serving, record.previous) if record else ()):
        if (release.manifest, release.identity) == (digest, host.identity) and release.would_win_among(variants):
            with suppress(EdgewardError):
                candidate = candidate_of(host, release)
                # The DPU that it needs may be one that it will program itself.
                if (candidate.lender or not candidate.fit.mismatches) and not _fpga_conflict(host, candidate):
                    return candidate
    return None


def all_candidates(
    host: DeviceContext, digest: str, manifest: Manifest, variants: tuple[str, ...], *, autotune: bool
) -> list[Candidate]:
    """Return every candidate that fits, or raise `Incompatible` with the reasons."""
    candidates: list[Candidate] = []
    unfit: list[Fit] = []
    for fit in fits_here(host, manifest):
        if variants and fit.variant.name not in variants:
            continue
        lender = _overlay_owner(host) if uses_fabric(fit.variant) and fit.variant.overlay is None else None
        choices = choices_for(fit.variant, host.capabilities, autotune=autotune, usable_cores=usable_cores())
        options = [Candidate(digest, manifest, fit, choice, lender) for choice in choices]
        if not fit.mismatches and (obstacle := _fpga_conflict(host, options[0])):
            fit = replace(fit, mismatches=(obstacle,))
        if fit.mismatches:
            unfit.append(fit)
        else:
            candidates += options
    if not candidates:
        raise Incompatible(why_not(unfit))
    return candidates


def is_narrowed(host: DeviceContext, manifest: Manifest, variants: tuple[str, ...]) -> bool:
    """Whether `variants` excludes one that would fit."""
    return bool(variants) and any(
        not fit.mismatches and fit.variant.name not in variants for fit in fits_here(host, manifest)
    )


def _fpga_conflict(host: DeviceContext, candidate: Candidate) -> Mismatch | None:
    for name, record in host.state.now.workloads.items():
        with suppress(EdgewardError):
            if record.serving and candidate.logic.overlay:
                theirs = candidate_of(host, record.serving).logic
                if not displaces(candidate.logic, theirs):
                    continue
                if name != candidate.manifest.name:
                    return Mismatch("fpga", "it free", f'it in use by the workload "{name}"')
                if theirs.overlay is None:
                    found = "one that the agent did not load, and could not put back; remove the workload first"
                    return Mismatch("fpga", "a design that can be restored", found)
    return None


def _overlay_owner(host: DeviceContext) -> OverlayOwner | None:
    """Find the release whose overlay is loaded now. A variant that runs on it must program it again after a reboot."""
    for record in host.state.now.workloads.values():
        for release in filter(None, (record.serving, record.previous)):
            with suppress(EdgewardError):
                logic = candidate_of(host, release).logic
                if logic.overlay and host.fpga.holds(logic):
                    return OverlayOwner(release.design or Design(release.manifest, release.choice.variant), logic)
    return None
