"""The doctor's checks of the machine, FPGA, GPUs, NPU and workers, and their findings."""

import re
import sys
from collections.abc import Iterable, Iterator
from enum import Enum

from msgspec import Struct

from edgeward_agent.doctor.facts import WORKERS_LIBRARIES, DeviceFacts
from edgeward_agent.probes.video_decoding import SWITCH, VIDEO_PREFIX
from edgeward_bundles.manifest import VART_ML
from edgeward_protocol.capabilities import Capabilities, Fpga, Npu
from edgeward_protocol.quantities import format_bytes

LOW_DISK_BYTES = 500_000_000
HOT_C = 90
OLDEST_PYTHON_MINOR = 9

# What PYNQ's own kernel reserves. Less is a default that nobody chose.
LOW_CMA_BYTES = 128 * 1024 * 1024

WINDOWS_ML_BUILD = 26100
"""Windows 11 24H2, the first on which Windows ML offers the providers of chip makers."""

_RADEON_DRIVER = "install AMD Software: Adrenalin Edition, and enable the GPU in Device Manager"
_NPU_DRIVER = "install AMD's current NPU driver, and enable the NPU in the BIOS and in Device Manager"
_JOIN_GROUPS = "run: usermod -aG render,video USER, for the agent's user, and restart the agent"


class Level(str, Enum):
    """The severity of a finding."""

    OK = "ok"
    WARNING = "warning"
    """Some of the device goes unused, or a fault is near."""
    PROBLEM = "problem"
    """Deployments that suit the device will fail."""


class Finding(Struct, frozen=True):
    """The result of one check."""

    level: Level
    subject: str
    found: str
    fix: str | None = None


class Diagnosis(Struct, frozen=True, kw_only=True):
    """All findings, as `doctor --json` prints them."""

    healthy: bool
    findings: tuple[Finding, ...]
    capabilities: Capabilities


def ok(subject: str, *facts: object) -> Finding:
    """Build a passing finding, without the facts that the probe lacks."""
    return Finding(Level.OK, subject, ", ".join(str(fact) for fact in facts if fact) or "unknown")


def warning(subject: str, found: str, fix: str) -> Finding:
    return Finding(Level.WARNING, subject, found, fix)


def problem(subject: str, found: str, fix: str) -> Finding:
    return Finding(Level.PROBLEM, subject, found, fix)


def check_machine(seen: DeviceFacts) -> Iterator[Finding]:
    device, cpu, software = seen.device, seen.device.cpu, seen.device.software
    yield ok("kind", device.kind, device.board, device.simulated and "simulated")
    yield ok(
        "system",
        software.os,
        software.kernel and f"kernel {software.kernel}",
        software.python and f"Python {software.python}",
    )
    if device.fpga and software.python and int(software.python.partition(".")[2]) < OLDEST_PYTHON_MINOR:
        found = f"this image is not supported: its Python is {software.python}, and kits need 3.9 or later"
        yield problem("system", found, "boot an image that docs/guides/boards.md lists")
    yield ok("cpu", cpu.model, cpu.generation, cpu.architecture, cpu.cores and f"{cpu.cores} threads")
    if software.aocl:
        yield ok("aocl", software.aocl, *software.aocl_libraries)
    if device.memory_bytes:
        limit = device.memory_limit_bytes
        yield ok("memory", format_bytes(device.memory_bytes), limit and f"limited to {format_bytes(limit)}")
    else:
        yield warning("memory", "/proc/meminfo cannot be read", "mount /proc, or correct --root")
    for error in seen.bad_files:
        yield problem("settings", error, "correct the file: until then the agent ignores all of it")


