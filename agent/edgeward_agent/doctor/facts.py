"""Gathers the facts that the checks need. It writes nothing, programs nothing and trusts no cache."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from edgeward_agent.probes.board import read_table, table_paths
from edgeward_agent.probes.capabilities import probe_hardware
from edgeward_agent.probes.clock import clock_is_trusted
from edgeward_agent.probes.runtimes import DEADLINE_S, ask_for_runtimes
from edgeward_agent.probes.sensors import Sensors
from edgeward_agent.probes.sysfs import SysfsPath
from edgeward_agent.probes.video_decoding import VideoDecoding, find_video_decoding
from edgeward_agent.probes.worker_command import worker_command
from edgeward_agent.probes.worker_environment import (
    SETTINGS,
    read_settings,
    vendor_variables,
    worker_environment,
    worker_python,
)
from edgeward_bundles.manifest import VART_ML
from edgeward_overlays.programming.kernel import MANAGER
from edgeward_protocol.capabilities import Capabilities, Readings
from edgeward_protocol.errors import BadInput, EdgewardError
from edgeward_protocol.wire import decode
from edgeward_system.deadline import run_with_deadline
from edgeward_system.windows.devices import AMD_GRAPHICS, pci_devices

WORKERS_LIBRARIES = {"av": "av", "numpy": "numpy", "PIL.Image": "pillow"}
"""Modules that workers need whatever the runtime, with their packages."""

_NEEDS_WRITING = (f"{MANAGER}/firmware", "lib/firmware", "dev/kfd", "dev/dri/renderD*", "dev/accel/accel*")
_DISPLAY_CLASSES = (0x03, 0x12)  # PCI display controllers, and processing accelerators such as the MI300X.


@dataclass(frozen=True, kw_only=True)
class DeviceFacts:
    """The probed facts of a device, and what this user may access."""

    device: Capabilities
    readings: Readings
    state: Path
    state_is_writable: bool
    clock_is_trusted: bool
    python: Path
    runtimes_failure: str | None
    import_failures: Mapping[str, str]
    """Why workers cannot import a module, by its name."""
    vart_python: str | None
    """The Python that VART's bindings are installed for, if the workers' is another."""
    bad_files: tuple[str, ...]
    inherited: Mapping[str, str]
    environment: Mapping[str, str]
    """What a worker gets."""
    vendor_variables: tuple[str, ...]
    forbidden: tuple[str, ...]
    """Hardware files that this user may not write, by their paths under the root."""
    fpga_state: str | None
    gpus_on_the_bus: int
    workers_env: Path
    video: VideoDecoding

    def has_provider(self, provider: str) -> bool:
        return any(provider in runtime.providers for runtime in self.device.runtimes)


def gather_facts(root: Path, state: Path, inherited: Mapping[str, str]) -> DeviceFacts:
    tree = SysfsPath(root.absolute())
    device = probe_hardware(root, state)
    python, environment, failure = worker_python(root), worker_environment(root, inherited), None
    try:
        device = replace(device, runtimes=ask_for_runtimes(python, environment))
    except EdgewardError as error:
        failure = str(error)
    needed = [entry.path for pattern in _NEEDS_WRITING for entry in tree.find(pattern)]
    return DeviceFacts(
        device=device,
        readings=Sensors(root, state).read(),
        state=state,
        state_is_writable=_can_be_written(state),
        clock_is_trusted=clock_is_trusted(root),
        python=python,
        runtimes_failure=failure,
        import_failures={} if failure else _import_failures(device, python, environment),
        vart_python=_other_python_of_vart(tree, python),
        bad_files=_bad_files(root, state),
        inherited=inherited,
        environment=environment,
        vendor_variables=tuple(vendor_variables(tree)),
        forbidden=tuple(
            f"/{path.relative_to(tree.path).as_posix()}" for path in needed if not os.access(path, os.W_OK)
        ),
        fpga_state=tree.line(f"{MANAGER}/state"),
        gpus_on_the_bus=_count_gpus(tree, device),
        workers_env=tree.path / SETTINGS,
        video=find_video_decoding(root, environment),
    )


def _import_failures(device: Capabilities, python: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Try the modules that are in doubt: those of a missing runtime, and the libraries of a vendor's interpreter."""
    loaded = {runtime.name for runtime in device.runtimes}
    modules = [
        *(WORKERS_LIBRARIES if python != Path(sys.executable) else ()),
        *(["onnxruntime"] if "onnxruntime" not in loaded else ()),
        *(["windowsml"] if device.system == "windows" and (device.npu or device.gpus) else ()),
        *(["xir", "vart"] if device.software.vitis_ai and "vart" not in loaded else ()),
        *(["VART"] if "VAISW_INSTALL_DIR" in environment and VART_ML not in loaded else ()),
    ]
    with suppress(EdgewardError):
        if modules:
            command = [*worker_command(python, "edgeward_agent.doctor.import_check"), *modules]
            lines = run_with_deadline(command, seconds=DEADLINE_S, environment=environment).output.splitlines()
            answer = next((line for line in reversed(lines) if line.startswith(b"{")), b"{}")
            return decode(answer, dict[str, str], "the list of failed imports")
    return {}


def _other_python_of_vart(root: SysfsPath, python: Path) -> str | None:
    folders = [module.path.parents[1].name for module in root.find("usr/lib/python3.*/*-packages/vart*.so")]
    others = folders and python.resolve().name not in folders
    return folders[0].removeprefix("python") if others else None


def _can_be_written(state: Path) -> bool:
    nearest = next(folder for folder in (state, *state.absolute().parents) if os.access(folder, os.F_OK))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _bad_files(root: Path, state: Path) -> tuple[str, ...]:
    errors = []
    readers: list[Callable[[], object]] = [partial(read_table, path) for path in table_paths(root, state)]
    readers.append(partial(read_settings, root))
    for read in readers:
        try:
            read()
        except BadInput as error:
            errors.append(str(error))
    return tuple(errors)


def _count_gpus(root: SysfsPath, device: Capabilities) -> int:
    if device.system == "windows":
        return sum(one.vendor == AMD_GRAPHICS and one.is_display for one in pci_devices())
    return sum(map(_is_amd_gpu, root.find("sys/bus/pci/devices/*")))


def _is_amd_gpu(device: SysfsPath) -> bool:
    return device.number("vendor") == AMD_GRAPHICS and (device.number("class") or 0) >> 16 in _DISPLAY_CLASSES
