from random import Random

import msgspec
import pytest

from edgeward_controller.timeseries.drift import MAX_CLASSES, Baseline, Distribution, assess_drift, reset_drift
from edgeward_protocol.api.telemetry import DRIFTING_FROM
from tests.controller.timeseries.store import MIDNIGHT, sample, work

SURE, UNSURE = [0] * 9 + [1], [0] * 4 + [1] + [0] * 5
DAY, NIGHT = (0.2, SURE), (0.9, UNSURE)


def watch(baseline, hours, scene, results=100):
    """Every five minutes. `scene` gives the share of cars and the scores at an hour of the day."""
    random, verdicts = Random(1), []
    for _ in range(int(hours * 12)):
        time = baseline.time + 300
        share, tenths = scene(time / 3600 % 24)
        cars = sum(random.random() < share for _ in range(results))
        baseline.add(time, {"car": cars, "person": results - cars}, [n * results for n in tenths])
        verdicts.append(assess_drift(baseline))
    return verdicts


def street(dusk=18.3):
    return lambda hour: DAY if 6.5 < hour < dusk else NIGHT


@pytest.fixture
def learnt():
    baseline = Baseline("1", since=MIDNIGHT, time=MIDNIGHT)
    assert {one.state for one in watch(baseline, 23.9, street())} == {"learning"}
    watch(baseline, 0.2, street())
    return baseline


@pytest.mark.parametrize("dusk", [17.3, 18.3, 19.8])
def test_day_and_night_are_no_drift_even_when_dusk_moves(learnt, dusk):
    assert {one.state for one in watch(learnt, 48, street(dusk))} == {"steady"}


@pytest.mark.parametrize(("scene", "words"), [((0.9, SURE), "class "), ((0.2, UNSURE), "scores ")])
def test_change_of_classes_or_confidence_at_noon_shows_within_an_hour_and_is_not_learnt(learnt, scene, words):
    watch(learnt, 11, street())
    for _ in range(3):
        verdict = watch(learnt, 1, lambda _: scene)[-1]
        assert (verdict.state, verdict.reason[: len(words)]) == ("drifting", words)
        watch(learnt, 23, street())


def test_handful_of_odd_results_is_no_verdict(learnt):
    watch(learnt, 11, street(), results=0)
    assert {one.state for one in watch(learnt, 2, lambda _: NIGHT, results=5)} == {"quiet"}


def test_endless_labels_do_not_grow_the_baseline(learnt):
    learnt.add(learnt.time, {str(n): 1 for n in range(256)}, ())
    assert len(learnt.recent.classes) == MAX_CLASSES + 1


def test_motion_gate_that_leaves_out_the_frames_of_a_parked_car_is_no_drift(store):
    def seen(frames, people, still=0):
        return sample(work(1), source={"frames": frames, "still": still, "classes": {"car": frames, "person": people}})

    def minute(quiet):
        return [seen(250, 250), *[quiet] * 5]

    store.take(store.batch("a", *((86400 + 5, one) for one in minute(seen(250, 0)))))
    store.take(store.batch("a", *((0, one) for one in minute(seen(5, 0, still=245)))))
    store.roll_up()
    assert store.figures("a").drift == 0


def test_weights_make_no_evidence_and_a_stored_distribution_keeps_its_own():
    weighted = Distribution()
    weighted.add({"car": 2}, (), 500)
    stored = msgspec.msgpack.decode(msgspec.msgpack.encode([{"car": 400.0}, {}]), type=Distribution)
    assert (weighted.results, stored.results) == (2, 400)


def test_drift_reaches_figures_and_charts_and_outlasts_a_new_version_until_a_reset(store):
    def seen(label, version="1"):
        return sample(work(1, version=version), source={"classes": {label: 1000}})

    store.take(store.batch("a", (86400, seen("car")), (0, seen("car"))))
    store.roll_up()
    assert store.figures("a").drift == 0
    store.send(a=seen("snow"))
    store.roll_up()
    assert store.figures("a").drift == store.series()[0].points[-1].drift > DRIFTING_FROM
    store.send(a=seen("snow", "2"))
    store.roll_up()
    assert store.figures("a").drift > DRIFTING_FROM
    with store.change() as change:
        assert [reset_drift(change, ["a", "b"], name, "ann") for name in ("other", "gate")] == [0, 1]
    store.send(a=seen("snow", "2"))
    store.roll_up()
    assert store.figures("a").drift is None
