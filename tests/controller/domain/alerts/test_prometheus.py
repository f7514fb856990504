import json
import re
import shutil
import subprocess
import time
from importlib.resources import files
from itertools import cycle

import pytest
from prometheus_client.parser import text_string_to_metric_families

from edgeward_controller.api.prometheus import exposition
from edgeward_controller.store.data_database import data_of
from edgeward_controller.timeseries import totals
from edgeward_controller.timeseries.tables import FiguresRow
from edgeward_protocol.api.telemetry import Figures
from edgeward_protocol.errors import TooLarge
from edgeward_protocol.histogram import Histogram, bucket_of
from edgeward_protocol.mqtt.records import Sample, WorkloadSample
from edgeward_protocol.mqtt.sources import SourceSample

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")


def promtool(*arguments, given=None):
    done = subprocess.run(["promtool", *map(str, arguments)], input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


WRITERS = cycle(range(2))


def count(change, milliseconds, times, version="1"):
    latency = Histogram.of({bucket_of(milliseconds): times})
    one = WorkloadSample(name="w", version=version, variant="v", latency=latency, errors=1)
    camera = SourceSample(name="c", workload="w", frames=9, dropped=1, skipped=2, still=3, reused=4)
    with data_of(change.db).write() as db:
        totals.add_to_totals(
            db, [(False, Sample(seconds=10, workloads=(one,), sources=(camera,)))], change.now, next(WRITERS)
        )


def scrape(controller, selector=None):
    with controller.inventory.read() as db:
        return exposition(db, time.time(), selector).decode()


def values(text, name, **labels):
    samples = (one for family in text_string_to_metric_families(text) for one in family.samples)
    return [one.value for one in samples if one.name == f"edgeward_{name}" and labels.items() <= one.labels.items()]


@pytest.fixture
def text(controller, add_devices):
    add_devices(2, online=True)
    figures = Figures(time=time.time(), temperature_c=70, power_w=5, p99_ms=20, per_second=3, drift=0.1)
    with controller.inventory.data.write() as db:
        db.add_all(FiguresRow(device_id=one, changed=0, paced_until=0, figures=figures) for one in "01")
    with controller.transaction() as change:
        count(change, 4, 10, version='1"\\ # odd')
    return scrape(controller, "cam-1")


def test_frames_spared_on_purpose_have_counters_of_their_own(text):
    found = [values(text, f"frames_{name}_total") for name in ("dropped", "skipped", "still", "reused")]
    assert found == [[1], [2], [3], [4]]


@needs_promtool
def test_promtool_accepts_the_metrics(text):
    assert (values(text, "power_watts"), values(text, "device_latency_p99_seconds")) == ([10], [0.02])
    assert values(text, "inference_errors_total", simulated="false", version='1"\\ # odd') == [1]
    promtool("check", "metrics", given=text)


@needs_promtool
def test_every_query_of_the_dashboard_parses_and_names_metrics_that_exist(text, tmp_path):
    dashboard = (files("edgeward.monitoring") / "dashboard.json").read_text()
    queries = [target["expr"] for panel in json.loads(dashboard)["panels"] for target in panel["targets"]]
    rules = [{"record": f"q{n}", "expr": one.replace("$__rate_interval", "2m")} for n, one in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")
    families = list(text_string_to_metric_families(text))
    exported = {one.name for family in families for one in family.samples}
    exported |= {one.name + "_total" * (one.type == "counter") for one in families if one.type != "histogram"}
    named = set(re.findall(r"edgeward_\w+", dashboard))
    assert len(named) > 10
    assert named <= exported


def test_histogram_adds_up_across_transactions(controller):
    for milliseconds in (4, 40):
        with controller.transaction() as change:
            count(change, milliseconds, 10)
            count(change, milliseconds, 5)

    text, name = scrape(controller), "inference_duration_seconds"
    assert [values(text, f"{name}_bucket", le=bound) for bound in ("0.003", "0.005", "0.05")] == [[0], [15], [30]]
    assert values(text, f"{name}_sum") == [pytest.approx(15 * 0.044, rel=0.022)]


def test_series_stay_bounded_whatever_devices_call_themselves(controller, add_devices):
    add_devices(1500, kinds=1500)
    with controller.transaction() as change:
        for version in range(300):
            count(change, 4, 1, version=str(version))
    text = scrape(controller)
    assert (len(values(text, "devices")), sum(values(text, "devices"))) == (66, 1500)
    counts = values(text, "inference_duration_seconds_count")
    assert (len(counts), sum(counts)) == (totals.MAX_ROWS + 1, 300)
    with pytest.raises(TooLarge, match="matches 1500 devices"):
        scrape(controller, "all")
