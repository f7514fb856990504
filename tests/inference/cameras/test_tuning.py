"""The search for cheaper settings, on drawn footage with a real model whose boxes are known."""

import random
from types import SimpleNamespace

import av
import numpy as np
import pytest
from msgspec.structs import replace

from edgeward.cameras.tuning import device_to_tune
from edgeward.commands.tuning_report import print_tuning
from edgeward_agent.cameras.tuning_plan import plan_tuning
from edgeward_bundles.task import Task
from edgeward_inference.pipeline.model_client import Answer, ModelClient, ModelFrames
from edgeward_inference.pipeline.ring_buffer import RingBuffer
from edgeward_inference.sources.frames import Frame
from edgeward_inference.tuning import footage
from edgeward_inference.tuning.event_matching import TimedEvent, compare_events
from edgeward_inference.tuning.search import Search
from edgeward_inference.tuning.trial_run import CachedModel, TrialRun
from edgeward_protocol.errors import BadInput, EdgewardError, Unreachable
from edgeward_protocol.mqtt.sources import Crops
from edgeward_protocol.serving.calls import Inferred, Result
from edgeward_protocol.serving.pipeline import LinkReply
from edgeward_protocol.serving.tuning import Shortcuts, StartTuning, Tuning, TuningJob, TuningTrial
from edgeward_protocol.serving.worker import LinkAddress, OpenLink
from tests.inference.cameras.footage import spots_bundle, write_video
from tests.inference.cameras.harness import source, start_worker
from tests.inference.cameras.test_counting import DOOR, YARD

RATE, CAMERA, DETECTOR = 10, "rtsp://camera/main", Task(kind="detect", size=(8, 8))


def passages(path, steps, count=6, light=255):
    """An object crosses `count` times, each in `steps` frames, with two empty seconds before, between and after."""
    lefts = ([None] * 2 * RATE + list(np.linspace(20, 108, steps).astype(int))) * count + [None] * 3 * RATE
    frames = np.zeros((len(lefts), 64, 128, 3), np.uint8)
    for pixels, left in zip(frames, lefts, strict=True):
        if left is not None:
            pixels[16:48, left : left + 20] = light
    return write_video(path, list(frames), rate=RATE, preset="ultrafast", tune="zerolatency", g="20")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spots")
    worker = start_worker(spots_bundle(folder / "bundle"), folder)
    link = LinkReply(link=worker.ask(OpenLink(), LinkAddress, seconds=60)[0], timeout_s=60)
    yield (client := ModelClient("spots", SimpleNamespace(ask=lambda *_: (link, b""))))
    client.close()
    worker.kill()


@pytest.fixture
def tune(client, tmp_path, monkeypatch):
    """An inference is taken to cost a second, or a tenth on a variant named "quick", so that no time decides."""

    monkeypatch.setattr("edgeward_inference.tuning.search.RATES", (3, 8))
    monkeypatch.setattr("edgeward_inference.tuning.search.MOTION_SHARES", (0.01,))

    def model_of(variant):
        monkeypatch.setattr(
            "edgeward_inference.tuning.trial_run.CachedModel.inference_s", 1 - 0.9 * (variant[0] == "q")
        )
        if variant == "broken":
            raise EdgewardError("it does not load")
        if variant != "quick-and-blind":
            return client
        return SimpleNamespace(
            infer=lambda *given: Answer(replace(client.infer(*given).inferred, results=())),
            repeatable_input=client.repeatable_input,
        )

    def run(*videos, variants=("portable",), max_loss=0, **settings):
        job = TuningJob(
            request=StartTuning(max_loss=max_loss),
            source=source(CAMERA, **{"lines": (DOOR,), **settings}),
            uses_sub_stream=False,
            version="1",
            variants=variants,
        )
        footages = {bool(number): footage.video_file(str(one), 3600) for number, one in enumerate(videos)}
        return Search(job, footages, model_of, RingBuffer(1, tmp_path), lambda _: None).run()

    return run


def test_slow_objects_allow_few_frames_and_a_cheaper_variant_counts_only_if_it_sees_the_same(tune, tmp_path):
    tuning = tune(passages(tmp_path / "a.mp4", 24, 5), variants=("portable", "quick-and-blind", "broken", "quick"))
    assert (tuning.events, tuning.full_rate.inferences_per_second) == (5, pytest.approx(RATE, abs=0.1))
    assert (tuning.best.missed, tuning.best.extra, tuning.best.variant) == (0, 0, "portable")
    assert tuning.best.cost_ms < tuning.current.cost_ms / 2.5
    assert (tuning.other_variant.variant, tuning.other_variant.missed) == ("quick", 0)
    assert tuning.notes == (
        'variant "quick-and-blind" is no cheaper for the same counts',
        'variant "broken" could not be tried: it does not load',
    )


