"""The real runtime in a real worker, on a simulated DPU."""

import io
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from PIL import Image

from edgeward_bundles.manifest import QUANTIZED_TOLERANCE
from edgeward_compiler.toolchain.dpu.partition import partition
from edgeward_compiler.toolchain.onnx_graph import simplified
from edgeward_inference.proof.metrics import tensor_error
from edgeward_protocol.errors import BadInput, EdgewardError
from edgeward_protocol.serving.calls import Inferred
from edgeward_protocol.serving.frames import read_frame
from edgeward_protocol.serving.worker import Look
from edgeward_protocol.wire import decode
from edgeward_sim.boards.board_file import Speed
from edgeward_sim.mixed_bundle import write_mixed_bundle
from edgeward_sim.stand_ins.xmodel import OnCpu, OnDpu, write_xmodel
from edgeward_sim.vendors.accelerators.activity import AcceleratorMeter
from edgeward_sim.vendors.accelerators.faults import stick_dpu
from edgeward_sim.vendors.dpu.vart import free_cma_bytes
from tests.compiler.toolchain.networks import detector
from tests.inference.accelerators import nets
from tests.inference.accelerators.nets import B4096, B4096_ARGMAX, batch, chain, fixed, in_float, pair
from tests.inference.workers import release
from tests.models import save, tensor

RUN_DIRECTLY = """
import sys, numpy, vart, xir
graph = xir.Graph.deserialize(sys.argv[1])
children = graph.get_root_subgraph().toposort_child_subgraph()
runner = vart.Runner.create_runner(next(each for each in children if each.get_attr("device") == "DPU"), "run")
print("created", flush=True)
buffers = [[numpy.zeros(each.dims, "int8") for each in side] for side in (runner.get_input_tensors(), runner.get_output_tensors())]
runner.wait(runner.execute_async(*buffers))
"""  # noqa: E501


@pytest.fixture
def kv260(bench):
    board = bench("kv260")
    board.load_dpu(B4096)
    return board


def mixed(folder, kind):
    path = write_mixed_bundle(nets.two_by_two(folder / "float.onnx"), folder / "mixed", [kind], name="net")
    return release(path, folder, kind)


def test_batch_of_seven_with_two_inputs_and_outputs_fills_a_hardware_batch_of_six_twice(bench, tmp_path):
    worker = bench("vck190").serve(mixed(tmp_path, "vck190"))
    found, expected = worker.infer(pair(7)), in_float(tmp_path / "float.onnx", pair(7))
    for name, array in expected.items():
        assert (found[name].shape, found[name].dtype) == (array.shape, array.dtype)
        assert 0.001 < tensor_error(array, found[name]) < 0.1
    alone = worker.infer({name: array[6:] for name, array in pair(7).items()})
    np.testing.assert_array_equal(alone["map"], found["map"][6:])
    with pytest.raises(BadInput, match='"left" has 2, "right" has 3'):
        worker.infer({"left": pair(2)["left"], "right": pair(3)["right"]})


def test_concurrent_frames_share_the_hardware_batch_and_keep_their_own_results(bench, tmp_path):
    nodes = [make_node("Flatten", ["image"], ["flat"]), make_node("Gemm", ["flat", "head"], ["y"], transB=1)]
    ports = [tensor("image", [1, 3, 8, 8])], [tensor("y", [1, 5])]
    model = save(tmp_path / "float.onnx", nodes, *ports, {"head": nets.weights(5, 192)})
    path = write_mixed_bundle(model, tmp_path / "mixed", ["vck190"], name="net")
    path.write_text(path.read_text() + '[task]\nkind = "classify"\nscale = 0.004\n')
    worker, look, pictures = bench("vck190").serve(release(path, tmp_path, "vck190")), Look(for_throughput=True), []
    for number in range(20):
        Image.new("RGB", (8, 8), (12 * number, 250 - 12 * number, 90)).save(file := io.BytesIO(), "PNG")
        pictures.append(file.getvalue())
    alone = [worker.call(look, picture)[0].results for picture in pictures]
    for picture in pictures:
        worker.send(look, picture)
    assert [decode(read_frame(worker.stdout)[0], Inferred, "the answer").results for _ in pictures] == alone
    assert len(set(alone)) > 10


