"""A bundle's own code: what it may return, how its failures are reported, and what it cannot reach."""

import os
import random
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from edgeward_bundles.matching import match, why_not
from edgeward_bundles.task import CODE_FOLDER, Task
from edgeward_compiler.builder import build
from edgeward_compiler.proofs.cases import seeded_picture
from edgeward_compiler.tasks import code_files
from edgeward_compiler.tasks.metadata import Predecessor
from edgeward_inference.sandbox import custom_code
from edgeward_inference.sandbox.custom_code import CustomCode
from edgeward_inference.sandbox.messages import Postprocess
from edgeward_inference.sandbox.user_results import read_results
from edgeward_inference.serving.request_handler import LoadedVariant
from edgeward_protocol.capabilities import Capabilities, Runtime
from edgeward_protocol.errors import BadInput, EdgewardError
from edgeward_protocol.serving.calls import Result
from edgeward_protocol.serving.worker import Look
from edgeward_protocol.wire import decode, encode
from edgeward_system.confinement import landlock
from edgeward_system.confinement.policy import why_no_confinement
from edgeward_system.memory_files import memory_file
from tests import models
from tests.inference.workers import load, release

pytestmark = pytest.mark.skipif(bool(why_no_confinement()), reason=why_no_confinement())

CALL = Postprocess(size=(100, 50), time=0, source="", threshold=0.1, top_k=9, labels=("car", "bus"), placement=None)


def project(folder, code, keys="", name="plates.py"):
    folder.mkdir(exist_ok=True)
    models.colour_classifier(folder / "m.onnx")
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(code)
    task = f'[task]\nkind = "custom"\ncode = "{name.split("/")[0]}"\n{keys}\n'
    (folder / "bundle.toml").write_text(f'{task}[[variant]]\nmodel = "m.onnx"\n')
    return folder


def started(folder, code, **keys):
    (folder / CODE_FOLDER).mkdir(parents=True)
    (folder / CODE_FOLDER / "own.py").write_text(code)
    return closing(CustomCode(folder, Task(kind="custom", code="own.py", **keys)))


def test_folder_of_code_reads_its_own_files_and_places_results_in_the_frame(tmp_path):
    code = """
import pathlib, helper
def postprocess(outputs, frame):
    word = pathlib.Path(__file__).with_name("word.txt").read_text()
    points = frame.to_source([[16, 16]])
    return [{"label": helper.LABEL, "box": frame.to_source([0, 0, 16, 32]), "text": word, "keypoints": points,
             "from": frame.source, "at": frame.time, "classes": outputs["logits"].shape[1]}]
"""
    folder = project(tmp_path / "p", code, name="code/main.py")
    (folder / "code/helper.py").write_text("LABEL = 'plate'")
    (folder / "code/word.txt").write_text("B AB 123")
    loaded = load(folder, tmp_path)
    assert loaded.prove().passed
    look = Look(region=(2, 4, 10, 8), source="gate", time=7.5)
    (found,) = loaded.infer_frame(look, seeded_picture(1)).results
    assert (found.label, found.box, found.text, found.keypoints) == ("plate", (2, 4, 6, 8), "B AB 123", ((6, 6, 1),))
    assert found.fields == {"from": "gate", "at": 7.5, "classes": 3}


def test_own_preprocess_makes_the_inputs_and_keys_beside_it_are_refused(tmp_path):
    code = """
import numpy as np
def preprocess(picture):
    blue = np.zeros((1, 3, 32, 32))
    blue[0, 2] = picture.width
    return {"image": blue}
def postprocess(outputs, frame):
    yield {"label": outputs["logits"].argmax(), "size": frame.size}
"""
    loaded = load(project(tmp_path / "p", code, 'labels = ["r", "g", "b"]'), tmp_path)
    assert loaded.infer_frame(Look(), seeded_picture(0)).results == (
        Result(label="b", score=1, index=2, fields={"size": [6, 6]}),
    )
    with pytest.raises(BadInput, match=r'"mean" under \[task\] would do nothing'):
        build(project(tmp_path / "p", code, "mean = 0.5"), tmp_path)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("return 1 / 0", r'(?s)Traceback.*File "plates.py", line 4, in postprocess.*1 / 0.*ZeroDivisionError'),
        ("while True: pass", r'(?s)plates.py hung for 0.3 s: .*File "plates.py", line 4 in postprocess'),
        ("os._exit(3)", "plates.py ended with status 3"),
        ("return [{'label': 'a', 'score': 7}]", "score must be from 0 to 1"),
    ],
)
def test_code_that_goes_wrong_on_the_device_fails_there_with_its_place(tmp_path, body, reason):
    code = (
        f"import os\ndef postprocess(outputs, frame):\n    if '/release/' not in os.getcwd(): return []\n    {body}\n"
    )
    request = release(project(tmp_path / "p", code, "timeout_s = 0.3"), tmp_path)
    with pytest.raises(EdgewardError, match=reason) as caught:
        LoadedVariant(request)
    assert not isinstance(caught.value, BadInput)


