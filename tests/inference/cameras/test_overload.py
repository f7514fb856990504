"""An overloaded worker's time is shared fairly, and its cameras say so."""

import threading
from collections import Counter
from unittest.mock import Mock

import av
import pytest

from edgeward_inference.pipeline.dispatcher import FrameDispatcher
from edgeward_inference.pipeline.fair_share import FairShare, Usage
from edgeward_inference.pipeline.overload import WINDOW_S, OverloadMeter
from edgeward_inference.sources.decoder import Decoder
from edgeward_inference.sources.frames import DamagedFrame, Frame
from edgeward_inference.sources.stream_meter import StreamMeter
from edgeward_protocol.mqtt.sources import SourceSettings
from edgeward_sim.fleet.processes import wait_until
from tests.inference.cameras.footage import write_video
from tests.inference.cameras.harness import source
from tests.inference.cameras.test_counting import DOOR


def test_cameras_get_equal_time_whatever_their_frames_cost_and_a_newcomer_has_saved_none_up():
    now, spent, costs = [0.0], Counter(), {"whole": 1, "tiled": 5, "late": 1}
    share, usages, turns = FairShare(1, lambda: now[0]), {name: Usage() for name in costs}, []

    def ask(name):
        before = len(share._waiting)
        threading.Thread(target=lambda: turns.append((name, share.acquire(usages[name]))), daemon=True).start()
        wait_until(lambda: len(share._waiting) > before, "the camera to wait", pause_s=0.001)

    release = share.acquire(Usage())
    for name in ("whole", "tiled"):
        ask(name)
    release()
    while now[0] < 180:
        name, release = wait_until(lambda: turns and turns.pop(), "a turn", pause_s=0.001)
        now[0] += costs[name]
        spent[name] += costs[name]
        for each in (name, "late")[: 1 + (now[0] - costs[name] < 90 <= now[0])]:
            ask(each)
        release()
        release()
    assert spent == pytest.approx({"whole": 75, "tiled": 75, "late": 30}, abs=6)


def reasons(settings, windows):
    meter, served, dropped, said = OverloadMeter(), 0, 0, []
    meter.update(0, 0, 0, settings)
    for number, (served_fps, dropped_fps) in enumerate(windows, 1):
        served, dropped = served + served_fps * WINDOW_S, dropped + dropped_fps * WINDOW_S
        meter.update(number * WINDOW_S, served, dropped, settings)
        said.append((meter.reason.partition(" gets ")[2].partition(" frames")[0], meter.harms_counts))
    return said


def test_overload_is_reported_once_it_lasts_in_a_sentence_that_stays_and_ends_when_it_is_over():
    said = reasons(
        SourceSettings(max_fps=5, lines=(DOOR,)), [(2, 3), (5, 0), (3, 2), (3, 2), (3.2, 1.8), (5, 0), (5, 0)]
    )
    assert said == [("", False)] * 3 + [("3 of 5", True)] * 3 + [("", False)]


@pytest.mark.parametrize(
    ("settings", "rates", "said"),
    [
        (SourceSettings(lines=(DOOR,)), (10, 15), ("", False)),
        (SourceSettings(lines=(DOOR,)), (2, 23), ("2 of 5", True)),
        (SourceSettings(lines=(DOOR,), max_fps=25), (10, 15), ("10 of 25", False)),
        (SourceSettings(), (2, 23), ("2 of 5", False)),
        (SourceSettings(max_fps=5, motion=0.01), (0.5, 0), ("", False)),
    ],
)
def test_only_missing_frames_are_overload_and_only_too_few_for_counting_degrade(settings, rates, said):
    assert reasons(settings, [rates] * 2)[-1] == said


def test_cost_of_a_stream_is_that_of_all_its_frames_also_while_only_key_frames_are_decoded():
    meter = StreamMeter()
    for number in range(1000):
        meter.note_packet(number / 25, is_key=(is_key := number % 50 == 0))
        if is_key or number < 150:
            meter.note_decoding(0.02 if is_key else 0.002, is_key=is_key)
    assert (meter.fps, meter.decode_ms) == (25, 2.4)


@pytest.mark.parametrize(("max_fps", "served", "dropped", "is_short"), [(None, 20, 5, False), (5, 1, 4, True)])
def test_time_in_which_a_still_scene_is_not_decoded_is_no_shortage_and_hides_none(max_fps, served, dropped, is_short):
    session = Mock(source=source("rtsp://camera/", lines=(DOOR,), max_fps=max_fps, motion=0.01))
    dispatcher = FrameDispatcher({session: None}, None, None, None, is_companion=True)
    for window in range(3):
        dispatcher.check_load(window * WINDOW_S, 25)
        for what, frames in (("still", 100), ("served", served), ("dropped", dropped)):
            dispatcher.count(what, frames)
    assert dispatcher.overload.harms_counts is is_short


def test_turn_to_decode_is_given_up_before_the_frame_is_used_and_after_a_damaged_packet(tmp_path):
    share, usage, turns = FairShare(1), Usage(), []

    def turn():
        turns.append(share._in_use)
        return share.turn(usage)

    with av.open(str(write_video(tmp_path / "a.mp4", 3, tune="zerolatency"))) as video:
        decoder, packets = Decoder(video.streams.video[0], is_live=False, turn=turn), list(video.demux(video=0))
        packets.insert(1, av.Packet(b"\xff" * 64))
        seen = [(type(frame), share._in_use) for packet in packets for frame in decoder.decode(packet)]
    assert seen == [(Frame, 0), (DamagedFrame, 0), (Frame, 0), (Frame, 0)]
    assert (turns, usage.seconds > 0) == ([0] * len(packets), True)
