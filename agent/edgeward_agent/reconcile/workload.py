"""One workload: its server, the update under way, and what to report of them."""

import threading

from msgspec.structs import replace

from edgeward_agent.context import DeviceContext
from edgeward_agent.reconcile.attempt import Attempt
from edgeward_agent.reconcile.transitions import needs_update, same_attempt
from edgeward_agent.reconcile.update import Update
from edgeward_agent.store.state import WorkloadRecord
from edgeward_agent.supervision.server import WorkloadServer
from edgeward_protocol.mqtt.reported import MAX_REASON_CHARACTERS, Serving, State, WorkloadReport


class Workload:
    """One bundle on this device."""

    server_kind, update_kind = WorkloadServer, Update

    def __init__(self, host: DeviceContext, name: str) -> None:
        self._host, self._name = host, name
        self.server = self.server_kind(host, name)
        self._attempt: Attempt | None = None
        self._thread: threading.Thread | None = None
        self._updates: list[tuple[threading.Thread, str]] = []

    @property
    def is_updating(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def manifests_in_use(self) -> set[str]:
        """The manifests of the updates that are still at work, cancelled ones included."""
        return {manifest for thread, manifest in self._updates if thread.is_alive()}

    def reconcile(self) -> None:
        """Start an update if one is needed. An outdated one is cancelled, and not waited for."""
        # Read in this order, an update that has ended has left its outcome in the record.
        updating, record = self.is_updating, self._host.state.now.workloads.get(self._name)
        if record is None:
            return
        if updating and self._attempt and not same_attempt(self._attempt.wanted, record.wanted):
            self._attempt.cancel()
            updating, self._thread = False, None
        if not updating and needs_update(record, self._host.identity):
            self._attempt = Attempt(self._host, record.wanted)
            update = self.update_kind(self._attempt, self.server, record)
            self._thread = threading.Thread(target=update.run, name=f"update {self._name}", daemon=True)
            self._thread.start()
            self._updates = [*(one for one in self._updates if one[0].is_alive()), (self._thread, self._attempt.digest)]

    def stop(self) -> None:
        if self._attempt:
            self._attempt.cancel()
        self.server.stop()

    def report(self, record: WorkloadRecord) -> WorkloadReport:
        release, outcome, attempt = record.serving, record.outcome, self._attempt
        report = WorkloadReport(
            name=self._name,
            manifest=record.wanted.manifest,
            attempt=record.wanted.attempt,
            state=State.PENDING.value,
            serving=Serving(manifest=release.manifest, version=release.version, variant=release.choice.variant)
            if release
            else None,
            down=self.server.running is None and self.server.keeps_failing,
            installed_over=record.told.attempt if record.installed and record.told else None,
        )
        if outcome and not needs_update(record, self._host.identity):
            state, reason = self._effective_state(outcome.state, outcome.reason)
            if release and report.serving and outcome.state is not State.RUNNING:
                report = replace(report, serving=replace(report.serving, proofs=release.proofs, trials=release.trials))
            return replace(
                report,
                state=state.value,
                reason=reason[:MAX_REASON_CHARACTERS],
                bytes_downloaded=outcome.bytes_downloaded,
                bytes_total=outcome.bytes_total,
                proofs=outcome.proofs,
                trials=outcome.trials,
            )
        if attempt and same_attempt(attempt.wanted, record.wanted):
            return replace(
                report,
                state=attempt.state.value,
                reason=attempt.reason[:MAX_REASON_CHARACTERS],
                held=attempt.held,
                bytes_downloaded=attempt.bytes_downloaded,
                bytes_total=attempt.bytes_total,
            )
        return report

    def _effective_state(self, state: State, reason: str) -> tuple[State, str]:
        """Adjust an outcome to the worker's health, so that `running` is only reported of one that is up."""
        server = self.server
        if state is not State.RUNNING or server.running:
            return state, reason
        if server.keeps_failing:
            return (
                State.REJECTED,
                f"it keeps failing, and there is no earlier version to return to: {server.last_error}",
            )
        return State.PROVING, f"starting again: {server.last_error}" if server.last_error else "starting"
