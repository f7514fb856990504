"""Finds the interpreter and the GPU with which the pipeline can decode video in hardware."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from edgeward_agent.probes.sysfs import SysfsPath
from edgeward_agent.probes.worker_command import worker_command
from edgeward_agent.probes.worker_environment import worker_python
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.serving.pipeline import DECODER_PROBE_MODULE, DecoderProbe
from edgeward_protocol.wire import decode
from edgeward_system.deadline import run_with_deadline
from edgeward_system.windows.devices import AMD_GRAPHICS, pci_devices

VIDEO_PREFIX = "opt/edgeward-video"
"""An environment whose PyAV has VAAPI. The wheels on PyPI, and so the kits, have none."""
SWITCH = "EDGEWARD_HARDWARE_DECODING"
DEADLINE_S = 20.0

_DECODING_DRIVERS = ("amdgpu", "radeon", "i915", "xe")
"""A Zynq's render nodes are those of its FPGA and of a GPU that has no decoder."""


@dataclass(frozen=True)
class VideoDecoding:
    """The interpreter for the pipeline, and what it can do with a GPU. There is no probe if none was tried."""

    python: Path
    probe: DecoderProbe | None = None

    @property
    def device(self) -> str | None:
        return self.probe.device if self.probe else None


def find_video_decoding(root: Path, environment: Mapping[str, str]) -> VideoDecoding:
    """Try the workers' interpreter, and then that in `VIDEO_PREFIX`. Software decoding stays with the workers'."""
    own, other = worker_python(root), root.absolute() / VIDEO_PREFIX / "bin/python"
    devices = [] if environment.get(SWITCH, "").lower() in ("off", "0", "no", "false") else decoding_devices(root)
    if not devices:
        return VideoDecoding(own)
    probe = _ask(own, devices, environment)
    if not probe.device and os.access(other, os.X_OK):
        probe = _ask(other, devices, environment)
        return VideoDecoding(other if probe.device else own, probe)
    return VideoDecoding(own, probe)


def decoding_devices(root: Path) -> list[str]:
    """List the GPUs that may have a video decoder, as FFmpeg names them."""
    if sys.platform == "win32":
        displays = [one for one in pci_devices() if one.is_display]
        return [str(n) for n in range(len(displays))] if any(one.vendor == AMD_GRAPHICS for one in displays) else []
    nodes = [node.path for node in SysfsPath(root.absolute()).find("dev/dri/renderD*")]
    return [str(node) for node in sorted(nodes) if node.is_char_device() and _may_decode(root, node.name)]


def _may_decode(root: Path, node: str) -> bool:
    """A container may have the node and not its entry in /sys."""
    driver = root / "sys/class/drm" / node / "device/driver"
    return not driver.exists() or driver.resolve().name in _DECODING_DRIVERS


def _ask(python: Path, devices: list[str], environment: Mapping[str, str]) -> DecoderProbe:
    command = [*worker_command(python, DECODER_PROBE_MODULE), *devices]
    try:
        finished = run_with_deadline(command, seconds=DEADLINE_S, environment=environment)
        # A driver prints to the same streams.
        if answers := [line for line in finished.output.splitlines() if line.startswith(b'{"api"')]:
            return decode(answers[-1], DecoderProbe, "the decoder's probe")
    except EdgewardError as error:
        return DecoderProbe(reason=str(error))
    return DecoderProbe(reason=f"{python} ended with status {finished.status}: {finished.last_lines}".rstrip(": "))