def check_upkeep(seen: DeviceFacts) -> Iterator[Finding]:
    """Check the state folder, free disk, clock and temperature."""
    free, readings = seen.device.disk_free_bytes, seen.readings
    if not seen.state_is_writable:
        who = "an administrator" if seen.device.system == "windows" else "root"
        yield warning("state", f"this user cannot write {seen.state}", f"run as {who}, or give --state another folder")
    if free is not None and free < LOW_DISK_BYTES:
        fix = "free some, or grow the partition: an update keeps the old version beside the new"
        yield warning("disk", f"only {format_bytes(free)} free for {seen.state}", fix)
    elif free is not None:
        yield ok("disk", f"{format_bytes(free)} free for {seen.state}")
    if seen.clock_is_trusted:
        yield ok("clock", "synchronised")
    else:
        yield warning("clock", "not synchronised, so expiry dates go unchecked", "run: timedatectl set-ntp true")
    if readings.temperature_c is not None and readings.temperature_c >= HOT_C:
        yield warning("sensors", f"{readings.temperature_c:.0f} C", "check the fan, the heat sink and the enclosure")
    else:
        temperature = "no thermometer" if readings.temperature_c is None else f"{readings.temperature_c:.0f} C"
        yield ok("sensors", temperature, readings.power_w and f"{readings.power_w:.1f} W")


def check_workers(seen: DeviceFacts) -> Iterator[Finding]:
    install = f"{seen.python} -m pip install"
    if seen.runtimes_failure:
        where = seen.workers_env if seen.device.system == "windows" else "/etc/edgeward/workers.env"
        fix = f"install what that names, or correct EDGEWARD_WORKER_PYTHON in {where}"
        yield problem("workers", seen.runtimes_failure, fix)
        return
    yield ok("workers", seen.python)
    if seen.python.resolve().name == "python3.9":
        found = "on Python 3.9 they refuse H.265 video"
        yield warning("workers", found, "set cameras to H.264, or boot an image with Python 3.10 or later")
    for module, package in WORKERS_LIBRARIES.items():
        if failure := seen.import_failures.get(module):
            yield problem(
                "workers", f"they cannot import {module}: {failure}", _import_fix(failure, f"run: {install} {package}")
            )
    for name in seen.vendor_variables:
        origin = "" if name in seen.inherited else "not set here, so the agent sets it for workers"
        yield ok("environment", f"{name}={seen.environment[name]}", origin)
    for runtime in seen.device.runtimes:
        limits = runtime.max_opset and f"opset up to {runtime.max_opset}"
        yield ok("runtime", f"{runtime.name} {runtime.version}", " and ".join(runtime.providers), limits)
    if any(runtime.name == "onnxruntime" for runtime in seen.device.runtimes):
        return
    if seen.device.cpu.architecture == "armv7l":
        yield ok("runtime", "no ONNX Runtime, which has no build for 32-bit Arm; overlays need none")
    else:
        report = warning if seen.device.runtimes or seen.device.fpga else problem
        failure = seen.import_failures.get("onnxruntime", "")
        found = ": ".join(filter(None, ["ONNX Runtime does not load", failure]))
        yield report("runtime", found, _import_fix(failure, f"run: {install} onnxruntime"))


def check_video(seen: DeviceFacts) -> Iterator[Finding]:
    """Check that a GPU which may decode video does."""
    if (probe := seen.video.probe) is None:
        yield ok("video", "decoded on the CPU")
        return
    if probe.device:
        yield ok("video", f"decoded by {probe.api} on {probe.device}", seen.video.python)
        return
    if seen.device.system == "windows":
        fix = _RADEON_DRIVER
    elif not probe.is_built_in or not probe.api:
        # With the agent's own version of Python, it borrows every other library from the agent.
        python = f"python=3.{max(sys.version_info.minor, 10)}"
        more = " cryptography ml_dtypes msgspec numpy pillow" if sys.version_info.minor < 10 else ""
        fix = (
            f"run: micromamba create -y -p /{VIDEO_PREFIX} -c conda-forge {python} 'av>=17'{more}, "
            "and restart the agent"
        )
    elif any(path.startswith("/dev/dri") for path in seen.forbidden):
        fix = _JOIN_GROUPS
    else:
        fix = "run: apt install mesa-va-drivers, or install another VAAPI driver with H.264, and restart the agent"
    yield warning("video", f"decoded on the CPU: {probe.reason}", f"{fix}; or set {SWITCH}=off in {seen.workers_env}")


