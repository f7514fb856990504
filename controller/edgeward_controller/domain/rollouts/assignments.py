"""Changes what one device is told to run. Every change is a new generation."""

import secrets

from sqlalchemy import select

from edgeward_controller.domain.benches.gate import bench_gate_of
from edgeward_controller.domain.bundles.service import manifest_of
from edgeward_controller.store.scopes import parse_stored
from edgeward_controller.store.tables import DeploymentRow, WorkloadRow
from edgeward_controller.store.unit_of_work import UnitOfWork
from edgeward_controller.store.workload_health import WorkloadHealth
from edgeward_protocol.api.deployments import UNDER_WAY_STATES, UNDONE_STATES, Action, Policy, RolloutState
from edgeward_protocol.features import NAMED_VARIANTS, SHADOW
from edgeward_protocol.mqtt.desired import DesiredWorkload, ShadowPolicy
from edgeward_protocol.mqtt.reported import ENDED_STATES, FAILED_STATES


def order(
    uow: UnitOfWork, workload: WorkloadRow, manifest: str | None, policy: Policy | None = None, *, retreat: bool = False
) -> None:
    """Tell the device to start a new attempt at `manifest`. None removes the workload."""
    # Random, so that an inventory restored from a backup cannot repeat an attempt.
    attempt = secrets.randbits(48)
    if manifest is None:
        workload.desired = DesiredWorkload(name=workload.name, attempt=attempt, remove=True)
    else:
        variant = policy.variant if policy and not retreat else _variant_named_before(uow, workload, manifest)
        policy = policy or Policy()
        # A device may serve a manifest that only it knows: one installed by hand, or pushed after a backup.
        bundle = uow.bundle(manifest)
        bench = bench_gate_of(uow.db, manifest, policy)
        features = [name for name, is_used in ((SHADOW, policy.shadow), (NAMED_VARIANTS, variant)) if is_used]
        cleared = bench.cleared(workload.device.capabilities.kind) if bench else ()
        workload.desired = DesiredWorkload(
            name=workload.name,
            manifest=manifest,
            attempt=attempt,
            requires=(*(manifest_of(bundle).requires if bundle else ()), *features),
            autotune=policy.autotune is not False,
            variants=(variant,) if variant else cleared,
            shadow=(policy.shadow_policy or ShadowPolicy()) if policy.shadow else None,
            max_rate=policy.max_rate,
            retreat=retreat,
            allow_change=bool(policy.allow_change) or _goes_back(workload, manifest, retreat=retreat),
        )
    workload.progressed = uow.now
    uow.new_generation(workload.device)


def _variant_named_before(uow: UnitOfWork, workload: WorkloadRow, manifest: str) -> str | None:
    """Return the variant with which a version was deployed to the device, so that a rollback or a pin keeps it."""
    known: dict[str, list[DeploymentRow]] = uow.db.info.setdefault(_variant_named_before, {})
    if manifest not in known:
        query = select(DeploymentRow).filter_by(manifest=manifest, action=Action.DEPLOY.value)
        found = list(uow.db.scalars(query.order_by(DeploymentRow.id.desc())))
        known[manifest] = found if any(one.policy.variant for one in found) else []
    for one in known[manifest]:
        is_to_come = one.state in UNDER_WAY_STATES and one.id == workload.deployment_id and not workload.released
        is_void = one.state in (*UNDONE_STATES, RolloutState.FAILED)
        if not (is_to_come or is_void) and parse_stored(one.selector).matches(workload.device.facts):
            return one.policy.variant
    return None


def _goes_back(workload: WorkloadRow, manifest: str, *, retreat: bool) -> bool:
    """Return whether the order leads to a version known to work, which the serving one is then no measure of."""
    if workload.outcomes.get(manifest):
        return retreat or workload.pin is not None
    # `rollback --version` can name any version at all.
    return retreat and not (workload.deployment and workload.deployment.manifest == manifest)


def release(uow: UnitOfWork, workload: WorkloadRow, policy: Policy, *, retreat: bool = False) -> None:
    """Let a device start on its target, as its wave begins."""
    workload.released = True
    workload.health = WorkloadHealth()
    if workload.serving not in (None, workload.target):
        workload.fallback = workload.serving
    order(uow, workload, workload.target, policy, retreat=retreat)


def fall_back_if_down(uow: UnitOfWork, workload: WorkloadRow) -> None:
    """Give a device that failed its target, and has nothing that works, what last worked, with its files."""
    if workload.device.loan:
        return
    answer, other = workload.answer, workload.serving or workload.fallback
    failed = answer and answer.manifest == workload.target and answer.state in FAILED_STATES
    if answer and failed and (answer.down or not answer.serving) and other not in (None, workload.target):
        workload.failure = answer
        order(uow, workload, other, retreat=True)


def cancel_older_work(uow: UnitOfWork, workload: WorkloadRow) -> None:
    """Keep a device whose wave is yet to come on what it serves, cancelling an unfinished update."""
    answer = workload.answer
    if (
        workload.desired
        and not workload.replaced_on_device
        and not workload.desired.remove
        and not (answer and answer.state in ENDED_STATES)
    ):
        order(uow, workload, workload.serving or workload.fallback)


def undo(uow: UnitOfWork, workload: WorkloadRow) -> None:
    """Send a device back after a halt or an abort. One with nothing to return to keeps what it serves."""
    verdict = workload.verdict
    if workload.pin or workload.withheld or (workload.released and verdict and verdict.state in FAILED_STATES):
        return
    if workload.released and (workload.fallback or not workload.serving):
        order(uow, workload, workload.fallback, retreat=True)
    elif workload.fallback and not workload.serving:
        order(uow, workload, workload.fallback)
