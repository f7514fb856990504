"""Which of the labels' classes are scored, and what the model calls them."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from edgeward_bench.scoring.labels import DONT_CARE, Label, Labels
from edgeward_protocol.errors import BadInput, suggest

# KITTI's devkit counts it as no fault to take one of these for its neighbour.
_NEIGHBOURS = {"van": "car", "person_sitting": "pedestrian"}

Classes = Mapping[str, str] | Sequence[str] | None


def scored_classes(labels: Labels, classes: Classes, seen: set[str]) -> dict[str, str]:
    """From the labels' names to the model's, in lower case. `seen` are those that the model gave."""
    known = [name.lower() for name in labels.classes]
    if classes is None:
        classes = [name for name in known if not (labels.is_kitti and name in (*_NEIGHBOURS, "misc"))]
    if isinstance(classes, Mapping):
        names = {ours.lower(): theirs.lower() for ours, theirs in classes.items()}
    else:
        names = {name.lower(): name.lower() for name in ([classes] if isinstance(classes, str) else classes)}
        if "pedestrian" in names and "person" not in known and "pedestrian" not in seen:
            names["pedestrian"] = "person"
    for name in names.keys() - set(known):
        raise BadInput(f'the labels have no class "{name}"{suggest(name, known)}')
    return names


def as_scored(labels: Sequence[Label], names: Mapping[str, str], *, is_kitti: bool) -> list[Label]:
    """Under the model's names. What is neither to be found nor a fault to find becomes a crowd."""
    scored = []
    for label in labels:
        name = label.name.lower()
        if name in names:
            scored.append(replace(label, name=names[name]))
        elif is_kitti and name == DONT_CARE:
            scored += [replace(label, name=each, crowd=True) for each in dict.fromkeys(names.values())]
        elif is_kitti and _NEIGHBOURS.get(name) in names:
            scored.append(replace(label, name=names[_NEIGHBOURS[name]], crowd=True))
    return scored
