from importlib.resources import files
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageDraw

from edgeward.cameras.settings import parse_faults
from edgeward_inference.camera_health.monitor import CameraMonitor
from edgeward_inference.pipeline.manager import PipelineManager
from edgeward_inference.sources.frames import Frame
from edgeward_protocol.errors import BadInput
from edgeward_protocol.mqtt.sources import CountingLine, SourceSettings
from edgeward_protocol.serving.calls import Inferred
from edgeward_protocol.serving.pipeline import Configure, FrameReply
from tests.fleet.site import until
from tests.inference.cameras.camera_faults import blurred, captured, covered, dimmed, infrared, turned
from tests.inference.cameras.footage import write_video
from tests.inference.cameras.harness import source

PHOTOS = sorted(files("edgeward_bundles").joinpath("reference_frames/photos").iterdir())
SCENE = Image.open(PHOTOS[-1]).convert("RGB").resize((320, 180))
STEP_S = 5


class Camera:
    def __init__(self, folder, **settings):
        self.monitor, self.settings = CameraMonitor(folder / "a.view", "camera"), SourceSettings(**settings)
        self._random, self._clock = np.random.default_rng(1), count(0, STEP_S)

    def show(self, picture, seconds, noise=2.0):
        """Return every fault that was named meanwhile, in order. `picture` may be a function of the step."""
        faults = []
        for step in range(seconds // STEP_S):
            frame = captured(picture(step) if callable(picture) else picture, self._random, noise)
            self.monitor.observe(frame, self.settings, next(self._clock))
            faults.append(self.monitor.fault)
        return list(dict.fromkeys(faults))


@pytest.fixture
def camera(tmp_path):
    camera = Camera(tmp_path)
    assert camera.show(SCENE, 90) == [None]
    return camera


def stamped(picture):
    """A picture with a clock in its corner."""

    def at(step):
        ImageDraw.Draw(result := picture.copy()).text((4, 4), f"2026-01-01 12:00:{step * STEP_S:03}", "white")
        return result

    return at


@pytest.mark.parametrize(
    ("fault", "picture", "noise"),
    [
        ("dark", stamped(dimmed(SCENE, 0.02)), 3),
        ("covered", stamped(covered(SCENE, (120, 90, 70))), 3),
        ("covered", covered(SCENE, (60, 50, 40), 0.75), 2),
        ("blurred", stamped(blurred(SCENE, 0.012)), 1),
        ("frozen", stamped(SCENE), 0),
        ("moved", turned(SCENE, right=0.05), 2),
        ("moved", turned(SCENE, degrees=25), 2),
    ],
)
def test_fault_is_named_within_two_minutes_and_ends_with_its_cause(camera, fault, picture, noise):
    assert camera.show(picture, 100, noise) == [None, fault]
    assert camera.show(SCENE, 20)[-1] is None


@pytest.mark.parametrize(
    "picture",
    [
        lambda step: dimmed(SCENE, 0.93**step),
        infrared(SCENE),
        turned(SCENE, right=0.007),
        lambda step: covered(SCENE, (0, 0, 0)) if step % 12 < 8 else SCENE,
    ],
    ids=["dusk", "infrared", "wind", "lorries"],
)
def test_harmless_change_is_no_fault(camera, picture):
    assert camera.show(picture, 130, 3) == [None]


def test_small_object_in_a_scene_without_noise_is_not_frozen(camera):
    def walking(step):
        (result := SCENE.copy()).paste("blue", (9 * step, 80, 9 * step + 12, 110))
        return result

    assert camera.show(walking, 130, 0) == [None]


def test_camera_on_a_vehicle_has_not_moved_when_it_stops(tmp_path):
    camera = Camera(tmp_path)
    assert camera.show(lambda step: turned(SCENE, right=step % 9 / 20, degrees=40 * step), 100) == [None]
    assert camera.show(SCENE, 100) == [None]


def test_move_while_the_device_was_off_lasts_until_an_operator_acts(camera, tmp_path):
    moved, line = turned(SCENE, down=0.1), CountingLine(name="door", start=(0, 0), end=(1, 1))
    for action, faults in (
        ({}, [None, "moved"]),
        ({"ignore_faults": ("moved",)}, [None]),
        ({"lines": (line,)}, [None]),
    ):
        assert Camera(tmp_path, **action).show(moved, 70) == faults
    camera.show(moved, 70)
    camera.settings = SourceSettings(view_accepted_at=5.0)
    assert camera.show(moved, 90) == [None]
    # A fleet file knows nothing of the acceptance, and must not accept the next move.
    assert Camera(tmp_path).show(SCENE, 70) == [None, "moved"]


def test_damaged_file_of_views_is_learned_again(tmp_path):
    (tmp_path / "a.view").write_bytes(b"PK\3\4 cut off")
    assert Camera(tmp_path).show(SCENE, 20) == [None]


def test_pictures_from_a_folder_are_not_judged(tmp_path):
    monitor, black = CameraMonitor(tmp_path / "a.view", "folder"), Image.new("RGB", (320, 180))
    for now_s in range(0, 100, STEP_S):
        monitor.observe(Frame(black, "pictures", file="a.jpg"), SourceSettings(), now_s)
    assert monitor.fault is None


def test_faults_to_ignore_are_checked():
    assert parse_faults("Moved; dark,moved") == ("moved", "dark")
    with pytest.raises(BadInput, match='"blurry" is no fault of a camera: choose from dark'):
        parse_faults("blurry")


def test_black_camera_is_degraded_with_the_reason_until_the_fault_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr("edgeward_inference.camera_health.monitor.EVERY_S", (0, 0))
    video = write_video(tmp_path / "a.mp4", [np.zeros((180, 320, 3), np.uint8)] * 5)
    reply = FrameReply(answer=Inferred(version="1", variant="v", latency_ms=1, has_task=True)), b""
    manager = PipelineManager(
        SimpleNamespace(ask=lambda _, kind: reply if kind is FrameReply else (kind(), b""), notify=lambda *_: None),
        tmp_path,
    )

    def reason_once(state, **settings):
        manager.configure(
            Configure(sources=(source(video, "w", loop=True, **settings),), serving=frozenset("w")), b"{}"
        )
        return until(lambda: [one.reason for one in manager.status().reports if one.state == state])[0]

    try:
        assert reason_once("degraded").startswith("the picture is dark")
        assert reason_once("running", ignore_faults=("dark",)) == ""
    finally:
        manager.configure(Configure(sources=(), serving=frozenset()), b"{}")
