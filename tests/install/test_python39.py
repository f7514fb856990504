"""The agent on Python 3.9. Set EDGEWARD_PYTHON39 to such an interpreter, if `python3.9` is not on the path."""

import ast
import json
import os
import platform
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import av
import pytest

from edgeward.kits import python39_runtime
from edgeward.kits.agent_wheel import agent_contents, write_agent_wheel
from edgeward.kits.folder import KitFolder
from edgeward.kits.platforms import Platform
from edgeward.kits.python39 import RUNTIME, lower, lower_contents
from edgeward_inference.sources.container import open_video
from edgeward_protocol.errors import EdgewardError
from tests.fleet.site import children_of, until
from tests.inference.cameras.footage import colours_bundle, write_video
from tests.install import boards, test_on_a_board
from tests.install.kits import PLATFORM
from tests.models import affine

SAMPLE = """
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

@dataclass(frozen=True, kw_only=True)
class Point:
    y: int | None = 0
    x: int = field(repr=False)

def route(value):
    match value:
        case [1, *middle, "end"] if middle:
            return middle
        case ["GET" | "PUT" as method, [_, *rest]]:
            return method, rest
        case Point(x=0, y=y):
            return y
        case [_, _] | None:
            return "pair or none"
    return "other"

def fails(work):
    try:
        work()
    except (TypeError, ValueError, TimeoutError) as error:
        return type(error).__name__

cases = [(1, 2, 3, "end"), [1, "end"], ("PUT", ("a", "b")), Point(x=0, y=5), Point(x=1), None, "ab", []]
Number = int | float
result = [
    [route(case) for case in cases],
    [isinstance(one, (Number | None, bytes)) for one in (1, None, "a", b"")],
    [6 | 1, sorted({1} | {2}), fails(lambda: 1 | "a"), fails(lambda: Point(y=1))],
    [list(zip("ab", "cd", strict=True)), fails(lambda: list(zip("ab", "c", strict=True))), list(pairwise("abc"))],
    [bisect_left(range(9), True, key=lambda number: number > 4), Counter("aab").total(), {(1, 2): 3}[(*[1], 2)]],
    f"{{{'a'!r:>{2 + 3}}}} {1.5:.2f}",
]
"""
# Prints each name that the agent takes from a module of the standard library, and that this Python lacks.
MISSING_NAMES = """
import ast, json, sys
sources, standard = json.load(sys.stdin)
for name, source in sources.items():
    compile(source, name, "exec")
    nodes = list(ast.walk(ast.parse(source)))
    modules = {one.name for node in nodes if isinstance(node, ast.Import) for one in node.names}
    used = {(node.module, one.name) for node in nodes if isinstance(node, ast.ImportFrom) for one in node.names}
    dotted = [node for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in modules]
    for module, member in used | {(node.value.id, node.attr) for node in dotted}:
        if f"hasattr({module}, {member!r})" in source:
            continue
        if member in standard.get(module, ()) and not hasattr(__import__(module, fromlist=[member]), member):
            print(name, module, member)
"""


@pytest.fixture
def python39():
    program = os.environ.get("EDGEWARD_PYTHON39") or shutil.which("python3.9")
    found = program and subprocess.run([program, "-c", "import sys; print(sys.executable)"], capture_output=True)
    if not found or found.returncode:
        pytest.skip("needs Python 3.9")
    return Path(found.stdout.decode().strip()).resolve()


def result_of(source):
    exec(source, names := {"__name__": __name__})
    return names["result"]


def test_lowered_code_gives_the_same_results(monkeypatch):
    monkeypatch.setitem(sys.modules, RUNTIME, python39_runtime)
    lowered = lower(SAMPLE, "sample.py")
    ast.parse(lowered, feature_version=(3, 9))
    assert result_of(lowered) == result_of(SAMPLE)


def test_lowered_code_gives_the_same_results_on_python_39(python39, tmp_path):
    (tmp_path / "edgeward_protocol").mkdir()
    for name, data in lower_contents({"edgeward_protocol/__init__.py": b"", "sample.py": SAMPLE.encode()}).items():
        (tmp_path / name).write_bytes(data)
    printed = subprocess.check_output([python39, "-c", "import sample; print(sample.result)"], cwd=tmp_path, text=True)
    assert ast.literal_eval(printed) == result_of(SAMPLE)


