"""Deploys in two steps: a dry run, which any edit voids, and then the deployment."""

import os
from collections.abc import Iterable, Sequence

from textual.widget import Widget
from textual.widgets import Input

from edgeward import Client, Policy, Status
from edgeward_protocol.errors import BadInput
from edgeward_protocol.quantities import counted, parse_duration
from edgeward_tui import styles
from edgeward_tui.actions.registry import ActionTarget
from edgeward_tui.base_app import BaseApp
from edgeward_tui.dialogs.form import Field, Form, FormValues
from edgeward_tui.models.rollouts import compatibility_groups, waves
from edgeward_tui.sdk_calls import call
from edgeward_tui.widgets.rollout_tables import CompatibilityTable

_INHERITED = "as last time"


class DeployDialog(Form):
    """The form for a deployment, which previews it first."""

    def __init__(self, client: Client, subject: ActionTarget, pushed: Sequence[str]) -> None:
        self._client = client
        self._fixed = subject.selector if subject.is_marked or len(subject.devices) > 1 else None
        own = [one for one in pushed if one.startswith(f"{subject.workload}:")] or pushed
        to = subject.devices[0].device.name if subject.devices and not subject.workload else "all"
        fields = [
            Field("Bundle", subject.bundle or next(iter(own), ""), "name:version, bundle.toml or .onnx file", pushed),
            *([] if self._fixed else [Field("To", to, "a selector: all, site=berlin")]),
            Field("Waves", hint=f"{_INHERITED}, or 1,10%,100%"),
            Field("Soak", hint=f"{_INHERITED}, or 10m"),
            Field("Failures", hint=f"{_INHERITED}, or how many may fail before it halts"),
        ]
        super().__init__(
            "Deploy", [f"To {subject.count}: {subject.names}"] if self._fixed else [], self._deploy, fields
        )
        self._previewed: FormValues | None = None
        self._table = CompatibilityTable()
        self.workload = ""
        self._reset_preview()

    def below_fields(self) -> Iterable[Widget]:
        yield self._table

    def on_input_changed(self, _event: Input.Changed) -> None:
        if self._previewed and self.answers != self._previewed:
            self._reset_preview()

    async def perform(self, top: BaseApp, answers: FormValues) -> None:
        if answers == self._previewed:
            await super().perform(top, answers)
            return
        self.set_message(("A dry run…", styles.FAINT))
        preview = await call(self._call, answers, dry_run=True)
        if self.is_attached and answers == self.answers:
            self._previewed = answers
            self._show(preview)

    def _show(self, preview: Status) -> None:
        groups, sizes = compatibility_groups(preview), [sum(states.values()) for _, states in waves(preview.devices)]
        unfit = sum(device.state == "incompatible" for device in preview.devices)
        overloaded = sum(bool(one.capacity and one.capacity.verdict == "overloaded") for one in preview.devices)
        self._table.show(groups)
        self._table.styles.height = min(len(groups), 7) + 2
        self._table.display = True
        plan = f"in waves of {', '.join(f'{size:,}' for size in sizes)}" if len(sizes) > 1 else "all at once"
        self.set_message(
            [
                (f"Nothing has changed yet. {preview.name}:{preview.version} would go {plan}. ", styles.PLAIN),
                (f"{counted(unfit)} cannot run it. " if unfit else "", styles.WARNING),
                (f"{counted(overloaded)} would be overloaded by cameras." if overloaded else "", styles.WARNING),
            ]
        )
        self._yes.label = f"Deploy to {counted(len(preview.devices))}"
        self._yes.refresh(layout=True)
        self.set_focus(self._yes)

    def _reset_preview(self) -> None:
        self._previewed, self._table.display, self._yes.label = None, False, "Preview"
        if self.is_mounted:
            self.set_message("")

    def _deploy(self, answers: FormValues) -> str:
        status = self._call(answers, dry_run=False)
        self.workload = status.name
        return f"Deploying {status.name}:{status.version} to {counted(len(status.devices))}."

    def _call(self, answers: FormValues, *, dry_run: bool) -> Status:
        if not answers["Bundle"]:
            raise BadInput("name a bundle: a pushed name:version, a bundle.toml, its folder or an .onnx file")
        policy = Policy(
            waves=answers["Waves"] or None,
            soak_s=parse_duration(answers["Soak"]) if answers["Soak"] else None,
            max_failures=answers.number("Failures"),
        )
        source = os.path.expanduser(answers["Bundle"])  # noqa: PTH111 - a version is no path, and must stay as typed
        return self._client.deploy(source, to=self._fixed or answers["To"], policy=policy, dry_run=dry_run)
