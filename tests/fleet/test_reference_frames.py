"""Updates that are tried on a camera's own frames, with a real agent, pipeline and ONNX Runtime."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from PIL import Image

from edgeward import BadInput, DeploymentFailed, Policy, SettingsChange, ShadowPolicy
from tests import models
from tests.fleet.site import Site, until, workers
from tests.inference.cameras.footage import write_video

pytestmark = pytest.mark.slow

CELLS = 4


def detector(folder, *, gain=1.0, floor=0.0, lower=0, fails_on_footage=False):
    """Finds each red cell of a 4 by 4 grid. The footage's blue cast, which the proof lacks, can break it."""
    boxes = [[16 * x, 16 * y + lower, 16 * x + 16, 16 * y + 16] for y in range(CELLS) for x in range(CELLS)]
    nodes = [
        make_node("AveragePool", ["image"], ["cells"], kernel_shape=[16, 16], strides=[16, 16]),
        make_node("Conv", ["cells", "redness", "floor"], ["plane"]),
        make_node("Clip", ["plane", "zero", "one"], ["clipped"]),
        make_node("Reshape", ["clipped", "column"], ["scores"]),
        make_node("Conv", ["cells", "greenness", "blue_cast"], ["green"]),
        make_node("Abs", ["green"], ["tint"]),
        make_node("ReduceMax", ["tint"], ["most"], keepdims=0),
        make_node("Less", ["most", "near"], ["is_footage"]),
        make_node("Cast", ["is_footage"], ["row"], to=TensorProto.INT64),
        make_node("Gather", ["one_row", "row"], ["corners"]),
        make_node("Concat", ["corners", "scores", "classes"], ["boxes"], axis=2),
    ]
    weights = {
        "redness": np.float32([gain, -gain, 0]).reshape(1, 3, 1, 1),
        "greenness": np.float32([0, 1, -1]).reshape(1, 3, 1, 1),
        "blue_cast": np.float32([40 / 255]),
        "floor": np.float32([floor]),
        "zero": np.float32(0),
        "one": np.float32(1),
        "near": np.float32(0.03 if fails_on_footage else -1),
        "column": np.int64([1, CELLS**2, 1]),
        "one_row": np.float32([[boxes]]),
        "classes": np.zeros((1, CELLS**2, 1), np.float32),
    }
    ports = [models.tensor("image", [1, 3, 64, 64])], [models.tensor("boxes", [1, CELLS**2, 6])]
    models.save(folder / "model.onnx", nodes, *ports, weights)
    task = 'kind = "detect"\ndecoder = "boxes"\nresize = "stretch"\nscale = 0.00392\nthreshold = 0.4\nlabels = ["ball"]'
    (folder / "bundle.toml").write_text(f'[task]\n{task}\n\n[[variant]]\nname = "portable"\nmodel = "model.onnx"\n')
    return folder


def picture(cell=None):
    pixels = np.full((64, 64, 3), (20, 20, 60), np.uint8)
    if cell is not None:
        row, column = divmod(cell % CELLS**2, CELLS)
        pixels[16 * row : 16 * row + 16, 16 * column : 16 * column + 16, 0] = 240
    return pixels


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("references"), {"ryzen": 1}) as site:
        yield site


def stored_frames(site, name):
    (device,) = site.fleet.devices("ryzen-1")
    return list((device.state.pipeline / "reference" / name).glob("*/*.kept"))


def watch_an_empty_street(site, name, folder):
    video = write_video(folder / "night.mp4", [picture()] * 25)
    site.client.sources.add("ryzen-1", name, video, name="street", settings=SettingsChange(loop=True, max_fps=20))
    until(lambda: site.client.sources.list(workload=name)[0].state == "running")


