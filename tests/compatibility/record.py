"""Records what the installed release stores and says, for all later ones to be tested against.

python -m tests.compatibility.record tests/compatibility/releases/VERSION COMMIT
"""

import json
import lzma
import shutil
import sys
import tarfile
import tempfile
import zlib
from itertools import islice
from pathlib import Path
from unittest.mock import patch

from PIL import Image

from edgeward import Client, SettingsChange, Zone
from edgeward.home import Home
from edgeward_controller.app import run_controller
from edgeward_controller.ingest.broker_client import BrokerClient
from edgeward_protocol.api.devices import DeviceChange
from edgeward_protocol.mqtt.topics import Up
from edgeward_sim.fleet.fleet import Fleet
from edgeward_system.network.mqtt_bulk import BulkLink
from edgeward_system.telemetry_opt_out import silence_runtimes
from tests import models
from tests.compatibility.surface import surface
from tests.fleet.site import QUICK, run, until

QUESTIONS = (
    "devices",
    "bundles",
    "sources",
    "consumers",
    "workloads/gate",
    "workloads/gate/history",
    "workloads/colours",
    "workloads/colours/results?began=0",
    "metrics?seconds=3600",
    "events?limit=1000",
)


def live(work, stored, home, client, fleet):
    """A short life of a fleet, which leaves something in every table."""
    device, other = fleet.add({"ryzen": 2}, {"site": "Köln"})
    client.change_devices(DeviceChange(selector=other.name, name="Tor 7"))
    client.change_devices(DeviceChange(selector="all", telemetry_s=1, heartbeat_s=1))
    for version in (1, 2):
        fleet.deploy(models.affine(work / "m.onnx", version), name="gate", version=str(version), policy=QUICK)
    client.pin("Tor 7", "gate")
    fleet.deploy(models.colour_classifier(work / "c.onnx"), to=device.name, name="colours", task="classify")
    (work / "pictures").mkdir()
    for colour in models.COLOURS:
        Image.new("RGB", (32, 32), colour).save(work / "pictures" / f"{colour}.png")
    door = Zone(name="door", points=((0, 0), (1, 0), (1, 1)))
    client.sources.add(device.name, "colours", work / "pictures", settings=SettingsChange(zones=(door,)))
    client.sources.add("site=Paris", "colours", "rtsp://user:secret@camera.example/1", later=True)
    client.consumers.create("billing", work / "billing")
    assert len(list(islice(client.watch("colours", timeout_s=20), 3))) == 3
    device.infer("gate", [[1.0] * 4])
    until(lambda: any(one.inferences for one in client.metrics(device.name)[0].workloads if one.name == "gate"))

    models.affine(work / "m.onnx", 3)
    run("edgeward", "bundle", "build", work / "m.onnx", "--name=gate", "--version=3", "-o", stored / "built", home=home)
    run("edgeward", "bundle", "push", models.affine(work / "m.onnx", 4), "--name=gate", "--version=4", home=home)
    run("edgeward", "bundle", "export", "gate:4", stored / "exported.zip", home=home)
    fleet.close()
    until(lambda: not client.devices("online=true"))
    run("edgeward", "backup", stored / "backup.zip", home=home)
    shutil.copytree(device.state.path, stored / "agent")


def record(output, commit, work):
    stored, messages = work / "stored", {}
    publish, received = BulkLink.publish, BrokerClient.received

    def tapped(method):
        def tap(self, topic, payload):
            """Keeps the longest of each subject, as it fills the most fields."""
            parts = topic.split("/")
            text = zlib.decompress(payload) if parts[2] == "up" and parts[-1] == Up.SCENES else payload
            subject = parts[2], parts[-1] if parts[2] != "results" else ""
            if len(text) > len(messages.get(subject, ("", ""))[1]):
                messages[subject] = topic, text
            return method(self, topic, payload)

        return tap

    home = stored / "home"
    with (
        patch.object(BulkLink, "publish", tapped(publish)),
        patch.object(BrokerClient, "received", tapped(received)),
        run_controller(Home(home).controller, port=0, mqtt_port=0),
    ):
        client = until(lambda: Client(home=home))
        with Fleet(client, work / "sim") as fleet:
            live(work, stored, home, client, fleet)
        answers = {one: json.loads(client.api.connection.send("GET", f"/v1/{one}")) for one in QUESTIONS}
        lines = surface(client)
    output.mkdir(parents=True)
    (stored / "answers.json").write_text(json.dumps(answers))
    with tarfile.open(output / "stored.tar.xz", "w:xz") as archive:
        archive.add(stored, ".")
    said = (
        json.dumps({"topic": topic, "payload": json.loads(payload)}) for topic, payload in sorted(messages.values())
    )
    (output / "messages.jsonl").write_text("".join(f"{line}\n" for line in said))
    (output / "surface.txt.xz").write_bytes(lzma.compress("\n".join(sorted(lines)).encode()))
    (output / "commit.txt").write_text(f"{commit}\n")


if __name__ == "__main__":
    silence_runtimes()
    with tempfile.TemporaryDirectory(prefix="edgeward-") as scratch:
        record(Path(sys.argv[1]), sys.argv[2], Path(scratch))
