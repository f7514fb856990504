import sys

import pytest

from edgeward_agent.probes.sensors import Sensors
from edgeward_protocol.capabilities import GpuReadings


def chip(number, name, **files):
    return {f"sys/class/hwmon/hwmon{number}/{key}": f"{value}\n" for key, value in {"name": name, **files}.items()}


def gpu(target, **files):
    node = {"sys/class/kfd/kfd/topology/nodes/1/properties": f"simd_count 4\ngfx_target_version {target}\n"}
    node = {name: f"{text}drm_render_minor 128\n" for name, text in node.items()}
    return node | {f"sys/class/drm/renderD128/device/{name}": f"{value}\n" for name, value in files.items()}


def energy(seconds, microjoules):
    zone = {"name": "package-0", "energy_uj": microjoules, "max_energy_range_uj": 65_000_000_000}
    files = {f"sys/class/powercap/intel-rapl:0/{name}": f"{value}\n" for name, value in zone.items()}
    return files | {"proc/uptime": f"{seconds}.00 1.00\n"}


needs_colons = pytest.mark.skipif(sys.platform == "win32", reason="these file names hold a colon")


def test_load_is_the_busy_share_since_the_last_reading(root, state, put):
    put({"proc/stat": "cpu  100 0 100 700 100 0 0 0 50 0\ncpu0 1 1 1 1 1 1 1 1 0 0\n"})
    sensors = Sensors(root, state)
    put({"proc/stat": "cpu  150 0 125 715 110 0 0 0 90 0\n"})
    assert sensors.read().cpu_percent == 75
    assert sensors.read().cpu_percent is None


def test_chips_are_found_by_name_whatever_their_number(root, state, put):
    put(chip(0, "nvme", temp1_input=80000) | chip(1, "ina226", power1_input=900000))
    put(chip(7, "ams", temp1_input=31000, temp3_input=33450) | chip(12, "ina260_u14", power1_input=6010000))
    readings = Sensors(root, state).read()
    assert (readings.temperature_c, readings.power_w) == (33.5, 6.01)


def test_tdie_is_preferred_to_the_control_value(root, state, put):
    put(chip(0, "k10temp", temp1_input=87000, temp1_label="Tctl", temp2_input=60000, temp2_label="Tdie"))
    assert Sensors(root, state).read().temperature_c == 60


@needs_colons
@pytest.mark.parametrize("channel", ["in_temp0_ps_temp", "in_temp7"])
def test_iio_values_are_offset_and_scaled(root, state, put, channel):
    files = {
        "name": "xilinx-ams",
        f"{channel}_raw": 41000,
        f"{channel}_offset": -36058,
        f"{channel}_scale": 7.771514892,
    }
    put({f"sys/bus/iio/devices/iio:device1/{name}": f"{value}\n" for name, value in files.items()})
    assert Sensors(root, state).read().temperature_c == 38.4


@needs_colons
def test_a_versal_s_record_high_is_not_its_temperature(root, state, put):
    files = {"name": "xlnx,versal-sysmon", "in_temp160_temp_input": 45000, "in_temp162_max_max_input": 99000}
    put({f"sys/bus/iio/devices/iio:device0/{name}": f"{value}\n" for name, value in files.items()})
    assert Sensors(root, state).read().temperature_c == 45


def test_an_impossible_temperature_is_dropped(root, state, put):
    put(chip(0, "ams", temp1_input=-280230, temp2_input=511000))
    assert Sensors(root, state).read().temperature_c is None


@needs_colons
def test_the_energy_counter_may_wrap_once_but_not_twice(root, state, put):
    put(energy(100, 64_900_000_000))
    sensors = Sensors(root, state)
    put(energy(110, 400_000_000))
    assert sensors.read().power_w == 50
    put(energy(2000, 500_000_000))
    assert sensors.read().power_w is None


@needs_colons
@pytest.mark.parametrize(("target", "watts"), [(110500, 30), (110000, 58)])
def test_an_integrated_gpu_s_power_is_not_counted_twice(root, state, put, target, watts):
    put(energy(0, 0) | gpu(target, **{"hwmon/hwmon3/power1_input": 28_000_000}))
    sensors = Sensors(root, state)
    put(energy(10, 300_000_000))
    assert sensors.read().power_w == watts


def test_a_gpu_is_read_unless_it_sleeps(root, state, put):
    hwmon = {"temp1_input": 50000, "temp2_input": 71000, "freq1_input": 2_400_000_000, "power1_average": 250_000_000}
    put(gpu(110000, gpu_busy_percent=97, **{f"hwmon/hwmon4/{name}": value for name, value in hwmon.items()}))
    sensors = Sensors(root, state)
    assert sensors.read().gpus == (GpuReadings(index=0, busy_percent=97, mhz=2400, temperature_c=71, power_w=250),)
    put(gpu(110000, **{"power/runtime_status": "suspended"}))
    assert sensors.read().gpus == (GpuReadings(index=0, busy_percent=0),)
