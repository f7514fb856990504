"""Video files and picture folders, through a real pipeline and real workers."""

import io
import sys
import time
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
import psutil
import pytest
from PIL import Image

from edgeward_bundles.reference_frames.comparison import objects_in
from edgeward_protocol.errors import BadInput, NotFound
from edgeward_protocol.mqtt.pictures import Collect, Collected, Snapped, Snapshot
from edgeward_protocol.mqtt.results import Sighting
from edgeward_protocol.mqtt.sources import Crops, Keep, Zone
from tests.fleet.site import until
from tests.inference.cameras.footage import COLOURS, colour_of, plain, write_video
from tests.inference.cameras.harness import source

pytestmark = pytest.mark.slow


def labels(frames):
    return [[each.label for each in frame.results] for frame in frames]


def of(frames, name):
    return [frame for frame in frames if frame.source == name]


def two_colours(left, right):
    return np.hstack([plain(left, (48, 64)), plain(right, (48, 64))])


def test_every_frame_of_every_kind_of_video_is_seen_once_and_in_order(stage, tmp_path):
    odd = [plain(colour_of(number), (95, 63)) for number in range(30)]
    videos = {
        "h264": write_video(tmp_path / "My clip.MP4", 30),
        "ten-bit": write_video(tmp_path / "a.mkv", 30, pixel_format="yuv422p10le"),
        "mjpeg": write_video(tmp_path / "a.avi", 30, codec="mjpeg", pixel_format="yuvj422p"),
        "odd": write_video(tmp_path / "odd.mkv", odd, pixel_format="yuv444p"),
        "turned": write_video(tmp_path / "phone.mov", 30, turn=90).as_uri(),
    }
    seen = stage.play(*(source(path, name=name) for name, path in videos.items()))
    for name in videos:
        assert [frame.frame for frame in of(seen, name)] == list(range(30))
        assert labels(of(seen, name)) == [[colour_of(number)] for number in range(30)]
    assert [of(seen, name)[0].size for name in ("h264", "odd", "turned")] == [(96, 64), (95, 63), (64, 96)]
    assert of(seen, "h264")[25].position_s == 1
    assert (stage.counts["frames"], stage.counts["dropped"]) == (150, 0)