def test_fast_objects_keep_the_frame_rate_and_the_loss_of_the_present_settings_and_of_a_blind_stream_shows(
    tune, tmp_path
):
    main, dim = passages(tmp_path / "a.mp4", 9), passages(tmp_path / "b.mp4", 9, light=100)
    tuning = tune(main, dim, max_fps=1)
    assert (tuning.current.settings, tuning.current.missed) == (Shortcuts(max_fps=1), 6)
    assert (tuning.best.settings.max_fps or RATE) >= 8
    assert (tuning.best.missed, tuning.best.settings.sub_stream, bool(tuning.best.settings.motion)) == (0, False, True)
    assert tuning.rejected
    assert all((one.missed or one.warning) and one.cost_ms < tuning.best.cost_ms for one in tuning.rejected)


def test_footage_with_too_few_events_proves_nothing(tune, tmp_path):
    tuning = tune(passages(tmp_path / "a.mp4", 12, 2))
    assert (tuning.events, tuning.best, tuning.rejected) == (2, None, ())


def test_files_that_were_joined_are_counted_to_their_end_though_their_times_start_again(tmp_path):
    part = write_video(tmp_path / "a.ts", 20, bf="2").read_bytes()
    (joined := tmp_path / "b.ts").write_bytes(part * 2)
    times = [frame.stream_time_s for _, frame in footage.video_file(str(joined), 60).frames()]
    assert (len(times), times) == (40, sorted(set(times)))


def test_sub_stream_that_ends_early_does_not_pass_for_having_lost_nothing(tune, tmp_path):
    tuning = tune(passages(tmp_path / "a.mp4", 12, 5), passages(tmp_path / "b.mp4", 12, 0))
    assert (tuning.events, tuning.best.settings.sub_stream) == (5, False)


@pytest.mark.parametrize(("seen_s", "end_s", "loss"), [(10, 20, 0), (5, 20, 1), (10, 11, 0)])
def test_run_that_loses_sight_of_what_stays_in_a_zone_differs_in_its_exit(seen_s, end_s, loss):
    def events(until_s, last_s):
        car = Result(label="car", score=1, index=0, box=(40, 40, 60, 60))

        def found(frames, _):
            results = (car,) * (frames.frame.stream_time_s <= until_s)
            return Answer(Inferred(version="1", variant="v", latency_ms=1, results=results))

        run = TrialRun(source(CAMERA, zones=(YARD,)), Shortcuts(), CachedModel(SimpleNamespace(infer=found)))
        for time_s in np.arange(3, last_s, 0.25).tolist():
            run.take(ModelFrames(Frame(av.VideoFrame(100, 100), "", stream_time_s=time_s), None), time_s)
        return run.events

    assert compare_events(events(10, 20), events(seen_s, end_s), (0, 20)) == (loss, loss, 0)
    assert compare_events(events(10, 20), [], (0, 20)) == (1, 0, 0)


def test_recording_keeps_what_came_before_the_camera_dropped_and_says_so(tmp_path, monkeypatch):
    def packets(*_):
        with av.open(str(write_video(tmp_path / "a.mkv", 51))) as video:
            yield from video.demux(video=0)
        raise Unreachable("the camera sends nothing")

    monkeypatch.setattr(footage, "read_packets", packets)
    recording = footage.record(CAMERA, None, 60, tmp_path)
    assert recording.note == "the recording of the camera ended after 2 of 60 s: the camera sends nothing"
    assert len(list(recording.frames())) == 51


def test_footage_that_is_no_video_is_refused(tune, tmp_path):
    (text := tmp_path / "a.mp4").write_text("no video")
    for path, why in (
        (tmp_path, "must be a video file"),
        (text, "no video"),
        (write_video(tmp_path / "b.mp4", 1), "no two"),
    ):
        with pytest.raises(BadInput, match=why):
            tune(path)


def test_recording_starts_at_a_key_frame_and_goes_on_across_a_jump_of_the_clock(tmp_path, monkeypatch):
    def packets(*_):
        with av.open(
            str(write_video(tmp_path / "a.mkv", 60, g="10", keyint_min="10", sc_threshold="0", bf="0"))
        ) as video:
            for number, packet in enumerate(video.demux(video=0)):
                if number >= 3 and packet.size:
                    packet.pts += -50_000 * (number >= 30)
                    yield packet

    monkeypatch.setattr(footage, "read_packets", packets)
    recording = footage.record(CAMERA, None, 1.5, tmp_path)
    for _ in range(2):
        times = [time_s - recording.start_s for time_s, _ in recording.frames()]
        assert times == sorted(times)
        assert (len(times), times[19]) == (pytest.approx(39, abs=1), pytest.approx(0.76))
    assert [path.name for path in tmp_path.iterdir()] == ["a.mkv"]


