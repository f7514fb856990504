"""What a wave's telemetry says of its version, and which policy a deployment inherits."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from edgeward_controller.domain.deployments.rules import inherit_policy
from edgeward_controller.domain.rollouts.canary_analysis import Observation, analyse
from edgeward_controller.domain.rollouts.health import can_move_gate
from edgeward_controller.store.workload_health import Detections, WorkloadHealth, detections_of, total
from edgeward_protocol.api.deployments import Policy
from edgeward_protocol.errors import Conflict
from edgeward_protocol.histogram import Histogram
from edgeward_protocol.mqtt.sources import SourceSample

SOAK = Policy(soak_s=600)


def seen(per_frame, seconds, score=0.8, busy=1.0):
    frames = 5 * seconds
    objects = int(per_frame * frames)
    return Detections(frames, objects, objects * score, 0, seconds * busy * bool(objects), seconds)


def camera(now, past=2.0, *, seconds=300, score=0.8, busy=1.0, reference=False):
    health = WorkloadHealth(
        samples=1,
        latency=Histogram.of({200: 5 * seconds}),
        cameras={"door": seen(now, seconds, score)},
        past={"door": seen(past, 3600, busy=busy)},
    )
    return Observation("gate", health, has_live_source=True, passed_reference_frames=reference)


def outcome(updated, control, policy=SOAK):
    analysis = analyse(updated, control, policy)
    return "failed" if analysis.failure else "inconclusive" if analysis.doubt else "passed"


@pytest.mark.parametrize(
    ("updated", "control", "expected"),
    [
        ([camera(2.1), camera(1.5)], [camera(2)], "passed"),
        ([camera(5), camera(6)], [camera(2)], "passed"),
        ([camera(0), camera(0)], [camera(2)], "failed"),
        ([camera(0, reference=True)] * 2, [camera(2)], "failed"),
        ([camera(60), camera(70)], [camera(2)], "failed"),
        ([camera(2, score=0.35)] * 2, [camera(2)], "failed"),
        ([camera(0), camera(2), camera(2)], [camera(2)], "passed"),
        ([camera(0.1), camera(0.1)], [camera(0.1)], "passed"),
        ([camera(2, score=0.4)] * 2, [camera(2, score=0.4)], "passed"),
        ([camera(0, reference=True)] * 2, [camera(0)], "passed"),
        ([camera(0), camera(0)], [camera(0)], "inconclusive"),
        ([camera(0), camera(0)], [], "inconclusive"),
        ([camera(0)], [camera(2)], "inconclusive"),
        ([camera(0, 0.1, busy=0.05)] * 2, [camera(2)], "inconclusive"),
        ([camera(0, 0)], [], "inconclusive"),
    ],
    ids=[
        "sound",
        "better",
        "blind",
        "blind only on live frames",
        "flood",
        "unsure",
        "one bad camera",
        "quiet hour",
        "dusk lowers all scores",
        "empty street after reference frames",
        "empty street without them",
        "no control group",
        "one camera cannot tell",
        "lull at two quiet doors",
        "never saw anything",
    ],
)
def test_soak_tells_a_bad_model_from_a_bad_camera_and_a_quiet_hour(updated, control, expected):
    assert outcome(updated, control) == expected


def test_default_policy_goes_on_at_night_only_with_evidence_or_with_nothing_to_lose():
    assert outcome([camera(0, seconds=10, reference=True)], [camera(2)], Policy()) == "passed"
    assert outcome([camera(0, seconds=10)], [camera(0)], Policy()) == "inconclusive"
    assert outcome([camera(0, 0, seconds=10)], [], Policy()) == "passed"
    assert outcome([camera(0), camera(0)], [camera(2)], Policy(allow_change=True)) == "passed"


def door(samples, visitors, *, is_gated):
    """Samples of 10 s at 5 frames a second, of which one in 20 has visitors. A gate passes a still frame every 2 s."""

    def sample(frames, objects):
        confidence = (0,) * 8 + (objects, 0)
        source = SourceSample(name="door", workload="w", frames=frames, still=50 - frames, confidence=confidence)
        return detections_of(source, SimpleNamespace(seconds=10, workloads=()))

    return total(sample(50, 50 * visitors) if n % 20 == 0 else sample(5 if is_gated else 50, 0) for n in range(samples))


@pytest.mark.parametrize(("was_gated", "is_gated"), [(False, True), (True, False), (True, True)])
def test_motion_gate_neither_looks_like_a_change_nor_hides_one(was_gated, is_gated):
    def analysis(visitors):
        now, past = door(100, visitors, is_gated=is_gated), door(360, 40, is_gated=was_gated)
        health = replace(camera(0), health=WorkloadHealth(cameras={"door": now}, past={"door": past}))
        return analyse([health], [], SOAK).comparison

    same = analysis(40)
    assert (same.updated.before.objects_per_frame, same.updated.now.objects_per_frame, same.finding) == (2, 2, "")
    assert "sees 0.20 objects a frame and saw 2.00" in analysis(4).finding


def test_default_gate_waits_for_frames_of_the_new_version():
    def spanning(samples):
        health = WorkloadHealth(samples=samples, latency=Histogram.of({200: 5}), cameras={"door": Detections()})
        return Observation("gate", health, has_live_source=True, passed_reference_frames=True)

    assert [outcome([spanning(samples)], [], Policy()) for samples in (1, 5)] == ["inconclusive", "passed"]


def test_finding_gives_the_figures_and_points_at_a_lone_camera():
    comparison = analyse([camera(0), camera(2), camera(2)], [camera(1)], SOAK).comparison
    assert comparison.finding == (
        "1 of 3 updated cameras changed: gate/door sees 0.00 objects a frame and saw 2.00, while cameras not yet "
        "updated see 50% of their usual objects; the others did not, so look at the camera"
    )
    assert (comparison.updated.now.objects_per_frame, comparison.not_updated.now.mean_score) == (1.333, 0.8)


@pytest.mark.parametrize(
    ("policy", "words"),
    [(SOAK, "inference"), (Policy(max_p99_ms=5), "inference"), (Policy(max_temperature_c=80), "temperature")],
)
def test_gate_without_data_does_not_pass(policy, words):
    assert words in analyse([Observation("idle", WorkloadHealth(samples=9))], [], policy).doubt


def test_devices_with_different_policies_inherit_the_most_cautious_of_each_key():
    production = Policy(soak_s=600, shadow=True, window="22:00-04:00", max_p99_ms=50)
    lab = Policy(waves="100%", max_failures=99, max_error_percent=100, max_p99_ms=20, allow_change=True)
    assert inherit_policy(Policy(), [production, lab], 30) == Policy(
        soak_s=600, shadow=True, window="22:00-04:00", max_p99_ms=20
    )
    assert inherit_policy(Policy(soak_s=0), [production], 30).soak_s == 0


def test_two_windows_are_refused_unless_one_is_given():
    replaced = [Policy(window="22:00-04:00"), Policy(window="01:00-02:00")]
    with pytest.raises(Conflict, match="different values of --window"):
        inherit_policy(Policy(), replaced, 2)
    assert inherit_policy(Policy(window=""), replaced, 2).window == ""


@pytest.mark.parametrize(
    ("before", "after", "policy", "is_news"),
    [
        ({"latency": Histogram(((40, 5),))}, {}, Policy(), False),
        ({}, {}, Policy(), True),
        ({"latency": Histogram(((40, 5),))}, {"errors": 1}, Policy(), True),
        ({"latency": Histogram(((40, 5),))}, {"cameras": {"door": Detections()}}, Policy(), True),
        ({"latency": Histogram(((40, 5),))}, {}, Policy(max_p99_ms=5), True),
    ],
)
def test_only_more_good_inferences_under_no_limit_are_kept_from_the_gate(before, after, policy, is_news):
    later = WorkloadHealth(latency=Histogram(((40, 9),)), **after)
    assert can_move_gate(WorkloadHealth(**before), later, policy) is is_news


def test_a_camera_that_was_proved_more_accurate_may_see_far_more():
    def crowd(source):
        return [replace(camera(60), more_accurate=frozenset([source]))] * 2

    assert [outcome(crowd(source), [camera(2)]) for source in ("door", "yard")] == ["passed", "failed"]
