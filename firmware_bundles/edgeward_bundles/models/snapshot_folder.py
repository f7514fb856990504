"""Reads a snapshot: the folder that Vitis AI 5 and later compile for the NPU IP of a Versal AI Edge.

The layout is the one that VART ML parses (amd/Vitis-AI, versal_ve/src/vart_ml: both `snapshot_parser.cpp`).
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from edgeward_bundles.manifest import check_path
from edgeward_protocol.errors import BadInput, TooLarge
from edgeward_protocol.serving.tensors import TensorSpec

GRAPH = "main.json"
MAX_JSON_BYTES = 16_000_000


@dataclass(frozen=True)
class Snapshot:
    """What a snapshot takes, gives and needs."""

    folder: Path
    """The one that holds `main.json`. VART reads nothing outside it."""
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    batch: int
    """The most items that one run takes."""
    npu_ip: str
    """The configuration that it was compiled for, such as `VE2802_NPU_IP_O00_A304_M3`."""
    has_cpu_subgraphs: bool


def read_snapshot(path: Path) -> Snapshot:
    """Read the snapshot in a folder. Raises BadInput if it is none, or is incomplete."""
    exports = [*path.glob("*_embedded"), *path.glob("embedded_export")]
    folder = exports[0] if exports else path
    try:
        graph, attributes = _read_json(folder / GRAPH), _read_json(folder / "main_attr.json")
        calls = {name: node["layer"]["params"] for name, node in graph.items() if "execution" in node}
        on_npu = [name for name, call in calls.items() if call["type"] == "CALL_SNAPSHOT"]
        if not on_npu:
            raise BadInput(f"{path} has nothing for the NPU: see the compiler's log for the operators that it lacks")
        infos = _read_json(folder / check_path(on_npu[0]) / "snapshot.dump.infos")
        return Snapshot(
            folder=folder,
            inputs=tuple(_tensor(name, graph) for name in attributes["inputs"]),
            outputs=tuple(_tensor(name, graph) for name in attributes["outputs"]),
            batch=max(1, int(calls[on_npu[0]]["batch_size"])),
            npu_ip=str(infos["boardname"]),
            has_cpu_subgraphs=any(call["type"] == "CALL_ONNX" for call in calls.values()),
        )
    except OSError as error:
        cause = f"{Path(error.filename).name} cannot be read"
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        cause = "its JSON files are damaged or of an unknown release"
    raise BadInput(f"{path} is no whole snapshot, as {cause}: name the folder that VAISW_SNAPSHOT_DIRECTORY named")


def _read_json(path: Path) -> Any:
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise TooLarge(f"{path} has {size} bytes: the limit is {MAX_JSON_BYTES}")
    return msgspec.json.decode(path.read_bytes())


def _tensor(name: str, graph: Any) -> TensorSpec:
    params = graph[name]["params"]
    return TensorSpec(name=name, dtype=params["type"].lower(), shape=tuple(map(int, params["shape"])))
