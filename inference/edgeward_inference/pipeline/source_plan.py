"""Groups sources into chains, in which each runs on the crops of the one before."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from edgeward_protocol.errors import BadInput
from edgeward_protocol.mqtt.sources import Source, SourceState
from edgeward_protocol.serving.pipeline import ModelInputs
from edgeward_protocol.source_urls import SourceKind, kind_of

SourceKey = tuple[str, str]
"""A source's workload and name."""


def key_of(source: Source) -> SourceKey:
    return source.workload, source.name


@dataclass
class SourcePlan:
    """Which sources can run and in which chains, and why the others are idle."""

    chains: dict[SourceKey, dict[SourceKey, SourceKey | None]] = field(default_factory=dict)
    """For each source that sees whole frames: it and those that hang on it, each with and after its parent."""
    idle: dict[SourceKey, tuple[SourceState, str]] = field(default_factory=dict)
    companions: dict[SourceKey, SourceKey] = field(default_factory=dict)
    """Each further camera of a model that takes several, with the first. A live one also has a chain of its own."""


def plan_sources(
    sources: Sequence[Source], serving: Container[str], models: Mapping[str, ModelInputs] | None = None
) -> SourcePlan:
    """Group sources into chains, given the workloads that are serving and what their models take."""
    cameras = {workload: model.cameras for workload, model in (models or {}).items() if model.cameras}
    found = SourcePlan()
    for source in sources:
        try:
            line = ancestry(source, sources)
            for each in (each for each in line if each.workload in cameras):
                _check_cameras(each, cameras[each.workload], sources, is_cropped=each is not source)
        except BadInput as error:
            found.idle[key_of(source)] = SourceState.DOWN, str(error)
            continue
        if absent := [each.workload for each in line if each.workload not in serving]:
            found.idle[key_of(source)] = SourceState.WAITING, f'"{absent[-1]}" does not run on this device yet'
            continue
        if (names := cameras.get(source.workload)) and source.name != names[0]:
            found.companions[key_of(source)] = source.workload, names[0]
        if key_of(source) not in found.companions or kind_of(source.url) is not SourceKind.PATH:
            keys = [key_of(each) for each in line]
            found.chains.setdefault(keys[0], {}).update(zip(keys, [None, *keys], strict=False))
    return found


def _check_cameras(source: Source, names: Sequence[str], sources: Sequence[Source], *, is_cropped: bool) -> None:
    """Raise BadInput unless a source is one of a whole set for a model that takes several cameras."""
    takes = f'"{source.workload}" takes the cameras {" and ".join(names)} together'
    own = {each.name: each for each in sources if each.workload == source.workload and each.name in names}
    if source.name not in names:
        raise BadInput(f"{takes}: add its sources under these names")
    if missing := [name for name in names if name not in own]:
        raise BadInput(f'{takes}: add a source named "{missing[0]}"')
    if any(each.settings.crops for each in own.values()):
        raise BadInput(f"{takes}, so it cannot run on crops")
    if any(each.settings.region or each.settings.tiles for each in own.values()):
        raise BadInput(f"{takes}, so it must see them whole: remove --region and --tiles")
    if is_cropped and source.name != names[0]:
        raise BadInput(f'{takes}, and only "{names[0]}" has results to crop')
    if len({kind_of(each.url) is SourceKind.PATH for each in own.values()}) > 1:
        raise BadInput(f"{takes}, so all must be live or all be files")


def ancestry(source: Source, sources: Sequence[Source]) -> list[Source]:
    """Return the chain of sources from the one that sees whole frames down to `source`."""
    kind_of(source.url)
    line = [source]
    while crops := line[0].settings.crops:
        parent = next((each for each in sources if (each.workload, each.url) == (crops.workload, source.url)), None)
        if parent is None:
            raise BadInput(f'it runs on the crops of "{crops.workload}", which has no source with this URL: add one')
        if parent in line:
            raise BadInput(f'it runs on the crops of "{crops.workload}", which leads in a circle')
        line.insert(0, parent)
    return line