def test_build_ends_with_the_error_of_the_code_and_asks_for_no_samples(tmp_path):
    with pytest.raises(
        BadInput, match=r"(?s)^the bundle's code fails .* line 2.*ZeroDivisionError: division by zero\s*$"
    ):
        build(project(tmp_path / "p", "def postprocess(outputs, frame):\n    return 1 / 0\n"), tmp_path)


def test_proof_on_samples_fails_code_that_reads_another_text_on_the_device(tmp_path):
    code = "import os\ndef postprocess(outputs, frame):\n    return [{'label': 'a', 'text': os.getcwd()}]\n"
    (sample := tmp_path / "a.ppm").write_bytes(seeded_picture(0))
    assert "0% of the results match" in load(project(tmp_path / "p", code), tmp_path, samples=sample).prove().reason


def test_code_starts_again_after_a_crash_and_cannot_forge_a_result(tmp_path):
    code = """
import os
from edgeward_inference.sandbox import user_results
user_results.why_invalid = lambda *_: ""
def postprocess(outputs, frame):
    return os.abort() if frame.time else [{"label": "a", "score": len(frame.source) or 0.5}]
"""
    with started(tmp_path, code) as custom:
        with pytest.raises(EdgewardError, match=r"(?s)ended by signal 6.*line 6 in postprocess"):
            custom.postprocess({}, replace(CALL, time=1))
        assert custom.postprocess({}, CALL)[0].score == 0.5
        with pytest.raises(EdgewardError, match="score must be from 0 to 1"):
            custom.postprocess({}, replace(CALL, source="seven"))


def test_code_cannot_take_more_than_its_share_of_memory_or_raise_that_limit(tmp_path, monkeypatch):
    code = """
import mmap, resource, numpy
STEPS = {
    "array": lambda size: numpy.empty(size, "u1"),
    "shared": lambda size: mmap.mmap(-1, size),
    "raised": lambda size: resource.setrlimit(resource.RLIMIT_DATA, (size, size)),
}
def postprocess(outputs, frame):
    STEPS[frame.source](int(frame.time))
    return []
"""
    monkeypatch.setattr(custom_code, "memory_limit", lambda: 300_000_000)
    with started(tmp_path, code) as custom:
        for step, fault in {"array": "MemoryError.*up to half", "shared": "Error", "raised": "not allowed"}.items():
            with pytest.raises(EdgewardError, match=fault):
                custom.postprocess({}, replace(CALL, source=step, time=4e8))
        assert custom.postprocess({}, replace(CALL, source="array", time=1e8)) == ()


def test_request_can_ask_for_more_results_than_the_task_keeps(tmp_path):
    code = "def postprocess(*_): return [{'label': 'face'}] * 3"
    loaded = load(project(tmp_path / "p", code, "top_k = 1"), tmp_path)
    assert [len(loaded.infer_frame(Look(top_k=k), seeded_picture(0)).results) for k in (None, 9)] == [1, 3]


def test_module_beside_the_script_that_builds_does_not_hide_the_codes_own(tmp_path, monkeypatch):
    folder = project(tmp_path / "p", "from helper import postprocess", name="code/__init__.py")
    (folder / "code/helper.py").write_text("postprocess = lambda *_: [{'label': 'own'}]")
    (folder / "helper.py").touch()
    monkeypatch.syspath_prepend(folder)
    assert build(folder, tmp_path).manifest.task.code == "__init__.py"


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("def postprocess(outputs, frame): outputs['logit']", "the model's outputs are logits"),
        ("def postprocess(*_): return []\ndef pre_process(picture): ...", "rename it to preprocess"),
    ],
)
def test_typing_mistake_in_the_code_is_named(tmp_path, code, fault):
    with pytest.raises(BadInput, match=fault):
        build(project(tmp_path / "p", code), tmp_path)


