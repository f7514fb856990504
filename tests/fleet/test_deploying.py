import io
from contextlib import closing
from functools import partial

import msgspec
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from PIL import Image
from sqlalchemy import select

from edgeward import DeploymentFailed, NotFound, Policy
from edgeward.home import Home
from edgeward_controller.store.database import Inventory
from edgeward_controller.store.tables import WorkloadRow
from tests import models
from tests.fleet.bundles import wrong_bundle
from tests.fleet.site import until


def test_bare_model_is_served_and_its_outputs_equal_onnx_runtime(shared, name, tmp_path):
    model = models.dense(tmp_path / "model.onnx", 64)
    done = shared.edgeward("deploy", model, "--to", "site=berlin", "--name", name, "--version", "1", "--wait", "--json")
    assert [(one["name"], one["state"], one["version"], one["variant"]) for one in done.json["devices"]] == [
        ("ryzen-1", "running", "1", "portable"),
        ("ryzen-2", "running", "1", "portable"),
    ]
    assert all(one["bytes_downloaded"] > model.stat().st_size for one in done.json["devices"])
    assert "ryzen-2: running" in done.stderr

    batch = np.random.default_rng(0).standard_normal((5, 64), np.float32)
    np.save(tmp_path / "x.npy", batch)
    answer = shared.edgeward(
        "infer", "ryzen-2", name, tmp_path / "x.npy", "--output", tmp_path / "y.npz", "--json"
    ).json
    assert (answer["version"], answer["variant"], answer["results"], answer["simulated"]) == ("1", "portable", [], True)
    assert answer["latency_ms"] > 0
    np.testing.assert_array_equal(
        np.load(tmp_path / "y.npz")["y"], onnxruntime.InferenceSession(model).run(None, {"x": batch})[0]
    )
    assert "passed" in shared.edgeward("status", name).stdout


def test_external_data_and_several_tensors_of_other_types_arrive_whole(shared, name, tmp_path):
    model = models.save(
        tmp_path / "my model" / "model.onnx",
        [make_node("Add", ["numbers", "offset"], ["sum"]), make_node("Identity", ["words"], ["echo/0"])],
        [models.tensor("numbers", ["n", 2], TensorProto.INT64), models.tensor("words", ["m"], TensorProto.STRING)],
        [models.tensor("sum", ["n", 2], TensorProto.INT64), models.tensor("echo/0", ["m"], TensorProto.STRING)],
        {"offset": np.array([2**60, -1])},
        external="weights.bin",
    )
    shared.deploy(model, name, to="epyc-1")
    outputs = shared.client.infer("epyc-1", name, {"numbers": [[1, 2]], "words": ["Straße", ""]}).outputs
    assert outputs["sum"].tolist() == [[2**60 + 1, 1]]
    assert outputs["echo/0"].tolist() == ["Straße", ""]


def test_picture_becomes_a_labelled_result(shared, name, tmp_path):
    (tmp_path / "labels.txt").write_text("\n".join(models.COLOURS))
    shared.deploy(
        models.colour_classifier(tmp_path / "m.onnx"),
        name,
        to="ryzen-1",
        task="classify",
        labels=tmp_path / "labels.txt",
    )
    Image.new("RGB", (90, 60), "blue").save(picture := io.BytesIO(), "PNG")
    assert shared.client.infer("ryzen-1", name, picture.getvalue()).results[0].label == "blue"


def test_real_detector_finds_the_cat(shared, name, vision):
    labels = vision / "models/coco_labels.txt"
    shared.deploy(
        vision / "models/yolox_nano.onnx", name, to="ryzen-1", task="detect", labels=labels, samples=vision / "photos"
    )
    (cat,) = shared.edgeward("infer", "ryzen-1", name, vision / "photos/chelsea.png", "--json").json["results"]
    assert (cat["label"], cat["score"]) == ("cat", pytest.approx(0.62, abs=0.03))
    assert cat["box"] == pytest.approx([0, 0, 449, 300], abs=4)


def test_wrong_model_is_rejected_and_the_old_one_serves_on(shared, name, tmp_path):
    shared.deploy(models.affine(tmp_path / "good.onnx", 5), name, "1", to="ryzen-1")
    bad = wrong_bundle(tmp_path / "bad")
    done = shared.edgeward(
        "deploy", bad, "--to", "ryzen-1", "--name", name, "--version", "2", "--wait", "--json", status=1
    )
    (device,) = done.json["devices"]
    assert (device["state"], device["version"]) == ("rejected", "1")
    assert 'output "y"' in device["reason"]
    assert not device["proofs"][0]["passed"]
    assert shared.factor("ryzen-1", name) == 5
    # The estimate of capacity needs the timings of the version that still serves.
    with closing(Inventory(Home(shared.home).controller.inventory)) as inventory, inventory.read() as db:
        report = db.scalar(select(WorkloadRow.report).where(WorkloadRow.name == name))
    assert [proof.passed for proof in report.serving.proofs] == [True]


def test_next_variant_serves_when_the_first_fails_its_proof(shared, name, tmp_path):
    bundle = wrong_bundle(tmp_path, extra='\n[[variant]]\nname = "right"\nmodel = "reference.onnx"\n')
    (device,) = shared.deploy(bundle, name, to="ryzen-1").devices
    assert device.variant == "right"
    assert '"wrong" failed' in device.reason
    assert shared.factor("ryzen-1", name) == 2


