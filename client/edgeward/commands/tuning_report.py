"""Prints the result of `edgeward source tune`."""

import math
import re
import shlex

from edgeward.commands.output import mark_simulated, print_table
from edgeward_protocol.quantities import counted
from edgeward_protocol.serving.tuning import MIN_EVENTS, Shortcuts, Tuning, TuningTrial
from edgeward_system.commandline import print_line

_RULE_OF_THREE = 3
"""If n events show no loss, a rate of loss up to 3/n cannot be ruled out with 95% confidence."""


def print_tuning(tuning: Tuning, workload: str, sub_stream: str | None, *, is_applied: bool) -> None:
    """Print each trial with its saving and loss, and then what to do. `sub_stream` is the one that was given."""
    named = {"full rate": tuning.full_rate, "now": tuning.current, "best": tuning.best}
    rows = [(name, one) for name, one in (named | {"other variant": tuning.other_variant}).items() if one]
    rows += [("rejected", one) for one in tuning.rejected]
    has_variants = len({one.variant for _, one in rows}) > 1

    def row(name: str, one: TuningTrial) -> tuple[object, ...]:
        costs = one.inferences_per_second, one.cost_ms, f"{_saving(tuning.current, one):.1f}x"
        differences = one.missed, one.extra, one.reclassified
        return name, _flags(one.settings), one.variant if has_variants else None, *costs, *differences, one.warning

    print_line(f"{tuning.seconds:g} s of footage hold {counted(tuning.events, 'event')} at full rate.")
    cost = mark_simulated("ms/s", tuning.simulated)
    titles = (
        "trial",
        "settings",
        "variant",
        "inferences/s",
        cost,
        "saving",
        "missed",
        "extra",
        "reclassified",
        "warning",
    )
    print_table(titles, (row(*each) for each in rows))
    advice = _advice(tuning, workload, sub_stream, is_applied=is_applied)
    for line in (*advice, *(f"Note: {one}." for one in tuning.notes)):
        print_line(line)


def _advice(tuning: Tuning, workload: str, sub_stream: str | None, *, is_applied: bool) -> list[str]:
    if (best := tuning.best) is None:
        return [f"That proves nothing, since it takes {MIN_EVENTS} events: use more footage, or a busier time."]
    lines = []
    if best == tuning.current:
        lines.append("No settings that were tried are clearly cheaper for these counts.")
    elif tuning.is_file:
        lines.append(
            "The source is a file, which keeps its settings. Give the best ones to the camera that it is from."
        )
    elif is_applied:
        lines.append(f'"{tuning.source}" now has the best settings.')
    else:
        place, change = f"{tuning.device} {workload} {tuning.source}", _change(tuning.current, best, sub_stream)
        lines.append(f"To take the best settings: edgeward source set {place} {change}")
    acceptable = (one for one in tuning.rejected if not one.warning and one.missed + one.extra < tuning.events)
    if lossy := next(acceptable, None):
        percent = math.ceil(100 * (lossy.missed + lossy.extra) / tuning.events)
        lines.append(f"To accept the loss of {_flags(lossy.settings)}, tune with --max-loss {percent}%.")
    if other := tuning.other_variant:
        lines.append(
            f"For the other variant: edgeward deploy {shlex.quote(f'{workload}:{tuning.version}')} "
            f"--to {tuning.device} --variant {other.variant}, and then tune again."
        )
    if best != tuning.full_rate and not (best.missed or best.extra):
        unseen = _RULE_OF_THREE / tuning.events
        lines.append(
            f"{tuning.events} events cannot rule out a loss of {unseen:.0%}, nor one in other light or weather."
        )
    return lines


def _saving(before: TuningTrial, after: TuningTrial) -> float:
    return before.cost_ms / after.cost_ms if after.cost_ms else 1.0


def _values(chosen: Shortcuts, path: str = "PATH") -> dict[str, str | None]:
    return {
        "max-fps": f"{chosen.max_fps:g}" if chosen.max_fps else None,
        "motion": f"{100 * chosen.motion:g}%" if chosen.motion else None,
        "detect-every": str(chosen.detect_every) if chosen.detect_every else None,
        "sub-stream": path if chosen.sub_stream else None,
    }


def _flags(chosen: Shortcuts) -> str:
    words = (name if name == "sub-stream" else f"{name}={value}" for name, value in _values(chosen).items() if value)
    return " ".join(words) or "every frame"


def _change(before: TuningTrial, after: TuningTrial, sub_stream: str | None) -> str:
    """Return the flags that lead from one trial's settings to another's. A path that may hold a secret is left out."""
    path = sub_stream if sub_stream and re.fullmatch(r"/[\w./-]+", sub_stream) else "PATH"
    old = _values(before.settings, path)
    changed = {name: value for name, value in _values(after.settings, path).items() if value != old[name]}
    return " ".join(f"--{name} {value}" if value else f"--unset {name}" for name, value in changed.items())
