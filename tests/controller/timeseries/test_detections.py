"""Objects and scores in charts, and which series are marked as simulated."""

import struct

import pytest

from edgeward_controller.timeseries.aggregates import Aggregate
from edgeward_controller.timeseries.metrics import frame_counts
from edgeward_protocol.api.sources import FrameCounts
from tests.controller.timeseries.store import sample, work

SEEN = {"frames": 10, "confidence": (0, 0, 0, 0, 10, 0, 0, 0, 10, 0)}


def test_each_version_has_its_objects_and_scores_and_a_sample_that_spans_a_switch_counts_for_neither(store):
    store.send(a=sample(work(10), source=SEEN))
    store.now += 10
    store.send(a=sample(work(9), work(1, version="2"), source=SEEN))
    store.now += 10
    store.send(a=sample(work(10, version="2"), source={"frames": 10}))
    store.roll_up()
    totals = {one.version: one.total for one in store.series(by_version=True)}
    assert (totals["1"].objects_per_frame, totals["1"].mean_score) == (2, 0.65)
    assert (totals["2"].objects_per_frame, totals["2"].mean_score) == (0, None)


@pytest.mark.parametrize("is_rolled_up", [False, True])
def test_only_series_with_a_simulated_device_in_them_are_marked(store, is_rolled_up):
    store.send(a=sample(work(10, name="real")), b=sample(work(10, name="mixed")), c=sample(work(10, name="mixed")))
    if is_rolled_up:
        store.roll_up()
    marks = {one.workload: one.simulated for one in store.series(by_version=True, simulated=frozenset("c"))}
    assert marks == {"real": False, "mixed": True}
    assert [one.simulated for one in store.series(simulated=frozenset("c"))] == [True]


@pytest.mark.parametrize("is_rolled_up", [False, True])
def test_frames_spared_on_purpose_are_summed_apart_from_dropped_ones(store, is_rolled_up):
    counts = {"frames": 50, "reused": 20, "skipped": 150, "still": 47, "dropped": 3}
    for _ in range(2):
        store.send(a=sample(work(30), source=counts))
        store.now += 10
    if is_rolled_up:
        store.roll_up()
    twice, metrics = {name: 2 * count for name, count in counts.items()}, store.metrics("a")
    for found in (metrics.sources[0], store.series()[0].total, store.series(["a"])[0].total):
        assert {name: getattr(found, name) for name in counts} == twice
    assert [getattr(metrics.workloads[0], name) for name in counts if name != "frames"] == [40, 300, 94, 6]
    with store.inventory.read() as db:
        assert frame_counts(db, ["a", "b"], store.now - 600, store.now) == {
            ("a", "gate", "camera"): FrameCounts(**twice)
        }


def test_row_of_schema_17_keeps_its_values():
    numbers = Aggregate.stored(struct.pack("<20d", *range(1, 21)), b"", b"\x90").numbers
    assert (numbers.score_sum, numbers.skipped, numbers.reused, numbers.per_second, numbers.drift) == (13, 0, 0, 14, 20)


def test_row_of_schema_11_keeps_its_values():
    numbers = Aggregate.stored(struct.pack("<17d", *range(1, 18)), b"", b"\x90").numbers
    assert (numbers.cpu_known_s, numbers.frames, numbers.score_sum, numbers.per_second, numbers.drift) == (
        10,
        0,
        0,
        11,
        17,
    )
