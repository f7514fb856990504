"""Loads one variant into a worker, for a proof and for serving alike."""

from dataclasses import dataclass

from edgeward_agent.context import DeviceContext
from edgeward_agent.fpga.arbiter import FpgaUser
from edgeward_agent.fpga.conflicts import uses_fabric
from edgeward_agent.store.state import Design, Release, RunChoice
from edgeward_agent.supervision.worker import Worker
from edgeward_bundles.manifest import Manifest, Variant
from edgeward_bundles.matching import CONFINEMENT, Fit, match
from edgeward_protocol.serving.proofs import ProofReport
from edgeward_protocol.serving.worker import Load, Loaded, Prove, Proved
from edgeward_system.digests import hexadecimal


@dataclass(frozen=True)
class OverlayOwner:
    """The release whose overlay a variant without its own runs on."""

    design: Design
    variant: Variant


@dataclass(frozen=True)
class Candidate:
    """A variant that fits this device, with the runtime and threads to run it on."""

    digest: str
    manifest: Manifest
    fit: Fit
    choice: RunChoice
    lender: OverlayOwner | None = None

    @property
    def variant(self) -> Variant:
        return self.fit.variant

    @property
    def logic(self) -> Variant:
        """The variant whose overlay, if any, this one runs on."""
        return self.lender.variant if self.lender else self.variant


def fits_here(host: DeviceContext, manifest: Manifest) -> list[Fit]:
    """Match each variant against this device and its free GPUs."""
    others = [gpu for name, gpu in host.gpus_in_use.copy().items() if name != manifest.name]
    return match(manifest, host.capabilities, gpus_in_use=others)


def candidate_of(host: DeviceContext, release: Release) -> Candidate:
    """Rebuild the candidate of a stored release."""
    manifest, design = host.releases.manifest(release.manifest), release.design
    fit = next(fit for fit in fits_here(host, manifest) if fit.variant.name == release.choice.variant)
    lender = OverlayOwner(design, host.releases.manifest(design.manifest).variant(design.variant)) if design else None
    return Candidate(release.manifest, manifest, fit, release.choice, lender)


def load(host: DeviceContext, worker: Worker, candidate: Candidate, *, afresh: bool = False) -> None:
    """Program the FPGA if needed, and load the model. `afresh` programs even a design that is loaded."""
    folder, choice = host.releases.folder(candidate.digest), candidate.choice
    if uses_fabric(candidate.variant):
        owner = candidate.lender.design.manifest if candidate.lender else candidate.digest
        if candidate.lender:
            host.releases.check_files(owner, candidate.logic.files)
        tenant = FpgaUser(candidate.manifest.name, candidate.logic, worker)
        host.fpga.admit(tenant, host.releases.folder(owner), host.capabilities, afresh=afresh)
    worker.workload = candidate.manifest.name
    request = Load(
        release=str(folder.path),
        variant=choice.variant,
        runtime=choice.runtime,
        threads=choice.threads,
        frame_runtime=choice.frame_runtime,
        # Only a stored release is ever loaded in spite of a mismatch.
        unconfined=any(mismatch.field == CONFINEMENT for mismatch in candidate.fit.mismatches),
        # What a runtime compiled is good for one driver only, and goes with its release.
        cache=str(folder.path / "cache" / hexadecimal(host.identity)[:16]),
    )
    worker.ask(request, Loaded, seconds=candidate.manifest.proof.warm_up_s)


def prove(worker: Worker, candidate: Candidate) -> ProofReport:
    return worker.ask(Prove(), Proved, seconds=candidate.manifest.proof.deadline_s)[0].report
