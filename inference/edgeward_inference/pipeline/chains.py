"""Chains of models, in which each runs on crops of what the one before has found."""

from collections.abc import Mapping

from edgeward_inference.pipeline.model_client import Answer
from edgeward_inference.pipeline.scene_recorder import Details
from edgeward_inference.pipeline.source_session import SourceSession
from edgeward_inference.scenes.geometry import Box
from edgeward_inference.scenes.periods import LABEL_CHARACTERS
from edgeward_inference.scenes.scene import Activity
from edgeward_protocol.mqtt.results import Sighting
from edgeward_protocol.mqtt.scenes import Detail
from edgeward_protocol.serving.calls import Result

MAX_DETAIL_KEYPOINTS = 133

Chain = Mapping[SourceSession, SourceSession | None]
"""Each session with the one on whose crops it runs. The first sees whole frames."""


def counts_in_crops(chain: Chain) -> bool:
    """Say whether a later model has lines or zones of its own, of which the first one's tracks know nothing."""
    return any(parent and (one.source.settings.lines or one.source.settings.zones) for one, parent in chain.items())


def activity_of(chain: Chain) -> Activity:
    """Return the first model's activity. If a later one counts, its objects may move within one that is parked."""
    if counts_in_crops(chain):
        return Activity(is_moving=any(session.activity.is_moving for session in chain))
    return next(iter(chain)).activity


def chain_failure(chain: Chain, failures: Mapping[SourceSession, str], session: SourceSession | None) -> str:
    """Return why a session's model, or one on whose crops it runs, gave no answer."""
    return "" if session is None else failures.get(session) or chain_failure(chain, failures, chain[session])


def details_of(chain: Chain, answers: Mapping[SourceSession, Answer], owner: SourceSession) -> Details:
    """Return what later models found in the crops of the owner's results, also in crops of crops.

    A result of the owner that has text, keypoints or fields is a detail of itself.
    """
    details: dict[Box, list[Detail]] = {}
    for one in answers[owner].inferred.results if owner in answers else ():
        if one.box and (one.text or one.keypoints or one.fields):
            details.setdefault(one.box, []).append(_detail(one, owner))
    origins: dict[SourceSession, dict[Box | None, Box]] = {owner: {}}
    for session, parent in chain.items():
        if parent in origins and session in answers:
            own, wanted = origins.setdefault(session, {}), session.source.settings.labels
            for one in answers[session].inferred.results:
                assert isinstance(one, Sighting)
                if one.within and one.within.box:
                    own[one.box] = box = origins[parent].get(one.within.box, one.within.box)
                    if not wanted or one.label in wanted:
                        details.setdefault(box, []).append(_detail(one, session))
    return details


def _detail(result: Result, session: SourceSession) -> Detail:
    """Return a result without its bulky parts."""
    plain = {name: getattr(result, name) for name in Result.__struct_fields__}
    plain.update(label=result.label[:LABEL_CHARACTERS], mask=None, tensor=None)
    if len(result.keypoints or ()) > MAX_DETAIL_KEYPOINTS:
        plain.update(keypoints=None)
    return Detail(**plain, workload=session.source.workload)


def crops_for(session: SourceSession, parent: SourceSession, found: tuple[Result, ...]) -> list[Result]:
    """Return the parent's results on whose crops a session runs, best first."""
    crops = session.source.settings.crops
    if crops is None:
        return []
    lists = [labels for labels in (crops.labels, parent.source.settings.labels) if labels]
    wanted = [each for each in found if each.box and all(each.label in labels for labels in lists)]
    return sorted(wanted, key=lambda each: -each.score)[: crops.limit]
