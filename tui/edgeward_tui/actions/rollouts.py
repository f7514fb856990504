"""Deploy, steer and roll back."""

from collections import Counter
from typing import Literal

from edgeward_protocol.errors import Conflict
from edgeward_protocol.quantities import counted
from edgeward_tui import looks
from edgeward_tui.actions.catalogue import Subject, listed
from edgeward_tui.app import Top
from edgeward_tui.calls import call
from edgeward_tui.dialogs.choice import Choice
from edgeward_tui.dialogs.deploy import DeployDialog
from edgeward_tui.dialogs.form import Answers, Form
from edgeward_tui.models.rollouts import leaving, members


async def deploy(top: Top, subject: Subject) -> None:
    pushed = await call(top.client.bundles.pushed)
    newest = sorted(pushed, key=lambda bundle: bundle.pushed_at, reverse=True)
    dialog = DeployDialog(top.client, subject, [f"{bundle.name}:{bundle.version}" for bundle in newest])
    if await top.push_screen_wait(dialog):
        top.go("Rollouts", dialog.workload)


async def pause(top: Top, subject: Subject) -> None:
    await _steer(top, subject, "pause", "No further device starts; those that have begun go on.")


async def resume(top: Top, subject: Subject) -> None:
    await _steer(top, subject, "resume", "The waves go on.")


async def abort(top: Top, subject: Subject) -> None:
    await _steer(top, subject, "abort", "Those that took the new version go back to what they had.")


async def roll_back(top: Top, subject: Subject) -> None:
    only = "all" if subject.workload else subject.selector
    if (name := await _workload(top, subject)) is None:
        return
    status = await call(top.client.status, name, proofs=False, trials=False)
    history = await call(top.client.history, name)
    moved = leaving(status, history, None if subject.workload else {row.device.name for row in subject.devices})
    if not moved:
        raise Conflict(f'"{name}" is deployed to none of these devices')

    def submit(_: Answers) -> str:
        return f"Rolling {name} back on {counted(len(top.client.rollback(name, only=only).devices))}."

    notes = [
        listed([device.name for device in moved]),
        f"They leave {name}:{moved[0].target} for the version that served before, at once and without waves. "
        "One that has none keeps this.",
    ]
    await top.push_screen_wait(Form(f"Roll back {counted(len(moved))}", notes, submit, destroys=True))


async def _steer(top: Top, subject: Subject, action: Literal["pause", "resume", "abort"], effect: str) -> None:
    if (name := await _workload(top, subject)) is None:
        return
    devices = members(await call(top.client.status, name, proofs=False, trials=False))

    def submit(_: Answers) -> str:
        rollout = top.client.steer(name, action).rollout
        return f"The rollout of {name} is {rollout.state.value if rollout else 'over'}."

    notes: list[looks.Cell] = [
        f"The whole rollout of {name}:",
        looks.tally(Counter(device.state for device in devices)),
        effect,
    ]
    question = f"{action.capitalize()} for {counted(len(devices))}"
    await top.push_screen_wait(Form(question, notes, submit, destroys=action == "abort"))


async def _workload(top: Top, subject: Subject) -> str | None:
    """Asks only if it is not clear."""
    if subject.workload:
        return subject.workload
    names = sorted({one.name for row in subject.devices for one in row.device.workloads})
    if not (names := names or await call(top.client.workloads)):
        raise Conflict("Nothing is deployed yet: press d.")
    return names[0] if len(names) == 1 else await top.push_screen_wait(Choice("Which workload?", names))
