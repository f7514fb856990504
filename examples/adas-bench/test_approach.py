"""Replays a recorded approach, and scores it by distance, in clear light and against the sun."""

import road

from edgeward_bench.replaying import Degradation, read_drive, read_labels, replay, score


def test_the_car_is_found_at_every_distance_but_not_in_glare(leased_device, tmp_path):
    drive = read_drive(road.record_drive(tmp_path / "drive", range(60, 10, -2)))
    labels = read_labels(tmp_path / "drive" / "label_2", drive)
    leased_device.deploy(road.detector(tmp_path / "detector"), name="detector")

    clear = replay(leased_device.client, leased_device.name, "detector", drive, speed=None)
    dazzled = replay(
        leased_device.client,
        leased_device.name,
        "detector",
        drive,
        speed=None,
        degradation=Degradation(glare=1, seed=1),
    )

    print(clear, score(clear, labels), score(dazzled, labels), sep="\n")
    assert [band.all.recall50 for band in score(clear, labels).by_distance] == [1, 1, 1]
    assert score(dazzled, labels).map < score(clear, labels).map