def test_pattern_that_is_not_lowered_is_named():
    with pytest.raises(EdgewardError, match=r"new\.py:2"):
        lower("match a:\n case {'key': 1}: pass", "new.py")


def test_platform_has_the_two_digits_that_released_agents_read():
    assert str(Platform.parse("aarch64-3.9")) == str(Platform.parse("aarch64-3.09")) == "aarch64-3.09"
    assert Platform.parse("aarch64-3.09").markers["python_version"] == "3.9"


@pytest.mark.slow
def test_agent_uses_no_syntax_or_standard_name_that_python_39_lacks(python39):
    sources = {name: data.decode() for name, data in lower_contents(agent_contents()).items() if name.endswith(".py")}
    names = sys.stdlib_module_names - {"tomllib"}
    standard = {name: dir(module) for name, module in sys.modules.copy().items() if name.split(".")[0] in names}
    given = json.dumps([sources, standard])
    assert subprocess.check_output([python39, "-Ic", MISSING_NAMES], input=given, text=True) == ""


@pytest.mark.slow
@pytest.mark.skipif("EDGEWARD_REAL_INDEX" not in os.environ, reason="set EDGEWARD_REAL_INDEX to download 100 MB")
def test_agent_from_a_kit_enrols_proves_and_serves_on_python_39(site, python39, tmp_path, monkeypatch):
    for module in (boards, test_on_a_board):
        monkeypatch.setattr(module, "BARE_PYTHON", python39)
    monkeypatch.setattr(boards, "VERSION", "3.9")
    kit = KitFolder(tmp_path / "kit")
    kit.build([Platform.parse(f"{platform.machine()}-3.9")])
    site.client.agents.push(kit.path)
    hardware = tmp_path / "hardware"
    (hardware / "sys/firmware/devicetree/base").mkdir(parents=True)
    (hardware / "sys/firmware/devicetree/base/serial-number").write_text("OLD001\0")
    (listed := tmp_path / "list.csv").write_text("name,serial\nold-1,OLD001\n")
    site.client.import_devices(listed)
    line = site.edgeward("agent", "install", "--image", "--", "--root", hardware).stdout
    test_on_a_board.paste(line, root := boards.blank_root(tmp_path / "image"))
    with boards.Board(root).boot() as board:
        until(lambda: [one for one in site.client.devices() if one.online])
        site.deploy(affine(tmp_path / "gate.onnx", 3), "gate", to="old-1")
        assert site.factor("old-1", "gate") == 3
        [worker] = children_of(board.service.pid, "edgeward_inference.worker", recursive=True)
        assert Path(worker.exe()) == python39
        site.client.deploy(colours_bundle(tmp_path / "colours"), name="colours", to="old-1", wait=True)
        site.edgeward("source", "add", "old-1", "colours", write_video(tmp_path / "a.mp4", 6))
        frames = islice(site.client.watch("colours"), 6)
        assert [frame.results[0].label for frame in frames] == ["red", "green", "blue"] * 2


def test_video_is_refused_by_a_pyav_that_converts_colours_wrongly(monkeypatch):
    monkeypatch.setattr(av, "__version__", "16.0.0")
    monkeypatch.setattr("edgeward_inference.sources.container._PYAV", (16, 0))
    with pytest.raises(EdgewardError, match=r"needs PyAV 17.*16\.0\.0"):
        open_video("gate.mp4", None, None).__enter__()


@pytest.mark.slow
def test_installer_of_a_kit_that_includes_python_39_also_installs_a_later_one(site, tmp_path):
    kit = KitFolder(tmp_path / "kit")
    kit.files.mkdir(parents=True)
    plain, lowered = (write_agent_wheel(kit.files, agent_contents(), python39=old) for old in (False, True))
    listing = kit.write({PLATFORM: ([plain], []), "aarch64-3.09": ([lowered], [])})
    line = site.client.agents.install_line(image=True, kit=site.client.agents.push(kit.path).name)
    assert listing.platforms["aarch64-3.09"][0].digest in line
    test_on_a_board.paste(line, root := boards.blank_root(tmp_path / "image"))
    assert [path.name for path in root.glob("opt/edgeward/slots/*/files/*")] == [plain.name]
