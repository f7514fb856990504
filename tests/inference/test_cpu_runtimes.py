"""OpenVINO and PyTorch for real. Each test skips where its runtime is not installed."""

import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest
from msgspec import structs
from onnx import TensorProto
from onnx.helper import make_node

from edgeward_compiler.builder import build
from edgeward_inference.runtimes.registry import find_runtime
from edgeward_inference.serving.request_handler import LoadedVariant
from edgeward_protocol.errors import BadInput, EdgewardError
from tests import models
from tests.inference.workers import load, outputs_of, release


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"{package} is not installed")


def in_openvino(path, folder, **options):
    return LoadedVariant(structs.replace(release(path, folder, **options), runtime="openvino", threads=1))


def recipe(folder, keys, reference="model.onnx"):
    (folder / "bundle.toml").write_text(f'[proof]\nreference = "{reference}"\n[[variant]]\n{keys}\n')
    return folder


@needs("openvino")
def test_openvino_proves_an_onnx_runtime_variant_in_full_precision(tmp_path):
    report = in_openvino(models.dense(tmp_path / "model.onnx", external="weights.bin"), tmp_path).prove()
    assert report.passed
    assert report.accuracy > 0.9999
    assert find_runtime("openvino").available().providers == ("cpu",)


@needs("openvino")
def test_openvino_gives_each_of_many_threads_its_own_answer(tmp_path):
    loaded = in_openvino(models.dense(tmp_path / "model.onnx", 8), tmp_path)
    inputs = [{"x": np.full((1, 8), number / 100, np.float32)} for number in range(200)]
    expected = [outputs_of(loaded, each)["y"] for each in inputs]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(lambda each: outputs_of(loaded, each)["y"], inputs)), expected)


@needs("openvino")
def test_openvino_finds_the_reference_boxes(tmp_path, vision):
    loaded = in_openvino(vision / "models/yolox_nano.onnx", tmp_path, task="detect", samples=vision / "photos")
    assert loaded.prove().accuracy > 0.99


@needs("openvino")
@pytest.mark.parametrize(
    ("element", "array"),
    [
        (TensorProto.INT64, np.array([1, -2])),
        (TensorProto.BOOL, np.array([True, False])),
        (TensorProto.FLOAT16, np.array([1.5, -2], np.float16)),
        (TensorProto.BFLOAT16, np.array([1.5, -2], ml_dtypes.bfloat16)),
    ],
)
def test_openvino_keeps_types(tmp_path, element, array):
    loaded = in_openvino(models.identity(tmp_path / "model.onnx", element, [2]), tmp_path)
    found = outputs_of(loaded, {"x": array})["y"]
    assert (found.dtype, found.tolist()) == (array.dtype, array.tolist())


@needs("openvino")
def test_openvino_refuses_strings(tmp_path):
    with pytest.raises(EdgewardError, match="string tensors"):
        in_openvino(models.identity(tmp_path / "model.onnx", TensorProto.STRING, [2]), tmp_path)


@needs("openvino")
def test_model_that_openvino_cannot_read_is_a_message(tmp_path):
    nodes = [make_node("Binarizer", ["x"], ["y"], domain="ai.onnx.ml")]
    path = models.save(tmp_path / "model.onnx", nodes, [models.tensor("x", [4])], [models.tensor("y", [4])])
    with pytest.raises(EdgewardError, match=r"OpenVINO .* cannot load .*Binarizer"):
        in_openvino(path, tmp_path)


@needs("openvino")
def test_openvino_is_given_its_telemetry_stub():
    check = "import edgeward_inference.runtimes.openvino_runtime, openvino.tools.ovc as o; print(type(o.telemetry))"
    assert "telemetry_stub" in subprocess.run([sys.executable, "-c", check], capture_output=True, text=True).stdout


def test_openvino_in_bf16_gets_the_tolerance_of_16_bits(tmp_path):
    models.dense(tmp_path / "model.onnx")
    keys = 'runtime = "openvino"\nmodel = "model.onnx"\noptions = {precision = "BFloat16"}'
    manifest = build(recipe(tmp_path, keys), tmp_path / "scratch").manifest
    assert (manifest.variants[0].options, manifest.proof.tolerances) == ({"precision": "bf16"}, {"portable": 0.05})


@pytest.fixture
def exported(tmp_path):
    """The same dense layer as model.onnx and as model.pt2."""
    torch = pytest.importorskip("torch")
    models.dense(tmp_path / "model.onnx")

    class Dense(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(256, 256, bias=False)
            self.layer.weight.data = torch.tensor(np.random.default_rng(0).standard_normal((256, 256), np.float32).T)

        def forward(self, *, x):
            return {"y": self.layer(x)}

    shapes = {"x": {0: torch.export.Dim("batch")}}
    program = torch.export.export(Dense().eval(), (), {"x": torch.ones(2, 256)}, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    return tmp_path


@pytest.mark.parametrize(("precision", "lowest", "highest"), [("f32", 0.9999, 1), ("bf16", 0.99, 0.9995)])
def test_torch_archive_is_proved_in_the_precision_asked_for(exported, precision, lowest, highest):
    loaded = load(recipe(exported, f'model = "model.pt2"\noptions = {{precision = "{precision}"}}'), exported)
    report = loaded.prove()
    assert report.passed
    assert lowest < report.accuracy <= highest
    (found,) = outputs_of(loaded, {"x": np.ones((5, 256))}).values()
    assert (found.shape, found.dtype) == ((5, 256), np.float32)


@needs("zentorch")
def test_zentorch_does_the_work_where_it_is_reported(exported):
    if "zentorch" not in find_runtime("torch").available().providers:
        pytest.skip("zentorch is not active on this machine")
    report = load(recipe(exported, 'model = "model.pt2"\nprovider = "zentorch"'), exported).prove()
    assert report.passed
    assert report.accelerator_share > 0.5


@needs("zentorch")
def test_zentorch_without_avx512_is_neither_reported_nor_loaded(exported, monkeypatch):
    monkeypatch.setattr("zentorch._C.is_avx512_supported", lambda: False)
    assert find_runtime("torch").available().providers == ("cpu",)
    # A sandbox would not see the patch.
    request = release(recipe(exported, 'model = "model.pt2"\nprovider = "zentorch"'), exported)
    with pytest.raises(EdgewardError, match="no AVX-512"):
        LoadedVariant(structs.replace(request, unconfined=True))


@pytest.mark.parametrize("graph", [None, b"", b"[]", b'{"graph_module": 3}', b"[" * 100_000], ids=range(5))
def test_file_that_is_no_torch_archive_says_how_to_make_one(tmp_path, graph):
    with zipfile.ZipFile(tmp_path / "model.pt2", "w") as archive:
        archive.writestr("model/data.pkl" if graph is None else "model/models/model.json", graph or b"")
    with pytest.raises(BadInput, match=r"model.pt2 is not a whole torch.export archive: .*torch.export.save"):
        build(recipe(tmp_path, 'model = "model.pt2"'), tmp_path / "scratch")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('options = {precison = "bf16"}', 'did you mean "precision"'),
        ('options = {precision = "int4"}', "choose from f32, bf16"),
        ('provider = "zendnn"', "zentorch"),
    ],
)
def test_mistyped_key_of_a_torch_variant_is_named(tmp_path, keys, message):
    with pytest.raises(BadInput, match=message):
        build(recipe(tmp_path, f'model = "model.pt2"\n{keys}'), tmp_path / "scratch")