@pytest.mark.parametrize("stages", [2, 20])
def test_several_dpu_subgraphs_run_with_cpu_operators_between(kv260, tmp_path, stages):
    worker = kv260.serve(on_dpu(chain(tmp_path, stages)))
    report, given = worker.prove(), {"x": batch(3, 8)}
    assert report.passed, report.reason
    assert 0.1 < report.accelerator_share < 1
    assert 0 < report.runtime_share <= 1
    assert tensor_error(in_float(tmp_path / "float.onnx", given)["y"], worker.infer(given)["y"]) < QUANTIZED_TOLERANCE


def on_dpu(path):
    return release(path, path.parent, "dpu")


def test_detectors_heads_are_joined_and_get_their_sigmoid(kv260, tmp_path):
    nodes = [
        make_node("Conv", ["image", "kernel"], ["fine"]),
        make_node("Conv", ["image", "kernel"], ["coarse"], strides=[2, 2]),
        *(make_node("Reshape", [name, "rows"], [f"{name}.rows"]) for name in ("fine", "coarse")),
        make_node("Concat", ["fine.rows", "coarse.rows"], ["raw"], axis=2),
        make_node("Split", ["raw"], ["boxes", "logits"], axis=1),
        make_node("Sigmoid", ["logits"], ["scores"]),
        make_node("Concat", ["boxes", "scores"], ["all"], axis=1),
        make_node("Transpose", ["all"], ["cells"], perm=[0, 2, 1]),
    ]
    constants = {"kernel": nets.weights(8, 3, 1, 1), "rows": np.array([1, 8, -1])}
    model = save(
        tmp_path / "float.onnx", nodes, [tensor("image", [1, 3, 4, 4])], [tensor("cells", [1, 20, 8])], constants
    )
    heads = OnDpu((fixed("a", 2, 2, 8), fixed("b", 4, 4, 8)))
    write_xmodel(tmp_path / "model.xmodel", B4096, [fixed("in", 4, 4, 3, point=6)], [heads, OnCpu()])
    given = {"image": batch(1, 3, 4, 4)}
    found = kv260.serve(on_dpu(nets.recipe(tmp_path, "sigmoid_from = 4"))).infer(given)["cells"]
    np.testing.assert_allclose(found, in_float(model, given)["cells"], atol=0.05)
    assert not (found[..., :4] * 32 % 1).any()


def test_postprocessing_beside_an_xmodel_runs_in_float(kv260, tmp_path):
    model = detector(tmp_path / "float.onnx")
    onnx.save(partition(simplified(model)).postprocess, tmp_path / "model.postprocess.onnx")
    heads = OnDpu((fixed("boxes", 4, 4, 4, point=5), fixed("scores", 4, 4, 2, point=5)))
    write_xmodel(tmp_path / "model.xmodel", B4096, [fixed("in", 16, 16, 3, point=6)], [heads, OnCpu()])
    given = {"x": batch(1, 3, 16, 16) / 4}
    found = kv260.serve(on_dpu(nets.recipe(tmp_path, 'layout = "NCHW"'))).infer(given)["y"]
    expected = in_float(model, given)["y"]
    assert expected.max() > 128
    np.testing.assert_allclose(found, expected, rtol=0.1)


def test_vendors_xmodel_runs_the_bundles_model_at_its_own_scales(bench, tmp_path, real_files):
    nodes = [
        make_node("Flatten", ["image"], ["flat"]),
        make_node("Gemm", ["flat", "head"], ["logits"], transB=1),
        make_node("Softmax", ["logits"], ["digits"]),
    ]
    head = {"head": 4 * nets.weights(10, 784)}
    model = save(tmp_path / "float.onnx", nodes, [tensor("image", [1, 1, 28, 28])], [tensor("digits", [1, 10])], head)
    shutil.copyfile(real_files / "k26-dpu-mnist/mnist.xmodel", tmp_path / "model.xmodel")
    board, given = bench("kv260"), {"image": batch(1, 1, 28, 28)}
    board.load_dpu(B4096_ARGMAX)
    found = board.serve(on_dpu(nets.recipe(tmp_path))).infer(given)["digits"]
    assert tensor_error(in_float(model, given)["digits"], found) < 0.2
    quarters = 4 * np.log(found / found.max())
    np.testing.assert_allclose(quarters, np.round(quarters), atol=1e-3)


