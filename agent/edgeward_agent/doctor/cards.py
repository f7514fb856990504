"""Checks for GPUs and the Ryzen AI NPU."""

from collections.abc import Iterator

from edgeward_agent.doctor.evidence import Evidence
from edgeward_agent.doctor.findings import Finding, ok, problem, warning
from edgeward_protocol.quantities import format_bytes

_JOIN_GROUPS = "run: usermod -aG render,video USER, for the agent's user, and restart the agent"


def check_gpus(seen: Evidence) -> Iterator[Finding]:
    gpus, software = seen.device.gpus, seen.device.software
    if seen.gpus_on_the_bus > len(gpus):
        found = f"{seen.gpus_on_the_bus} on the PCI bus, but the kernel offers {len(gpus)} for computing"
        yield warning("gpu", found, "run: modprobe amdgpu; in a container, pass /dev/kfd and /dev/dri")
    for gpu in gpus:
        sizes = (gpu.compute_units and f"{gpu.compute_units} CUs", gpu.vram_bytes and format_bytes(gpu.vram_bytes))
        yield ok(f"gpu {gpu.index}", gpu.name, gpu.gfx, *sizes, gpu.integrated and "integrated")
    if not gpus or (not software.rocm and all(gpu.integrated for gpu in gpus)):
        return
    if forbidden := [path for path in seen.forbidden if path.startswith(("/dev/kfd", "/dev/dri"))]:
        yield problem("gpu", f"this user cannot open {' or '.join(forbidden)}", _JOIN_GROUPS)
    yield from _check_rocm(seen)


def _check_rocm(seen: Evidence) -> Iterator[Finding]:
    software = seen.device.software
    if not software.rocm:
        yield warning("rocm", "not installed, so models run on the CPU", "install ROCm, with its migraphx package")
        return
    yield ok("rocm", software.rocm, *software.rocm_libraries)
    if "migraphx" not in software.rocm_libraries:
        yield warning("migraphx", "ROCm has no MIGraphX library", "run: apt install migraphx")
    elif not seen.has_provider("migraphx"):
        fix = f"in {seen.python}, replace the package onnxruntime with AMD's onnxruntime-migraphx for this ROCm"
        yield warning("migraphx", "ONNX Runtime has no MIGraphX provider, so models run on the CPU", fix)
    if version := seen.environment.get("HSA_OVERRIDE_GFX_VERSION"):
        found = f"HSA_OVERRIDE_GFX_VERSION={version} makes every GPU pass for that target, in every worker"
        yield warning("environment", found, "unset it, and allow gfx_override in the variants that need it")


def check_npu(seen: Evidence) -> Iterator[Finding]:
    if not (npu := seen.device.npu):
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
    if not seen.has_provider("vitisai"):
        fix = "install Ryzen AI Software, and name its Python as EDGEWARD_WORKER_PYTHON in /etc/edgeward/workers.env"
        yield warning("vitis ai", "ONNX Runtime has no VitisAI provider, so models run on the CPU", fix)