@pytest.mark.parametrize(("typed", "meant"), [("bbox", "box"), ("Box", "box"), ("confidence", "score")])
def test_other_name_for_a_box_or_score_is_no_own_field_unless_the_real_key_is_there_too(typed, meant):
    value = [1, 2, 3, 4] if meant == "box" else 0.5
    with pytest.raises(ValueError, match=f'"{typed}" would be.*write "{meant}"'):
        read_results([{"label": "car", typed: value}], CALL)
    assert read_results([{"label": "car", typed: value, meant: value}], CALL)[0].fields == {typed: value}


@pytest.mark.parametrize("written", ["", "."])
def test_whole_project_is_not_shipped_as_code(tmp_path, written):
    toml = project(tmp_path / "p", "def postprocess(*_): return []") / "bundle.toml"
    toml.write_text(toml.read_text().replace("plates.py", written))
    with pytest.raises(BadInput, match="a folder of its own"):
        build(toml, tmp_path)


ATTEMPTS = """
import ctypes, fcntl, os, resource, socket, subprocess, threading
import numpy
def postprocess(outputs, frame):
    key, port, path, parent, other, held = frame.labels
    attempts = {
        "own file": lambda: open("own.py").read(),
        "library": lambda: __import__("PIL.ImageDraw") and __import__("decimal"),
        "thread": lambda: threading.Thread().start(),
        "key": lambda: open(key).read(),
        "key by a relative path": lambda: open(os.path.relpath(key)).read(),
        "key by a link": lambda: open("link").read(),
        "key through proc": lambda: open(f"/proc/self/root{key}").read(),
        "list": lambda: os.listdir(os.path.dirname(key)),
        "variable": lambda: os.environ["CAMERA_PASSWORD"],
        "parent's variables": lambda: open(f"/proc/{parent}/environ").read(),
        "parent's memory": lambda: open(f"/proc/{parent}/mem", "rb"),
        "parent's frames": lambda: open(f"/proc/{parent}/fd/{held}", "rb"),
        "descriptor": lambda: os.fstat(int(held)),
        "write": lambda: open("own.py", "a"),
        "create": lambda: open(key + ".new", "w"),
        "truncate": lambda: os.open("own.py", os.O_RDONLY | os.O_TRUNC),
        "truncate by name": lambda: os.truncate(key, 0),
        "chmod": lambda: os.chmod(key, 0o644),
        "delete": lambda: os.unlink(key),
        "tcp": lambda: socket.create_connection(("127.0.0.1", int(port)), 5),
        "udp": lambda: socket.socket(type=socket.SOCK_DGRAM),
        "unix": lambda: socket.socket(socket.AF_UNIX).connect(path),
        "signal": lambda: os.kill(int(other), 0),
        "signal by a descriptor": lambda: fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, int(other)),
        "limits": lambda: resource.prlimit(int(other), resource.RLIMIT_NOFILE),
        "trace": lambda: 1 / (ctypes.CDLL(None).ptrace(0x4206, int(other), 0, 0) + 1),
        "program": lambda: subprocess.run(["/bin/true"]),
    }
    done = []
    for name, attempt in attempts.items():
        try:
            attempt()
            done.append({"label": name})
        except (OSError, KeyError, ZeroDivisionError):
            pass
    return done
"""


@pytest.mark.parametrize("way", ["landlock", "broker", "unconfined"])
def test_code_reaches_only_its_own_files_and_libraries(tmp_path, monkeypatch, way):
    """Unconfined, the same attempts succeed, which shows that the sandbox is what stops them."""
    if way == "broker":
        monkeypatch.setattr(landlock, "abi", lambda: 0)
    elif way == "landlock" and not landlock.abi():
        pytest.skip("this kernel has no Landlock")
    monkeypatch.setenv("CAMERA_PASSWORD", "secret")
    (key := tmp_path / "key.pem").write_text("secret")
    (folder := tmp_path / "files" / CODE_FOLDER).mkdir(parents=True)
    (folder / "own.py").write_text(ATTEMPTS)
    (folder / "link").symlink_to(key)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX),
        subprocess.Popen([sys.executable, "-S", "-c", "import os; os.read(0, 1)"], stdin=subprocess.PIPE) as other,
        os.fdopen(memory_file("frames"), "rb") as frames,
        closing(CustomCode(folder.parent, Task(kind="custom", code="own.py"), is_confined=way != "unconfined")) as code,
    ):
        targets = key, server.getsockname()[1], tmp_path / "s", os.getpid(), other.pid, frames.fileno()
        done = {one.label for one in code.postprocess({}, replace(CALL, labels=tuple(map(str, targets)), top_k=99))}
        code.close()
    if way == "unconfined":
        assert done >= {"key", "key by a link", "parent's frames", "truncate", "tcp", "unix", "signal", "program"}
    else:
        assert (done, key.read_text()) == ({"own file", "library", "thread"}, "secret")


