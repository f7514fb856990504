"""Records and lists the runs of bench suites."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from edgeward_controller.domain.benches.gate import regression_stands
from edgeward_controller.domain.benches.tables import BenchRow
from edgeward_controller.domain.bundles.service import manifest_of
from edgeward_controller.store.database import utc_datetime
from edgeward_controller.store.devices import find_device
from edgeward_controller.store.locks import Lock, lock
from edgeward_controller.store.tables import BundleRow, DeviceRow
from edgeward_controller.store.unit_of_work import UnitOfWork
from edgeward_protocol.api.benches import Benched, BenchResult, BenchRun, regressed_figures
from edgeward_protocol.errors import BadInput, Conflict, NotFound, suggest

_STILL_REGRESSED = "an earlier regression stands, and this run was compared with no baseline"


def record_run(uow: UnitOfWork, run: BenchRun, by: str) -> list[BenchResult]:
    if not (run.suite + run.summary).isprintable():
        raise BadInput("the name of a suite and the summary of its run must be printable text")
    lock(uow.db, Lock.RULES)
    uow.wakes_scheduler = True
    return [_record(uow, run, benched, by) for benched in dict.fromkeys(run.benched)]


def list_results(db: Session, name: str | None, suite: str | None, limit: int) -> list[BenchResult]:
    query = select(BenchRow, BundleRow, DeviceRow.name).select_from(BenchRow).join(BundleRow).join(DeviceRow)
    query = query.where(*(column == it for column, it in ((BundleRow.name, name), (BenchRow.suite, suite)) if it))
    return [_describe(*found) for found in db.execute(query.order_by(BenchRow.id.desc()).limit(limit))]


def _record(uow: UnitOfWork, run: BenchRun, benched: Benched, by: str) -> BenchResult:
    device, bundle = find_device(uow.db, benched.device), uow.db.get(BundleRow, benched.manifest)
    if device.identity is None:
        raise Conflict(f'device "{device.name}" has never reported what it is, so it cannot have run a bench')
    if bundle is None:
        raise NotFound(f"manifest {benched.manifest} was never pushed: see `edgeward bundle list`")
    release, variants = f"{bundle.name}:{bundle.version}", [one.name for one in manifest_of(bundle).variants]
    if benched.variant not in variants:
        raise NotFound(f'{release} has no variant "{benched.variant}"{suggest(benched.variant, variants)}')
    row = BenchRow(
        suite=run.suite,
        manifest=bundle.digest,
        variant=benched.variant,
        device_id=device.id,
        kind=device.capabilities.kind,
        simulated=device.capabilities.simulated,
        passed=run.passed,
        summary=run.summary,
        by=by,
        time=uow.now,
    )
    if run.passed and regressed_figures(run.summary) is None and _has_regression(uow.db, row):
        row.passed, row.summary = False, _STILL_REGRESSED
    uow.db.add(row)
    message = f'{by}: {release} as "{row.variant}" {"passed" if row.passed else "failed"} the bench "{run.suite}"'
    uow.record("bench", message, device=device, workload=bundle.name)
    return _describe(row, bundle, device.name)


def _has_regression(db: Session, row: BenchRow) -> bool:
    query = select(BenchRow.kind, BenchRow.passed, BenchRow.summary).order_by(BenchRow.id)
    query = query.filter_by(suite=row.suite, manifest=row.manifest, variant=row.variant, simulated=row.simulated)
    # Past the session's filter by scope: a regression in one lab stands in every other.
    return regression_stands(db.connection().execute(query), row.kind)


def _describe(row: BenchRow, bundle: BundleRow, device: str) -> BenchResult:
    same = ("suite", "manifest", "variant", "kind", "simulated", "passed", "summary", "by")
    fields = {key: getattr(row, key) for key in same}
    return BenchResult(name=bundle.name, version=bundle.version, device=device, time=utc_datetime(row.time), **fields)