def test_xmodel_with_no_onnx_model_in_its_bundle_is_refused_not_invented(kv260, tmp_path):
    with pytest.raises(EdgewardError, match="runs the bundle's ONNX model, and net has none"):
        kv260.serve(on_dpu(chain(tmp_path, 1, portable="")))


def test_board_with_no_dpu_loaded_says_so(bench, tmp_path):
    with pytest.raises(EdgewardError, match="no DPU is loaded"):
        bench("kv260").serve(on_dpu(chain(tmp_path, 1)))


@pytest.mark.parametrize(
    ("loaded", "cma_mib", "created", "message"),
    [(None, 1000, False, "no DPU"), (B4096_ARGMAX, 1000, True, "fingerprint check"), (B4096, 0, False, "of CMA")],
)
def test_simulated_vart_ends_the_process_where_the_real_one_does(bench, tmp_path, loaded, cma_mib, created, message):
    board = bench("kv260", cma_mib=cma_mib)
    board.load_dpu(loaded)
    mixed(tmp_path, "kv260")
    command = [sys.executable, "-c", RUN_DIRECTLY, tmp_path / "mixed/kv260/model.xmodel"]
    done = subprocess.run(command, env=board.environment, capture_output=True, text=True)
    assert (done.returncode, "created" in done.stdout) == (134, created)
    assert message in done.stderr


def test_dpu_that_repeats_itself_is_noticed_and_fails_the_proof_until_programmed_again(kv260, tmp_path):
    load = mixed(tmp_path, "kv260")
    worker = kv260.serve(load)
    worker.infer({name: -array for name, array in pair(1).items()})
    stick_dpu(kv260.root)
    with pytest.raises(EdgewardError, match="same output for every input"):
        worker.infer(pair(1))
    assert "same answer" in kv260.serve(load).prove().reason
    kv260.load_dpu(B4096)
    assert worker.prove().passed


def test_sound_model_that_gives_one_answer_to_several_inputs_is_not_taken_for_stuck(kv260, tmp_path):
    save(tmp_path / "float.onnx", [make_node("Relu", ["x"], ["y"])], [tensor("x", [1, 8])], [tensor("y", [1, 8])])
    write_xmodel(tmp_path / "model.xmodel", B4096, [fixed("in", 8)], [OnDpu((fixed("out", 8),))])
    worker = kv260.serve(on_dpu(nets.recipe(tmp_path)))
    answers = [worker.infer({"x": np.full((1, 8), value)})["y"][0, 0] for value in (0.5, -0.25, -0.5, -0.75, 0.5)]
    assert answers == pytest.approx([0.5, 0, 0, 0, 0.5], abs=1 / 32)


def test_workers_share_the_cma_and_one_that_ends_gives_its_part_back(kv260, tmp_path):
    load = on_dpu(chain(tmp_path, 1, memory_bytes=600 * 2**20))
    first = kv260.serve(load)
    assert free_cma_bytes(kv260.root) == 400 * 2**20
    first.kill()
    first.wait()
    assert free_cma_bytes(kv260.root) == 1000 * 2**20


def test_dpu_keeps_the_boards_pace_and_shows_how_busy_it_was(bench, tmp_path):
    board, meter = bench("kv260", speed=Speed(points=((1, 20),))), AcceleratorMeter()
    board.load_dpu(B4096)
    worker = board.serve(mixed(tmp_path, "kv260"))
    meter.share(board.root, 1)
    worker.infer(pair(4))
    assert worker.latest.latency_ms >= 199
    assert 0.0199 <= meter.share(board.root, 10) <= worker.latest.latency_ms / 10_000
    assert meter.share(board.root, 10) == 0