@pytest.fixture
def street(site, tmp_path, request):
    """The name of a workload whose version 1 saw a ball roll by, and now watches an empty street."""
    name = request.node.originalname[5:45]
    site.deploy(detector(tmp_path / "1"), name, "1")
    day = write_video(tmp_path / "day.mp4", [picture(number // 5) for number in range(80)])
    site.client.sources.add("ryzen-1", name, day, name="street", settings=SettingsChange(loop=True, max_fps=100))
    until(lambda: len(stored_frames(site, name)) >= 5)
    watch_an_empty_street(site, name, tmp_path)
    yield name
    site.client.sources.remove("ryzen-1", name)
    site.client.remove(name, wait=True)
    until(lambda: not stored_frames(site, name))


def test_collapse_is_rejected_on_an_empty_street_and_a_sound_version_is_not(site, street, tmp_path):
    collapses = {
        "floods": ({"floor": 0.9}, "it saw 16.0 objects a frame"),
        "fails": ({"fails_on_footage": True}, r"it failed on (\d+) of \1 reference frames: .*out of"),
        "blind": ({"gain": 0.3}, r"it found 0 of the \d+ objects .*edgeward collect.*--allow-change"),
    }
    for version, (fault, reason) in collapses.items():
        with pytest.raises(DeploymentFailed, match=f'source "street": {reason}'):
            site.deploy(detector(tmp_path / version, **fault), street, version)
        assert site.states(street) == {"ryzen-1": ("rejected", "1")}
    assert "found 0 of" in site.edgeward("compare", street).stdout
    until(lambda: site.client.history(street)[-1].state == "failed")

    saved = site.client.collect("ryzen-1", street, tmp_path / "frames")
    assert len(saved) >= 3
    for one in saved:
        answers = json.loads(Path(one.picture).with_suffix(".json").read_text())
        assert (one.why, answers["version"], answers["results"][0]["label"]) == ("rejected", "1", "ball")
        assert (answers["candidate"]["version"], answers["candidate"]["results"]) == ("blind", [])
        assert Image.open(one.picture).size == (64, 64)

    site.client.rollback(street, wait=True)
    site.client.rollback(street, version="blind", wait=False)
    until(lambda: site.states(street) == {"ryzen-1": ("rejected", "1")})

    status = site.deploy(detector(tmp_path / "sound", gain=0.9), street, "sound")
    (proof,) = status.devices[0].proofs
    assert proof.check("reference frames").passed
    assert proof.reference_frames.found == proof.reference_frames.confident >= 3
    assert (status.rollout.state, status.rollout.cameras.updated.now.objects_per_frame) == ("done", 0)


def test_allow_change_holds_for_one_deployment_and_a_rollback_needs_none(site, street, tmp_path):
    flooding = detector(tmp_path / "2", floor=0.9)
    site.edgeward("deploy", flooding, "--to", "all", "--name", street, "--version", "2", "--allow-change", "--wait")
    assert "which --allow-change accepts" in site.standing(street, "ryzen-1").reason
    with pytest.raises(DeploymentFailed, match="it found 0 of"):
        site.deploy(detector(tmp_path / "3", gain=0), street, "3")
    site.client.rollback(street, version="1", wait=True)
    assert site.states(street) == {"ryzen-1": ("running", "1")}


def test_corrected_frames_let_the_better_model_in_and_keep_the_worse_one_out(site, street, tmp_path):
    """A ball really fills only the lowest quarter of its cell, so the better model disagrees with every box."""
    better, folder = detector(tmp_path / "better", lower=12), tmp_path / "site"
    with pytest.raises(DeploymentFailed, match=r"it found 0 of .*ground-truth add"):
        site.deploy(better, street, "2")
    before = len(stored_frames(site, street))
    site.edgeward("collect", street, "--reference", "--format", "coco", "--output", folder)
    assert len(stored_frames(site, street)) >= before
    with pytest.raises(BadInput, match="all say what the model saw"):
        site.client.ground_truth.add(street, folder)
    coco = json.loads((folder / "annotations.json").read_text())
    for one in coco["annotations"]:
        one["bbox"][1::2] = one["bbox"][1] + 12, 4
    (folder / "annotations.json").write_text(json.dumps(coco))
    (added,) = site.edgeward("ground-truth", "add", street, folder, "--json").json["sets"]
    assert (added["source"], added["frames"]) == ("street", len(coco["images"]))
    assert added["objects"] == {"ball": len(coco["annotations"])}
    (again,) = site.client.ground_truth.add(street, folder, to="all").sets
    assert (again.digest, again.in_use) == (added["digest"], True)
    assert site.client.ground_truth.list(street).sets == (again,)

    status = site.deploy(better, street, "3")
    (accuracy,) = status.devices[0].proofs[0].labelled_frames
    assert (accuracy.f1, accuracy.served_f1, accuracy.is_better) == (1, 0, True)
    assert "it is more accurate on" in site.edgeward("status", street, "--proofs").stdout
    # Its boxes are near enough to the serving version's, but not to the labels.
    worse = detector(tmp_path / "worse", lower=7)
    with pytest.raises(DeploymentFailed, match=r"less accurate on \d+ labelled frames.*differs most on ryzen-1_street"):
        site.deploy(worse, street, "4")
    assert site.client.ground_truth.remove(street).sets == (again,)
    assert site.client.ground_truth.list(street).sets == ()
    site.deploy(worse, street, "5")


def test_shadow_that_sees_no_object_is_inconclusive(site, street, tmp_path):
    policy = Policy(autotune=False, shadow=True, shadow_policy=ShadowPolicy(inputs=2, timeout_s=3))
    with pytest.raises(DeploymentFailed, match="the shadow is inconclusive") as failure:
        site.deploy(detector(tmp_path / "2", gain=0.9), street, "2", policy=policy)
    assert failure.value.status.devices[0].proofs[0].check("shadow").outcome == "inconclusive"


def test_stopped_worker_is_noticed_by_its_proven_latency(site, street):
    (worker,) = until(lambda: len(found := workers(site.fleet.devices("ryzen-1")[0])) == 1 and found)
    worker.suspend()
    # The source may give the same cause in an event of its own.
    (event,) = until(
        lambda: [e for e in site.client.events(workload=street) if e.kind == "worker" and "hung" in e.message]
    )
    assert "took over 120 s" not in event.message


def test_blind_detector_is_rejected_on_a_camera_that_has_only_ever_been_empty(site, tmp_path, vision):
    site.deploy(vision / "models/yolox_nano.onnx", "yard", "1", task="detect")
    watch_an_empty_street(site, "yard", tmp_path)
    model = (vision / "models/yolox_nano.onnx").as_posix()
    (tmp_path / "bundle.toml").write_text(f'[task]\nkind = "detect"\nscale = 0.0039\n[[variant]]\nmodel = "{model}"\n')
    with pytest.raises(DeploymentFailed, match="it finds nothing in 3 stock photographs"):
        site.deploy(tmp_path, "yard", "2")
    site.client.remove("yard", wait=True)


def test_first_version_that_fails_on_every_frame_is_not_done(site, tmp_path):
    video = write_video(tmp_path / "night.mp4", [picture()] * 25)
    site.client.sources.add("ryzen-1", "first", video, settings=SettingsChange(loop=True, max_fps=20))
    # With many cores, the device has given up before its next sample reaches the gate.
    with pytest.raises(DeploymentFailed, match=r"inferences failed|rejected: it keeps failing"):
        site.deploy(detector(tmp_path / "1", fails_on_footage=True), "first", "1")