def _import_fix(failure: str, otherwise: str) -> str:
    """Choose the fix for a failed import. Installing the module again does not bring a library that it links to."""
    if missing := re.search(r"(\S+): cannot open shared object file", failure):
        return f"install {missing[1]}, or add its folder to LD_LIBRARY_PATH in /etc/edgeward/workers.env"
    if "DLL load failed" in failure:
        return "install Microsoft's current Visual C++ Redistributable for x64"
    if "undefined symbol" in failure or re.search(r"version `\S+' not found", failure):
        return "its libraries are from different releases: install all of them from one"
    return otherwise


def check_fabric(seen: DeviceFacts) -> Iterator[Finding]:
    if fpga := seen.device.fpga:
        yield from _check_fpga(seen, fpga)
        yield from _check_programming(seen, fpga)
        yield from _check_libraries(seen)
        yield from _check_npu_ip(seen) if "VAISW_INSTALL_DIR" in seen.environment else _check_dpu(seen)


def _check_fpga(seen: DeviceFacts, fpga: Fpga) -> Iterator[Finding]:
    device = seen.device
    if fpga.part:
        yield ok("fpga", fpga.part, device.soc, fpga.manager)
    else:
        fix = f'write [[board]] and part = "xczu3eg", with your own part, in {seen.state / "boards.toml"}'
        yield problem("fpga", "the board is in no table, so its part is unknown and it takes no overlay", fix)
    if seen.fpga_state and "error" in seen.fpga_state:
        yield warning("fpga", f'the last programming ended in "{seen.fpga_state}"', "run: dmesg | grep -i fpga")
    if array := device.ai_engine:
        yield ok(
            "ai engine", array.generation, array.columns and array.rows and f"{array.columns} x {array.rows} tiles"
        )
    if device.cma_bytes is not None and device.cma_bytes < LOW_CMA_BYTES:
        fix = "add cma=512M (on a Zynq-7000, cma=128M) to the kernel's boot arguments, and reboot"
        yield warning("cma", f"{format_bytes(device.cma_bytes)}, which few models fit", fix)
    elif device.cma_bytes:
        free = seen.readings.cma_free_bytes
        yield ok("cma", format_bytes(device.cma_bytes), free is not None and f"{format_bytes(free)} free")


def _check_programming(seen: DeviceFacts, fpga: Fpga) -> Iterator[Finding]:
    if not fpga.programmers:
        fix = "boot the board's PYNQ, Kria or PetaLinux image; in a container, mount /sys and /lib/firmware"
        yield problem("programming", "the kernel shows no FPGA manager that can be told to load a design", fix)
        return
    if forbidden := [path for path in seen.forbidden if path.endswith("firmware")]:
        yield problem("programming", f"this user cannot write {' or '.join(forbidden)}", "run the agent as root")
    else:
        yield ok("programming", *fpga.programmers)
    if not fpga.takes_dtbo:
        fix = "run: mount -t configfs none /sys/kernel/config (the kernel needs CONFIG_OF_CONFIGFS)"
        yield warning("programming", "device-tree overlays (.dtbo) cannot be applied", fix)


def _check_libraries(seen: DeviceFacts) -> Iterator[Finding]:
    software = seen.device.software
    if software.xrt:
        yield ok("xrt", software.xrt)
    elif software.pynq:
        yield problem("xrt", "not installed, so XILINX_XRT is unset and PYNQ finds no device", "run: apt install xrt")
    if software.pynq and seen.device.soc == "zynq-7000" and software.pynq.partition(".")[0] not in ("2", "3"):
        yield problem("pynq", f"{software.pynq}, which has dropped Zynq-7000", "use the board's PYNQ 3.1 image")
    elif software.pynq:
        yield ok("pynq", software.pynq)


def _check_npu_ip(seen: DeviceFacts) -> Iterator[Finding]:
    if runtime := next((each for each in seen.device.runtimes if each.name == VART_ML), None):
        yield ok("npu ip", *runtime.providers)
    elif failure := seen.import_failures.get("VART"):
        fix = _import_fix(failure, "install the agent with the image's own Python")
        yield warning("npu ip", f"workers cannot import VART: {failure}", fix)
    else:
        fix = "mount the SD card's first partition under /run/media, or set NPU_IP in /etc/edgeward/workers.env"
        yield warning("npu ip", "no version.txt names its configuration, so no snapshot can run", fix)


