"""Judges a wave by what its devices report: whether there is evidence at all, and what its cameras see.

Updated cameras are compared with their own past, and with a control group that still runs the version before. A change
that the control group shares is the hour's doing. One on a few of the updated cameras is theirs. One on most is the
model's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from edgeward_bundles.reference_frames.comparison import is_flood
from edgeward_controller.store.workload_health import NO_DETECTIONS, Detections, WorkloadHealth, total
from edgeward_protocol.api.deployments import CameraComparison, CameraFigures, CameraGroup, Policy
from edgeward_protocol.quantities import counted

MIN_OBJECTS = 20
"""Fewer, seen or expected, say nothing of a rate or of a mean score."""
BLIND_BELOW = 0.2
"""Of the objects that a camera is expected to see."""
UNSURE_BELOW = 0.6
"""Of a camera's usual mean score."""
PATIENT_SAMPLES = 5
"""A camera may be set to a frame a minute, so a version that passed on reference frames waits no longer for one."""
CONCLUSIVE_S = 300.0
"""Of expected activity, summed over the affected cameras: about ten visits, which no lull explains."""


@dataclass(frozen=True, slots=True)
class Observation:
    """One device that runs the version, or that is in the control group."""

    device: str
    health: WorkloadHealth
    has_live_source: bool = False
    passed_reference_frames: bool = False
    more_accurate: frozenset[str] = frozenset()
    """The sources on whose labelled frames it beat the version before, so that a change there is no symptom."""


@dataclass(frozen=True)
class Analysis:
    failure: str = ""
    """Why the version must be undone."""
    doubt: str = ""
    """Why the wave has not passed yet."""
    comparison: CameraComparison | None = None


class _CameraHistory(NamedTuple):
    name: str
    past: Detections
    now: Detections
    passed_reference_frames: bool
    is_more_accurate: bool


class _Trend(NamedTuple):
    """How the control group has changed against its own past, as factors."""

    objects: float = 1.0
    score: float = 1.0
    is_known: bool = False


class _Symptom(NamedTuple):
    camera: _CameraHistory
    text: str
    evidence_s: float
    is_absence: bool = False
    """It sees too little, which an empty scene would explain as well."""


def analyse(updated: Sequence[Observation], control: Sequence[Observation], policy: Policy) -> Analysis:
    """Judge the devices of the current wave that run the version."""
    cameras, others = _cameras(updated), _cameras(control)
    trend = _trend(others)
    symptoms = [] if policy.allow_change else [one for camera in cameras if (one := _symptom(camera, trend))]
    judged = sum(_expected(one, trend) >= MIN_OBJECTS or one.now.objects >= MIN_OBJECTS for one in cameras)
    finding = failure = doubt = ""
    if symptoms:
        first, is_widespread = symptoms[0], 2 * len(symptoms) > judged
        finding = (
            f"{len(symptoms)} of {counted(len(cameras), 'updated camera')} changed: {first.camera.name} {first.text}"
        )
        if trend.is_known:
            finding += f", while cameras not yet updated see {trend.objects:.0%} of their usual objects"
        if not is_widespread:
            finding += "; the others did not, so look at the camera"
        elif len(symptoms) > 1 and trend.is_known and sum(one.evidence_s for one in symptoms) >= CONCLUSIVE_S:
            failure = finding
        elif not all(_is_explained(one, trend, policy) for one in symptoms):
            doubt = finding
    comparison = None
    if cameras:
        not_updated = _group(others) if others else None
        comparison = CameraComparison(updated=_group(cameras), not_updated=not_updated, finding=finding)
    return Analysis(failure, doubt or _missing_data(updated, cameras, policy), comparison)


def _cameras(devices: Sequence[Observation]) -> list[_CameraHistory]:
    return [
        _CameraHistory(
            f"{one.device}/{name}",
            (one.health.past or {}).get(name, NO_DETECTIONS),
            now,
            one.passed_reference_frames,
            name in one.more_accurate,
        )
        for one in devices
        for name, now in one.health.cameras.items()
    ]