def test_what_is_no_video_says_why_and_recovers_when_it_becomes_one(stage, tmp_path):
    whole = write_video(tmp_path / "whole.mp4", 5).read_bytes()
    contents = {"text.txt": b"no video\n" * 500, "empty.mp4": b"", "cut.mp4": whole[: len(whole) // 2]}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "folder").mkdir()
    reasons = {
        "text.txt": "no video",
        "empty.mp4": "no video",
        "cut.mp4": "no video",
        "folder": "holds no picture",
        "absent.mp4": "no such file",
    }
    stage.run(*(source(tmp_path / name, name=name) for name in reasons), source("gopher://a:secret@b", name="url"))
    for name, reason in {**reasons, "url": '"gopher://a:***@b" is not valid'}.items():
        assert reason in stage.reaches("down", name).reason
    (tmp_path / "whole.mp4").rename(tmp_path / "absent.mp4")
    stage.reaches("ended", "absent.mp4")
    assert len(stage.seen) == 5


def test_damaged_frames_are_counted_and_the_rest_is_seen(stage, tmp_path):
    video = write_video(tmp_path / "a.avi", 12, codec="mjpeg", pixel_format="yuvj420p")
    content = bytearray(video.read_bytes())
    start = content.index(b"\xff\xd8", len(content) * 3 // 4)
    end = content.index(b"\xff\xd9", start)
    content[start:end] = bytes(end - start)
    video.write_bytes(content)
    seen = stage.play(source(video))
    assert (len(seen), stage.counts["errors"]) == (11, 1)
    assert labels(seen) == [[colour_of(frame.frame)] for frame in seen]
    assert "damaged" in stage.reports["camera"].reason


def test_frames_that_the_decoder_patched_up_are_marked_until_the_next_key_frame(stage, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (12, 64, 96, 3), np.uint8)
    video = write_video(tmp_path / "a.mp4", list(noise), g="4", bf="0", sc_threshold="0")
    with av.open(str(video)) as container:
        fifth = list(container.demux())[5]
    with video.open("r+b") as file:
        file.seek(fifth.pos + 100)
        file.write(bytes(fifth.size - 100))
    seen = stage.play(source(video))
    assert (len(seen), [one.frame for one in seen if one.damaged], stage.counts["errors"]) == (12, [5, 6, 7], 3)
    assert "frame 5 is damaged" in stage.reports["camera"].reason


def test_recording_that_was_cut_off_says_so_and_a_whole_one_does_not(stage, tmp_path):
    whole, cut = write_video(tmp_path / "whole.mkv", 75), tmp_path / "cut.mkv"
    cut.write_bytes(whole.read_bytes()[:-1200])
    stage.play(source(whole, name="whole"), source(cut, name="cut"))
    assert stage.reports["whole"].reason == ""
    assert stage.reports["cut"].reason.endswith("of its 3.0 s")


def test_folder_is_read_as_people_count_and_a_bad_picture_is_named(stage, tmp_path):
    folder = tmp_path / "My pictures"
    folder.mkdir()
    for name, colour, mode in (("10.PNG", "blue", "RGBA"), ("2.jpg", "green", "CMYK"), ("1.png", "red", "P")):
        Image.fromarray(plain(colour, (50 + len(colour), 40))).convert(mode).save(folder / name)
    for junk in (".DS_Store", "._1.png", "notes.txt", "3.jpg"):
        (folder / junk).write_bytes(b"junk")
    seen = stage.play(source(folder))
    assert [(frame.file, frame.size) for frame in seen] == [
        ("1.png", (53, 40)),
        ("2.jpg", (55, 40)),
        ("10.PNG", (54, 40)),
    ]
    assert labels(seen) == [["red"], ["green"], ["blue"]]
    assert "3.jpg is not in a known format" in stage.reports["camera"].reason


def test_model_runs_on_crops_even_if_it_joins_after_the_end(stage, tmp_path):
    video = write_video(tmp_path / "a.mp4", [two_colours("red", "blue"), two_colours("green", "red")] * 3)
    finder = source(video, "halves", "finder", threshold=0.1)
    assert labels(stage.play(finder)) == [["left", "right"]] * 6
    seen = stage.play(
        finder,
        source(video, name="all", crops=Crops(workload="halves")),
        source(video, name="right", crops=Crops(workload="halves", labels=("right",))),
    )
    until(lambda: len(seen) == 18)
    assert labels(of(seen, "all")) == [["red", "blue"], ["green", "red"]] * 3
    assert labels(of(seen, "right")) == [["blue"], ["red"]] * 3
    assert of(seen, "right")[0].results[0].within.box == (48, 0, 96, 64)
    assert len(of(seen, "finder")) == 6


def test_boxes_found_in_a_crop_are_in_the_pixels_of_the_frame(stage, tmp_path):
    video = write_video(tmp_path / "a.mp4", 1)
    stage.workers["inner"] = stage.workers["halves"]
    inner = source(video, "inner", "inner", crops=Crops(workload="halves", labels=("right",)))
    seen = stage.play(source(video, "halves", threshold=0.1), inner)
    assert [each.box for each in of(seen, "inner")[0].results] == [(48, 0, 72, 64)]


def test_sources_that_cannot_run_say_what_they_wait_for(stage):
    stage.run(
        source("/a.mp4", "absent", "undeployed"),
        source("/b.mp4", name="orphan", crops=Crops(workload="halves")),
        source("/c.mp4", name="circle", crops=Crops(workload="colours")),
    )
    assert '"absent" does not run' in stage.reaches("waiting", "undeployed").reason
    assert "no source with this URL" in stage.reaches("down", "orphan").reason
    assert "circle" in stage.reaches("down", "circle").reason


def test_motion_gate_skips_noise_and_the_cap_slows_a_file(stage, tmp_path):
    noise = np.random.default_rng(0).integers(0, 6, (12, 64, 96, 3), np.uint8)
    video = write_video(tmp_path / "a.mp4", [plain("red" if n < 7 else "green") + noise[n] for n in range(12)])
    assert [frame.frame for frame in stage.play(source(video, motion=0.02))] == [0, 7]
    assert stage.counts["still"] == 10
    started = time.monotonic()
    assert len(of(stage.play(source(video, name="slow", max_fps=20)), "slow")) == 12
    assert time.monotonic() - started > 0.5


def test_settings_change_while_a_video_loops(stage, tmp_path):
    video = write_video(tmp_path / "a.mp4", 3)
    stage.run(source(video, "halves", loop=True, max_fps=100))
    until(lambda: len(stage.seen) > 7)
    zone = Zone(name="all", points=((0, 0), (1, 0), (1, 1), (0, 1)))
    seen = stage.run(source(video, "halves", loop=True, threshold=0.1, labels=("right",), zones=(zone,))) or stage.seen
    until(lambda: labels(seen[-1:]) == [["right"]])
    stage.play(source(video, "halves", threshold=0.1, labels=("right",), zones=(zone,)))
    assert [frame.frame for frame in seen] == list(range(len(seen)))
    assert (labels(seen)[0], list(seen[-1].zones), len(seen) % 3) == (["left"], ["all"], 0)


def test_restart_goes_on_where_it_stopped_and_an_ended_file_stays_ended(stage, tmp_path):
    video, seen = write_video(tmp_path / "a.mp4", 200), []
    stage.run(source(video, max_fps=20))
    until(lambda: stage.seen)
    for _ in range(2):
        stage.pipeline.stop()
        seen += stage.seen
        stage.start()
        stage.play(source(video))
    assert [frame.frame for frame in seen + stage.seen] == list(range(200))


def test_snapshot_and_kept_frames_within_their_quota(stage, tmp_path):
    video = write_video(tmp_path / "a.mp4", 30)
    keep = Keep(below=0.5, quota_bytes=4000, every_s=0)
    doubtful = source(video, "halves", threshold=0.1, keep=keep, max_fps=100)
    stage.play(doubtful, source(video, "halves", "sure", keep=keep))
    snapped, jpeg = stage.fetch(Snapshot(source="camera", annotate=False), Snapped, "halves")
    assert snapped.frame.frame == 29
    assert np.allclose(np.asarray(Image.open(io.BytesIO(jpeg))), COLOURS["blue"], atol=6)
    assert stage.fetch(Snapshot(source="camera"), Snapped, "halves")[1] != jpeg
    with pytest.raises(BadInput, match="name one of camera, sure"):
        stage.fetch(Snapshot(), Snapped, "halves")
    with pytest.raises(NotFound, match="has no source"):
        stage.fetch(Snapshot(), Snapped)

    stage.pipeline.stop()
    assert 0 < sum(file.stat().st_size for file in (tmp_path / "pipeline/kept").rglob("*.kept")) <= 4000
    stage.start()
    stage.run()
    collected, pictures = stage.fetch(Collect(), Collected, "halves")
    assert {(each.why, each.frame.source) for each in collected.frames} == {("low-confidence", "camera")}
    assert Image.open(io.BytesIO(pictures[-collected.frames[-1].size :])).size == (96, 64)
    ids = tuple(each.id for each in collected.frames)
    assert stage.fetch(Collect(after=ids[-1]), Collected, "halves")[0].frames == ()
    assert stage.fetch(Collect(forget=ids[:-1]), Collected, "halves")[0].frames == collected.frames[-1:]


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process")
def test_ring_is_reserved_at_the_start_or_refused_with_its_size_and_a_kill_leaves_nothing(stage, tmp_path):
    def slots(process):
        found = {}
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if "edgeward-ring" in str(link.readlink()):
                    found[link.stat().st_ino] = link.stat()
        return found

    video = write_video(tmp_path / "4k.mp4", [plain("red", (3840, 2160))] * 2, preset="ultrafast")
    stage.close_links()
    stage.process.rlimit(psutil.RLIMIT_FSIZE, (1_000_000, psutil.RLIM_INFINITY))
    stage.run(source(video, name="one"), source(video, name="two"))
    assert "MB of shared memory" in stage.reaches("down", "one").reason
    stage.pause()
    stage.process.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
    until(
        lambda: len(found := slots(stage.process)) >= 6 and all(s.st_blocks * 512 >= 12_441_600 for s in found.values())
    )
    stage.open.set()
    until(lambda: len(stage.seen) == 4 and not slots(stage.process))
    stage.run(source(video, loop=True))
    until(lambda: len(stage.seen) > 6)
    stage.pipeline.kill()
    workers = psutil.Process().children()
    until(lambda: not any("edgeward-ring" in Path(f"/proc/{one.pid}/maps").read_text() for one in workers))
    assert not any(map(slots, workers))


def test_samples_count_each_object_and_only_the_best_guess_of_a_classifier(stage, tmp_path):
    video = write_video(tmp_path / "video.mp4", 4)
    stage.play(source(video, "halves", threshold=0.1))
    assert (stage.classes, stage.tenths) == ({"left": 4, "right": 4}, {2: 4, 9: 4})
    guesses = [Sighting(label=label, score=score, index=0) for label, score in (("cat", 0.7), ("dog", 0.3))]
    crops = [Sighting(label=each.label, score=each.score, index=0, within=guesses[0]) for each in guesses]
    assert [each.label for each in objects_in(guesses + crops)] == ["cat", "cat"]