def _check_dpu(seen: DeviceFacts) -> Iterator[Finding]:
    device, dpu = seen.device, seen.device.dpu
    if device.soc == "zynq-7000" and not (dpu or device.software.vitis_ai):
        return
    if dpu is None:
        yield ok("dpu", "none loaded, so a variant must bring its overlay")
    elif dpu.fingerprint:
        yield ok("dpu", dpu.fingerprint, dpu.name, dpu.cores and dpu.cores > 1 and f"{dpu.cores} cores")
    else:
        table = seen.state / "boards.toml"
        fix = f'run as root, make `xdputil query` or `show_dpu` work, or write fingerprint = "0x..." in {table}'
        yield warning("dpu", "one is loaded, but its fingerprint cannot be read", fix)
    if any(runtime.name == "vart" for runtime in device.runtimes):
        yield ok("vitis ai", device.software.vitis_ai)
    elif device.software.vitis_ai:
        found = f"{device.software.vitis_ai} is installed, but workers cannot import vart"
        failure = seen.import_failures.get("xir") or seen.import_failures.get("vart", "")
        fix = f"see why with: {seen.python} -c 'import vart, xir'"
        if seen.vart_python:
            fix = (
                f"it is built for Python {seen.vart_python}, which workers do not run: install the agent with that one"
            )
        yield warning("vitis ai", ": ".join(filter(None, [found, failure])), _import_fix(failure, fix))
    else:
        fix = "install DPU-PYNQ, or boot the board's Vitis AI image"
        yield warning("vitis ai", "not installed, so no .xmodel can run", fix)


def check_gpus(seen: DeviceFacts) -> Iterator[Finding]:
    gpus, software = seen.device.gpus, seen.device.software
    if seen.gpus_on_the_bus > len(gpus):
        found = f"{seen.gpus_on_the_bus} on the PCI bus, but the kernel offers {len(gpus)} for computing"
        fix = "run: modprobe amdgpu; in a container, pass /dev/kfd and /dev/dri"
        yield warning("gpu", found, _RADEON_DRIVER if seen.device.system == "windows" else fix)
    for gpu in gpus:
        sizes = (gpu.compute_units and f"{gpu.compute_units} CUs", gpu.vram_bytes and format_bytes(gpu.vram_bytes))
        yield ok(f"gpu {gpu.index}", gpu.name, gpu.gfx, *sizes, gpu.integrated and "integrated")
    if gpus and seen.device.system == "windows":
        yield ok("gpu driver", software.amdgpu)
        if not all(gpu.integrated for gpu in gpus):
            yield from _check_windows_ml(seen, "migraphx", "MIGraphX", _RADEON_DRIVER)
        return
    if not gpus or (not software.rocm and all(gpu.integrated for gpu in gpus)):
        return
    if forbidden := [path for path in seen.forbidden if path.startswith(("/dev/kfd", "/dev/dri"))]:
        yield problem("gpu", f"this user cannot open {' or '.join(forbidden)}", _JOIN_GROUPS)
    yield from _check_rocm(seen)


def _check_rocm(seen: DeviceFacts) -> Iterator[Finding]:
    software = seen.device.software
    if not software.rocm:
        yield warning("rocm", "not installed, so models run on the CPU", "install ROCm, with its migraphx package")
        return
    yield ok("rocm", software.rocm, *software.rocm_libraries)
    if "migraphx" not in software.rocm_libraries:
        yield warning("migraphx", "ROCm has no MIGraphX library", "run: apt install migraphx")
    elif not seen.has_provider("migraphx"):
        fix = (
            "install AMD's onnxruntime-migraphx for this ROCm in an environment without onnxruntime, "
            "and name its Python as EDGEWARD_WORKER_PYTHON in /etc/edgeward/workers.env"
        )
        yield warning("migraphx", "ONNX Runtime has no MIGraphX provider, so models run on the CPU", fix)
    if version := seen.environment.get("HSA_OVERRIDE_GFX_VERSION"):
        found = f"HSA_OVERRIDE_GFX_VERSION={version} makes every GPU pass for that target, in every worker"
        yield warning("environment", found, "unset it, and allow gfx_override in the variants that need it")