def test_named_variant_serves_outlasts_a_rollback_and_is_not_inherited(shared, name, tmp_path):
    def served(status):
        return status.devices[0].version, status.devices[0].variant

    models.affine(tmp_path / "m.onnx", 3)
    bundle = tmp_path / "bundle.toml"
    bundle.write_text("".join(f'[[variant]]\nname = "{one}"\nmodel = "m.onnx"\n' for one in ("first", "second")))
    deploy = partial(shared.client.deploy, to="ryzen-1", wait=True)
    assert served(deploy(bundle, name=name, version="1", policy=Policy(autotune=False))) == ("1", "first")
    for dry_run in (True, False):
        with pytest.raises(NotFound, match='no variant "secnod"; did you mean "second"'):
            deploy(f"{name}:1", variant="secnod", dry_run=dry_run)
    assert deploy(f"{name}:1", variant="second", dry_run=True).devices[0].variant == "second"
    switched = shared.edgeward("deploy", f"{name}:1", "--to", "ryzen-1", "--variant", "second", "--wait", "--json")
    assert switched.json["devices"][0]["variant"] == "second"
    assert served(deploy(bundle, name=name, version="2")) == ("2", "first")
    assert served(shared.client.rollback(name, wait=True)) == ("1", "second")
    assert served(deploy(f"{name}:1")) == ("1", "first")


def test_rollbacks_go_back_step_by_step_past_a_rejected_version_with_no_download(shared, name, tmp_path):
    for version in (1, 2):
        shared.deploy(models.affine(tmp_path / f"{version}.onnx", version), name, str(version), to="ryzen-1")
    with pytest.raises(DeploymentFailed, match="0 of 1 devices run it"):
        shared.deploy(wrong_bundle(tmp_path / "bad"), name, "3", to="ryzen-1")
    shared.deploy(models.affine(tmp_path / "4.onnx", 4), name, "4", to="ryzen-1")

    (device,) = shared.edgeward("rollback", name, "--wait", "--json").json["devices"]
    assert (device["state"], device["version"], device["bytes_downloaded"]) == ("running", "2", 0)
    assert shared.factor("ryzen-1", name) == 2
    assert shared.client.rollback(name, wait=True).version == "1"
    assert "no earlier version" in shared.edgeward("rollback", name, status=2).stderr
    shared.client.rollback(name, version="4", wait=True)
    assert shared.factor("ryzen-1", name) == 4
    history = shared.edgeward("history", name, "--json").json
    assert [(one["action"], one["version"], one["by"]) for one in history[-2:]] == [
        ("rollback", None, "owner"),
        ("rollback", "4", "owner"),
    ]


def test_release_steps_one_by_one_with_a_free_text_version(shared, name, tmp_path):
    version = "1.0 β/rc:1 [b]&?#%"
    model = models.affine(tmp_path / "m.onnx", 7)
    built = shared.edgeward("bundle", "build", model, "--name", name, "--version", version, "--json", cwd=tmp_path).json
    model.unlink()
    shared.edgeward("bundle", "sign", built["path"], cwd=tmp_path)
    assert shared.edgeward("bundle", "push", built["path"], "--json", cwd=tmp_path).json["digest"] == built["digest"]
    assert version in shared.edgeward("bundle", "list").stdout
    assert version in shared.edgeward("deploy", f"{name}:{version}", "--to", "epyc-1", "--no-autotune", "--wait").stdout
    assert shared.factor("epyc-1", name) == 7


def test_dry_run_says_who_gets_what_and_stores_nothing(shared, name, tmp_path):
    models.affine(tmp_path / "m.onnx")
    (tmp_path / "bundle.toml").write_text('[[variant]]\nname = "gpu"\nmodel = "m.onnx"\nprovider = "migraphx"\n')
    devices = shared.edgeward("deploy", tmp_path, "--to", "all", "--name", name, "--dry-run", "--json").json["devices"]
    assert [(one["state"], one["variant"]) for one in devices] == [("incompatible", None)] * 3
    assert 'variant "gpu"' in devices[0]["reason"]
    assert name not in shared.client.workloads() + [bundle.name for bundle in shared.client.bundles.pushed()]


def test_changing_one_workload_leaves_another_alone_and_removal_frees_the_disk(shared, name, tmp_path):
    (device,) = shared.fleet.devices("ryzen-2")
    shared.deploy(models.affine(tmp_path / "a.onnx", 2), name, to="ryzen-2")
    for factor in (3, 4, 5):
        shared.deploy(models.affine(tmp_path / "b.onnx", factor), f"{name}-b", to="ryzen-2")
    assert (shared.factor("ryzen-2", name), shared.factor("ryzen-2", f"{name}-b")) == (2, 5)
    until(lambda: len(list(device.state.releases.iterdir())) == 3)

    assert shared.edgeward("remove", f"{name}-b", "--wait", "--json").json["devices"] == []
    assert len(list(device.state.releases.iterdir())) == 1
    assert shared.factor("ryzen-2", name) == 2
    assert [event.kind for event in shared.client.events(device="ryzen-2", workload=name)] == ["running"]


def test_telemetry_arrives_in_the_inventory(site, tmp_path):
    site.fleet.add({"ryzen": 1})
    site.edgeward("device", "intervals", "all", "--telemetry", "0.3s")
    site.deploy(models.affine(tmp_path / "m.onnx"), "gate", "1")
    for _ in range(25):
        site.factor("ryzen-1", "gate")

    def counted():
        (metrics,) = msgspec.to_builtins(site.client.metrics())
        calls = sum(one["inferences"] for one in metrics["workloads"] if one["memory_bytes"])
        return calls == 25 and "cpu_percent" in metrics["readings"] and metrics

    metrics = until(counted)
    (gate,) = metrics["workloads"]
    assert 0 < gate["p50_ms"] <= gate["p95_ms"] <= gate["p99_ms"]
    assert gate["per_second"] > 0
    assert metrics["simulated"]
    assert 20 < metrics["readings"]["temperature_c"] < 110
    assert metrics["readings"]["memory_used_bytes"] > 0
    assert "ryzen-1 (simulated)" in site.edgeward("metrics").stdout
