"""Emergency braking at 72 km/h. The car drives on while the device thinks, so a slower model stops later."""

import road

from edgeward import Policy

SPEED_M_S = 20.0
BRAKING_M_S2 = 8.0
FRAME_S = 1 / 30
BRAKE_WITHIN_M = 40.0


def gap_when_stopped(loop):
    """The camera's frames queue for nobody: after each answer the device takes the newest."""
    time_s, frame = 0.0, 0
    while (seen_at_m := 50.0 - SPEED_M_S * frame * FRAME_S) > 0:
        step = loop.step(road.view(seen_at_m))
        time_s = max(time_s, frame * FRAME_S) + step.latency_ms / 1000
        if any(road.distance_of(car.box) < BRAKE_WITHIN_M for car in step.results):
            break
        frame = max(frame + 1, int(time_s / FRAME_S))
    return 50.0 - SPEED_M_S * time_s - SPEED_M_S**2 / (2 * BRAKING_M_S2)


def test_a_slower_model_stops_later(leased_device, tmp_path):
    """The car stands 50 m ahead, and the brake comes on when the detector puts it within 40 m."""
    gaps_m = {}
    for name, layers in (("detector", 0), ("slow", 2)):
        leased_device.deploy(road.detector(tmp_path / name, layers=layers), name=name, policy=Policy(autotune=False))
        with leased_device.closed_loop(name) as loop:
            gaps_m[name] = gap_when_stopped(loop)
        leased_device.measure(f"Gap when stopped, {name}", gaps_m[name], unit="m", better="higher", margin=1)
    assert gaps_m["detector"] > 10
    assert gaps_m["slow"] < gaps_m["detector"]
