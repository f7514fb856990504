"""The bench gate: which variants of a manifest have passed a suite, and whether a regression still stands."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from edgeward_controller.domain.benches.tables import BenchRow
from edgeward_controller.domain.bundles.compatibility import VariantMatcher, variant_matcher
from edgeward_controller.store.database import utc_datetime
from edgeward_controller.store.tables import BundleRow, DeviceRow
from edgeward_protocol.api.benches import regressed_figures
from edgeward_protocol.api.deployments import Policy
from edgeward_system.digests import digest_of


def regression_stands(history: Iterable[tuple[str, bool, str]], kind: str) -> bool:
    """Say whether a pass on `kind` needs a comparison with a baseline.

    It does if the newest run that settled the question found a regression, or if the newest such run on this kind did.

    Args:
        history: The kind, outcome and summary of each run of one suite, manifest and variant, the oldest first.
        kind: The kind of hardware in question.
    """
    newest, on_kind = False, False
    for run_kind, passed, summary in history:
        regressed = regressed_figures(summary)
        if regressed or (passed and regressed is not None):
            newest = bool(regressed)
            on_kind = newest if run_kind == kind else on_kind
    return newest or on_kind


class BenchOutcome(NamedTuple):
    variant: str
    kind: str
    simulated: bool
    passed: bool
    time: float
    summary: str


@dataclass(frozen=True)
class BenchGate:
    """The results of one suite for one manifest."""

    suite: str
    fitting: VariantMatcher
    results: tuple[BenchOutcome, ...]
    """The newest for each variant and kind, real and simulated apart, with the newest last."""
    history: tuple[BenchOutcome, ...]
    """Every result, with the newest last."""

    @property
    def has_failure(self) -> bool:
        return not all({one.variant: one.passed for one in self.results if not one.simulated}.values())

    def cleared(self, kind: str) -> tuple[str, ...]:
        return tuple(one.name for one in self.fitting.manifest.variants if not self._objection(one.name, kind))

    def why_held(self, device: DeviceRow) -> str:
        """Return why the device may not have the release, or an empty string if it may."""
        lacking = [f'variant "{variant}" {objection}' for variant, objection in self._lacking(device)]
        if not (lacking or self.cleared(device.capabilities.kind)):
            # Its order could name no variant, and the device might find one to fit that the inventory does not.
            lacking = ["no variant has passed"]
        return f'held by the bench "{self.suite}": {", ".join(lacking)}' if lacking else ""

    def refusal(self, devices: Iterable[DeviceRow]) -> str | None:
        kinds: dict[tuple[str, str], set[str]] = {}
        for device in devices:
            for lack in self._lacking(device):
                kinds.setdefault(lack, set()).add(device.capabilities.kind)
        manifest = self.fitting.manifest
        lines = [f'{manifest.name}:{manifest.version} has not passed the bench "{self.suite}" on real hardware:']
        for lack, needing in sorted(kinds.items()):
            variant, objection = lack
            selector = f"kind={'|'.join(sorted(needing))},simulated=false"
            command = shlex.join(["edgeward", "bench", self.suite, "--on", selector, "--variant", variant])
            runs = [
                (it.kind, it.passed, it.summary) for it in self.history if it.variant == variant and not it.simulated
            ]
            if any(regression_stands(runs, kind) for kind in needing):
                objection, command = f"{objection}, and a regression stands", f"{command} --baseline FILE"
            lines.append(f'  variant "{variant}" {objection}: run `{command}`')
        return "\n".join(lines) if kinds else None

    def _lacking(self, device: DeviceRow) -> list[tuple[str, str]]:
        """Return the fitting variants that lack a pass, with the reason. Any of them may come to serve."""
        variants, kind = self.fitting.fit(device).variants, device.capabilities.kind
        return [(variant, objection) for variant in variants if (objection := self._objection(variant, kind))]

    def _objection(self, variant: str, kind: str) -> str | None:
        """Return why a variant is held. The newest real result must pass, and so must the newest on this kind."""
        results = [one for one in self.results if one.variant == variant]
        if not (real := [one for one in results if not one.simulated]):
            return "was benched only on simulated devices" if results else "was never benched"
        for result in (real[-1], *(one for one in real if one.kind == kind)):
            if not result.passed:
                return f"failed on {result.kind} at {utc_datetime(result.time):%Y-%m-%d %H:%M} UTC"
        return None


def bench_gate_of(db: Session, manifest: str | bytes | None, policy: Policy) -> BenchGate | None:
    """Return the policy's gate for a pushed manifest's digest or any manifest's bytes, read once per session."""
    if not (manifest and (suite := policy.require_bench)):
        return None
    gates: dict[tuple[str | bytes, str, str | None], BenchGate] = db.info.setdefault(BenchGate, {})
    if (key := (manifest, suite, policy.variant)) not in gates:
        payload = manifest if isinstance(manifest, bytes) else db.get_one(BundleRow, manifest).envelope.payload
        query = select(*(getattr(BenchRow, field) for field in BenchOutcome._fields)).order_by(BenchRow.id.desc())
        newest: dict[object, BenchOutcome] = {}
        # Past the session's filter by scope: a pass in the lab counts for the whole fleet.
        rows = db.connection().execute(query.filter_by(manifest=digest_of(payload), suite=suite))
        history = [BenchOutcome(*row) for row in rows if policy.variant in (None, row.variant)]
        for result in history:
            newest.setdefault((result.variant, result.kind, result.simulated), result)
        gates[key] = BenchGate(
            suite, variant_matcher(payload, policy.variant), tuple(reversed(newest.values())), tuple(history[::-1])
        )
    return gates[key]
