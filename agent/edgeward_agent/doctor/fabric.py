"""Checks for Zynq and Versal boards."""

from collections.abc import Iterator

from edgeward_agent.doctor.evidence import Evidence
from edgeward_agent.doctor.findings import Finding, ok, problem, warning
from edgeward_protocol.capabilities import Fpga
from edgeward_protocol.quantities import format_bytes

# What PYNQ's own kernel reserves. Less is a default that nobody chose.
LOW_CMA_BYTES = 128 * 1024 * 1024


def check_fabric(seen: Evidence) -> Iterator[Finding]:
    if fpga := seen.device.fpga:
        yield from _check_fpga(seen, fpga)
        yield from _check_programming(seen, fpga)
        yield from _check_libraries(seen)
        yield from _check_dpu(seen)


def _check_fpga(seen: Evidence, fpga: Fpga) -> Iterator[Finding]:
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


def _check_programming(seen: Evidence, fpga: Fpga) -> Iterator[Finding]:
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


def _check_libraries(seen: Evidence) -> Iterator[Finding]:
    software = seen.device.software
    if software.xrt:
        yield ok("xrt", software.xrt)
    elif software.pynq:
        yield problem("xrt", "not installed, so XILINX_XRT is unset and PYNQ finds no device", "run: apt install xrt")
    if software.pynq and seen.device.soc == "zynq-7000" and software.pynq.partition(".")[0] not in ("2", "3"):
        yield problem("pynq", f"{software.pynq}, which has dropped Zynq-7000", "use the board's PYNQ 3.1 image")
    elif software.pynq:
        yield ok("pynq", software.pynq)


def _check_dpu(seen: Evidence) -> Iterator[Finding]:
    device, dpu = seen.device, seen.device.dpu
    if device.soc == "zynq-7000" and not (dpu or device.software.vitis_ai):
        return
    if dpu is None:
        yield ok("dpu", "none loaded, so a variant must bring its overlay")
    elif dpu.fingerprint:
        yield ok("dpu", dpu.fingerprint, dpu.name, dpu.cores and dpu.cores > 1 and f"{dpu.cores} cores")
    else:
        fix = f'make `xdputil query` work, or write fingerprint = "0x..." in {seen.state / "boards.toml"}'
        yield warning("dpu", "one is loaded, but its fingerprint cannot be read", fix)
    if any(runtime.name == "vart" for runtime in device.runtimes):
        yield ok("vitis ai", device.software.vitis_ai)
    elif device.software.vitis_ai:
        found = f"{device.software.vitis_ai} is installed, but workers cannot import vart"
        yield warning("vitis ai", found, f"see why with: {seen.python} -c 'import vart, xir'")
    else:
        fix = "install DPU-PYNQ, or boot the board's Vitis AI image"
        yield warning("vitis ai", "not installed, so no .xmodel can run", fix)