def _trend(control: Sequence[_CameraHistory]) -> _Trend:
    known = [one for one in control if one.past.frames]
    if sum(_expected(one, _Trend()) for one in known) < MIN_OBJECTS:
        return _Trend()
    past, now = total(one.past for one in known), total(one.now for one in known)
    score = now.mean_score / past.mean_score if now.mean_score and past.mean_score else 1.0
    usual = sum((one.past.objects_per_frame or 0) * one.now.camera_frames for one in known)
    return _Trend((now.objects + now.unseen_objects) / usual, score, is_known=True)


def _expected(camera: _CameraHistory, trend: _Trend) -> float:
    """Return how many objects the version before would have seen. A rush elsewhere does not raise that."""
    past, now = camera.past, camera.now
    # Behind a motion gate, the frames of a quiet spell are few and the camera's are as many as ever.
    periods = min(now.frames / past.frames, now.camera_frames / past.camera_frames) if past.frames else 0
    return past.objects * periods * min(trend.objects, 1)


def _symptom(camera: _CameraHistory, trend: _Trend) -> _Symptom | None:
    past, now = camera.past, camera.now
    if camera.is_more_accurate or past.objects_per_frame is None or now.objects_per_frame is None:
        return None
    rates = f"sees {now.objects_per_frame:.2f} objects a frame and saw {past.objects_per_frame:.2f}"
    if now.objects >= MIN_OBJECTS and is_flood(now.objects_per_frame, past.objects_per_frame * max(trend.objects, 1)):
        return _Symptom(camera, rates, now.active_s)
    is_blind = now.objects_per_frame < BLIND_BELOW * past.objects_per_frame * min(trend.objects, 1)
    if is_blind and _expected(camera, trend) >= MIN_OBJECTS:
        return _Symptom(camera, rates, now.seconds * past.active_s / past.seconds * min(trend.objects, 1), True)
    if min(past.objects, now.objects) >= MIN_OBJECTS:
        own, usual = now.score_sum / now.objects, past.score_sum / past.objects
        if own < UNSURE_BELOW * usual * min(trend.score, 1):
            return _Symptom(camera, f"has a mean score of {own:.2f} and had {usual:.2f}", now.active_s)
    return None


def _is_explained(symptom: _Symptom, trend: _Trend, policy: Policy) -> bool:
    """Return whether a lull explains a camera's change, given a pass on reference frames and the control group."""
    is_contradicted = trend.is_known and policy.watches_health
    return symptom.is_absence and symptom.camera.passed_reference_frames and not is_contradicted


def _missing_data(updated: Sequence[Observation], cameras: Sequence[_CameraHistory], policy: Policy) -> str:
    """Return what the gate has not seen yet. With no soak or limit, only a wave with cameras waits for anything."""
    if not updated:
        return ""
    has_reference = any(one.passed_reference_frames for one in updated)
    if policy.max_temperature_c is not None and all(one.health.hottest_c is None for one in updated):
        return "no device of this wave has reported a temperature"
    needs_calls = policy.watches_health or (not has_reference and any(one.has_live_source for one in updated))
    if needs_calls and not any(one.health.calls for one in updated):
        return "no device of this wave has run an inference since it switched"
    past, now = total(one.past for one in cameras), total(one.now for one in cameras)
    live = [one for one in updated if one.has_live_source]
    # The first sample spans the switch, and says nothing of what the new version sees.
    if live and not now.frames and not (has_reference and min(one.health.samples for one in live) >= PATIENT_SAMPLES):
        return "the updated cameras have reported no frame"
    is_watching = now.frames > 0 or bool(live)
    needs_objects = policy.watches_health or (past.objects >= MIN_OBJECTS and not policy.allow_change)
    if is_watching and needs_objects and not (has_reference or now.objects):
        return f"the updated cameras have seen no object in {counted(now.frames, 'frame')}"
    return ""


def _group(cameras: Sequence[_CameraHistory]) -> CameraGroup:
    before, now = _figures(total(one.past for one in cameras)), _figures(total(one.now for one in cameras))
    return CameraGroup(cameras=len(cameras), before=before, now=now)


def _figures(seen: Detections) -> CameraFigures:
    rate, score = seen.objects_per_frame, seen.mean_score
    return CameraFigures(
        frames=seen.frames,
        objects_per_frame=rate and round(rate, 3),
        mean_score=score and round(score, 3),
        errors=seen.errors,
    )
