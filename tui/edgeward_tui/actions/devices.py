"""Label, restart, quarantine and silence."""

import shlex

from edgeward_protocol.errors import BadInput, Conflict
from edgeward_protocol.names import parse_labels
from edgeward_protocol.quantities import parse_duration
from edgeward_tui.actions.catalogue import Subject, listed
from edgeward_tui.app import Top
from edgeward_tui.calls import call
from edgeward_tui.dialogs.form import Answers, Field, Form
from edgeward_tui.looks import counted


async def label(top: Top, subject: Subject) -> None:
    selector = subject.selector

    def submit(answers: Answers) -> str:
        # Quotes group words, but a backslash or # is part of a value.
        words = shlex.shlex(answers["Set"], posix=True)
        words.whitespace_split, words.escape, words.commenters = True, "", ""
        try:
            pairs = parse_labels(word.removesuffix(",") for word in list(words))
        except ValueError:
            raise BadInput('a quote is not closed: write note="north gate"') from None
        changes = {**dict.fromkeys(answers["Remove"].replace(",", " ").split()), **pairs}
        if not changes:
            raise BadInput("give a label to set, or a key to remove")
        return f"Labelled {counted(len(top.client.label(selector, changes)))}."

    fields = Field("Set", hint='site=berlin note="north gate"'), Field("Remove", hint="keys")
    note = "Devices then take the deployments that match their labels."
    await top.push_screen_wait(Form(f"Label {subject.count}", [subject.names, note], submit, fields))


async def restart(top: Top, subject: Subject) -> None:
    selector = subject.selector
    plan = await call(top.client.restart, selector, dry_run=True)
    left = [
        f"{why}, and left alone: {listed(names)}"
        for why, names in (("Offline", plan.offline), ("With too old an agent", plan.lacking))
        if names
    ]
    if not plan.devices:
        raise Conflict(f"Nothing to restart on {subject.names}. {' '.join(left)}")
    # One that comes online meanwhile was not counted, so it is not touched.
    ready = set(plan.devices)
    touched = Subject([row for row in subject.devices if row.device.name in ready])

    def submit(_: Answers) -> str:
        return f"Restarted the workloads of {counted(len(top.client.restart(touched.selector).devices))}."

    notes = [touched.names, "Their workloads start afresh, and may miss frames meanwhile.", *left]
    await top.push_screen_wait(Form(f"Restart {touched.count}", notes, submit, destroys=True))


async def quarantine(top: Top, subject: Subject) -> None:
    selector = subject.selector

    def submit(answers: Answers) -> str:
        return f"Quarantined {counted(len(top.client.quarantine(selector, reason=answers['Reason'])))}."

    notes = [subject.names, "They get no deployments and no leases until you lift it with X."]
    await top.push_screen_wait(Form(f"Quarantine {subject.count}", notes, submit, [Field("Reason")], destroys=True))


async def unquarantine(top: Top, subject: Subject) -> None:
    held = Subject([row for row in subject.devices if "quarantined" in row.device.marks])
    if subject.selector and not held.devices:
        raise Conflict(f"Not in quarantine: {subject.names}")

    def submit(_: Answers) -> str:
        return f"Released {counted(len(top.client.unquarantine(held.selector)))}."

    notes = [held.names, "They leave quarantine, and take the deployments that they missed."]
    await top.push_screen_wait(Form(f"Release {held.count}", notes, submit))


async def silence(top: Top, subject: Subject) -> None:
    selector = subject.selector

    def submit(answers: Answers) -> str:
        seconds, rule = parse_duration(answers["For"]), answers["Rule"] or None
        top.client.alerts.silence(selector, seconds=seconds, rule=rule, reason=answers["Reason"])
        return f"Silenced {subject.count} for {answers['For']}."

    fields = Field("For", "1h", "30m, 2h, 7d"), Field("Rule", subject.rule, "all rules"), Field("Reason")
    notes = [subject.names, "Their alerts stay listed, and reach no webhook."]
    await top.push_screen_wait(Form(f"Silence {subject.count}", notes, submit, fields))