def crossings(*times, direction="forward", label="car"):
    return [TimedEvent(time_s, ("door", direction), label) for time_s in times]


@pytest.mark.parametrize(
    ("found", "difference"),
    [
        (crossings(10.5, 21.9, 29), (0, 0, 0)),
        (crossings(10, 20, 40), (1, 1, 0)),
        (crossings(10, 10.1, 20, 30), (0, 1, 0)),
        (crossings(10, 20) + crossings(30, direction="backward"), (1, 1, 0)),
        (crossings(10, 20) + crossings(30, label="truck"), (0, 0, 1)),
        (crossings(0.5, 10, 20, 30), (0, 0, 0)),
        ([], (3, 0, 0)),
    ],
)
def test_events_are_paired_by_time_line_and_direction_and_the_ends_of_the_footage_are_not_judged(found, difference):
    assert compare_events(crossings(10, 20, 30, 59), found, (0, 60)) == difference


@pytest.mark.parametrize("seed", range(20))
def test_loss_is_just_the_events_that_were_left_out_however_late_the_rest_come(seed):
    chance = random.Random(seed)
    times = [chance.uniform(5, 50) for _ in range(40)]
    kept = [time_s + chance.uniform(0, 1.9) for time_s in chance.sample(times, chance.randrange(41))]
    assert compare_events(crossings(*times), crossings(*kept), (0, 60)) == (40 - len(kept), 0, 0)


COUNTING = source(CAMERA, "cars", lines=(DOOR,))
PLATES = source(CAMERA, "plates", crops=Crops(workload="cars"))


@pytest.mark.parametrize(
    ("sources", "task", "asked", "why"),
    [
        ([], DETECTOR, {}, "has no source"),
        ([COUNTING], DETECTOR, {"source": "kamera"}, 'did you mean "camera"'),
        ([COUNTING, replace(COUNTING, name="other")], DETECTOR, {}, "name one of camera, other"),
        ([source(CAMERA, "cars")], DETECTOR, {}, "--line or a --zone"),
        ([replace(PLATES, workload="cars")], DETECTOR, {}, "tune that"),
        ([COUNTING], replace(DETECTOR, kind="classify"), {}, "finds no boxes"),
        ([COUNTING], replace(DETECTOR, state=(("a", "b"),)), {}, "has state"),
        ([replace(COUNTING, url="/dev/video0")], DETECTOR, {}, "--footage"),
        ([COUNTING], DETECTOR, {"footage": "rtsp://other/"}, "video file on the device"),
        ([COUNTING], DETECTOR, {"sub_stream": "rtsp://other/small"}, "another scheme, host or port"),
        ([COUNTING], DETECTOR, {"sub_stream": "/small", "footage": "/a.mp4"}, "leave out --footage"),
        ([COUNTING, PLATES], DETECTOR, {"sub_stream": "/small"}, "crops from the small picture"),
    ],
)
def test_source_whose_counts_cannot_be_vouched_for_is_refused(sources, task, asked, why):
    with pytest.raises(BadInput, match=why):
        plan_tuning(StartTuning(**asked), "cars", sources, task, "1", ["portable"])


def test_selector_must_match_one_device_that_has_the_source():
    placed = [SimpleNamespace(device=device, name=name) for device, name in (("a", "road"), ("b", "door"), (None, "x"))]
    assert [device_to_tune(placed, "all", "cars", "door"), device_to_tune(placed[::2], "all", "cars", None)] == [
        "b",
        "a",
    ]
    for sources, name, why in ((placed, None, "such as a"), (placed, "dor", 'mean "door"'), (placed[2:], None, "list")):
        with pytest.raises(BadInput, match=why):
            device_to_tune(sources, "all", "cars", name)


@pytest.mark.parametrize(("given", "shown"), [("/small", "/small"), ("/s?key=Zq", "PATH"), ("rtsp://u:Zq@h/s", "PATH")])
def test_advice_can_be_run_as_it_is_unless_it_would_show_a_secret(given, shown, capsys):
    now = TuningTrial(settings=Shortcuts(), variant="v", inferences_per_second=1, processor_ms=1, model_ms=1)
    best, wild = replace(now, settings=Shortcuts(sub_stream=True)), replace(now, missed=9, extra=9)
    tuning = Tuning(
        device="a",
        source="road",
        version="1",
        seconds=9,
        events=9,
        full_rate=now,
        current=now,
        best=best,
        rejected=(wild,),
    )
    print_tuning(tuning, "cars", given, is_applied=False)
    assert f"source set a cars road --sub-stream {shown}\n" in (out := capsys.readouterr().out)
    assert "--max-loss" not in out