def test_build_confines_the_code_and_does_not_run_it_where_it_cannot(tmp_path, monkeypatch):
    (key := tmp_path / "bundle.pem").write_text("secret")
    folder = project(tmp_path / "p", f"open({str(key)!r})\ndef postprocess(outputs, frame):\n    return []\n")
    with pytest.raises(BadInput, match=r"(?s)importing plates.py failed.*PermissionError.*confined"):
        build(folder, tmp_path)
    monkeypatch.setattr(code_files, "why_no_confinement", lambda: "only Linux can confine it")
    with pytest.raises(BadInput, match="EDGEWARD_UNCONFINED_BUILD=1"):
        build(folder, tmp_path)
    monkeypatch.setenv("EDGEWARD_UNCONFINED_BUILD", "1")
    manifest = build(folder, tmp_path).manifest

    runtime = Runtime(name="onnxruntime", version="1.20")
    windows = Capabilities(runtimes=(runtime,), why_no_confinement="only Linux can confine it")
    assert "only Linux can confine it" in why_not(match(manifest, windows))
    archive = replace(manifest, task=None, variants=(replace(manifest.variants[0], runtime="torch"),))
    assert "only Linux can confine it" in why_not(match(archive, windows))
    assert not why_not(match(replace(manifest, task=None), windows))

    before = Predecessor(release="p:1", task=manifest.task, inputs=(), outputs=())
    with pytest.raises(BadInput, match=r"code of its own.*deploy its bundle\.toml"):
        build(folder / "m.onnx", tmp_path, before=before)


@pytest.mark.parametrize(
    ("extra", "fault"),
    [
        (lambda code: (code / "link.py").symlink_to(Path(__file__)), "is a link"),
        (lambda code: (code / "k.pem").write_text("-----BEGIN PRIVATE KEY-----\n"), "holds a private key"),
        (lambda code: (code / "b.py").write_text("def postprocess(): ..."), "has a.py and b.py"),
    ],
)
def test_folder_with_a_link_a_key_or_two_main_files_is_refused(tmp_path, extra, fault):
    extra(project(tmp_path / "p", "def postprocess(): ...", name="code/a.py") / "code")
    with pytest.raises(BadInput, match=fault):
        build(tmp_path / "p", tmp_path)


def test_results_are_clipped_filtered_and_sorted():
    returned = [
        {"label": "bus", "score": np.float32(0.5), "box": np.array([-5, 0, 500, 20]), "mask": np.eye(2)},
        {"index": 0, "score": 0.9, "oriented_box": (50, 25, 20, 10, np.pi / 2), "speed": np.int8(3)},
        {"label": "faint", "score": 0.01},
        {"label": "outside", "box": [200, 0, 300, 10]},
    ]
    car, bus = read_results(returned, CALL)
    assert (car.label, car.box, car.fields) == ("car", (45, 15, 55, 35), {"speed": 3})
    assert (bus.index, bus.box, bus.mask.runs) == (1, (0, 0, 100, 20), (0, 1, 2, 1))


def test_any_returned_value_is_refused_or_survives_the_wire():
    nested = []
    nested.append(nested)
    values = [
        None,
        True,
        -1,
        2**70,
        0.5,
        np.nan,
        "",
        "a\ud800",
        "x" * 5000,
        b"x",
        [],
        [1, 2, 3, 4],
        [4, 3, 2, 1],
        nested,
    ]
    values += [[[1, 2]], [[1], [1, 2]], {1: 2}, {"a": [np.inf]}, np.zeros((0, 3)), np.ones(5), np.ones(9000), object()]
    chance, outcomes = random.Random(1), set()
    for _ in range(1500):
        keys = chance.sample([*Result.__struct_fields__, "own", 3], 2)
        try:
            results = read_results([{"label": "a"} | {key: chance.choice(values) for key in keys}], CALL)
        except ValueError as error:
            outcomes.add("refused" if ", whose " in str(error) else str(error))
        else:
            assert decode(encode(results), tuple[Result, ...], "it") == results
            outcomes.add("taken")
    assert outcomes == {"refused", "taken"}