def check_npu(seen: DeviceFacts) -> Iterator[Finding]:
    if not (npu := seen.device.npu):
        return
    if seen.device.system == "windows":
        yield from _check_windows_npu(seen, npu)
        return
    if not npu.driver:
        fix = "use Linux 6.14 or later with its firmware, or install AMD's xdna-driver"
        yield warning("npu", f"a {npu.generation or 'Ryzen AI'} NPU is on the PCI bus, with no amdxdna driver", fix)
        return
    yield ok("npu", npu.generation, npu.name, npu.firmware and f"firmware {npu.firmware}")
    if forbidden := [path for path in seen.forbidden if path.startswith("/dev/accel")]:
        yield problem("npu", f"this user cannot open {' or '.join(forbidden)}", _JOIN_GROUPS)
    if xrt := seen.device.software.xrt:
        yield ok("xrt", xrt)
    else:
        yield warning("xrt", "not installed, so nothing can use the NPU", "install XRT and its amdxdna plugin")
    if npu.generation == "phoenix" and seen.device.system == "linux":
        found = "Ryzen AI Software for Linux does not support a Phoenix or Hawk Point NPU"
        yield warning("npu", found, "deploy CPU or GPU variants to this device")
    elif not seen.has_provider("vitisai"):
        fix = "install Ryzen AI Software, and name its Python as EDGEWARD_WORKER_PYTHON in /etc/edgeward/workers.env"
        yield warning("vitis ai", "ONNX Runtime has no VitisAI provider, so models run on the CPU", fix)


def _check_windows_npu(seen: DeviceFacts, npu: Npu) -> Iterator[Finding]:
    if npu.driver:
        yield ok("npu", npu.generation, npu.name, f"driver {npu.driver}")
        yield from _check_windows_ml(seen, "vitisai", "VitisAI", _NPU_DRIVER)
    else:
        yield warning("npu", f"a {npu.generation or 'Ryzen AI'} NPU is on the PCI bus, with no driver", _NPU_DRIVER)


def _check_windows_ml(seen: DeviceFacts, provider: str, title: str, driver_fix: str) -> Iterator[Finding]:
    """Say why workers lack a provider: the release of Windows, the kit, or else the driver."""
    if seen.has_provider(provider) or seen.runtimes_failure:
        return
    found = f"there is no {title} provider, so models run on the CPU"
    build = (seen.device.software.kernel or "").rpartition(".")[2]
    if build.isdecimal() and int(build) < WINDOWS_ML_BUILD:
        yield warning("windows ml", f"{found}: this is build {build}", "update to Windows 11 24H2 or later")
    elif failure := seen.import_failures.get("windowsml"):
        fix = f"make a kit that does not leave out windowsml, or run: {seen.python} -m pip install windowsml"
        yield warning("windows ml", f"{found}: {failure}", _import_fix(failure, fix))
    else:
        yield warning("windows ml", f"{found}: its catalog has none for this chip and driver", driver_fix)


_CHECKS = (check_machine, check_fabric, check_gpus, check_npu, check_workers, check_video, check_upkeep)


def diagnose(seen: DeviceFacts, more: Iterable[Finding] = ()) -> Diagnosis:
    """Run every check on the gathered facts, and add the findings in `more`."""
    findings = (*(finding for check in _CHECKS for finding in check(seen)), *more)
    healthy = all(finding.level is not Level.PROBLEM for finding in findings)
    return Diagnosis(healthy=healthy, findings=findings, capabilities=seen.device)


def describe(diagnosis: Diagnosis) -> Iterator[str]:
    """Yield the lines that show a diagnosis on a terminal."""
    for finding in diagnosis.findings:
        yield f"{finding.level.value:<8} {finding.subject:<12} {finding.found}"
        if finding.fix:
            yield f"{'':<8} {'fix:':>12} {finding.fix}"
    yield ""
    levels = [finding.level for finding in diagnosis.findings]
    counts = ((levels.count(level), level.value) for level in (Level.PROBLEM, Level.WARNING))
    yield ", ".join(f"{count} {word}{'' if count == 1 else 's'}" for count, word in counts)
