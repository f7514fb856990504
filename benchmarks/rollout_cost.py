"""What rollouts, queries and rounds cost the controller, in CPU time, at 1,000 and at 10,000 devices.

One process, with no broker and no HTTP. Capabilities are probed from simulated boards. Devices answer an order by
writing their reports straight into the inventory, which is not counted. Answers are encoded, as a route would.

    python benchmarks/rollout_cost.py [--database URL] [COUNT...]
"""

import argparse
import gc
import random
import resource
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec.structs import replace
from sqlalchemy import bindparam, insert, update

from edgeward.home import ControllerFolder
from edgeward_agent.probes.capabilities import probe_hardware
from edgeward_bundles.manifest import File, Manifest, Variant
from edgeward_controller.bootstrap import initialize
from edgeward_controller.config import BackEnds
from edgeward_controller.controller import Controller
from edgeward_controller.domain.capacity.service import CapacityEstimator
from edgeward_controller.domain.deployments.service import deploy, roll_back
from edgeward_controller.domain.deployments.status import preview, status
from edgeward_controller.domain.devices.serializers import list_inventory
from edgeward_controller.domain.leases.service import advance_leases, end_lease, find_candidates, request_lease
from edgeward_controller.domain.rollouts.engine import advance_rollouts
from edgeward_controller.domain.sources.service import SourceEditor
from edgeward_controller.scheduler.jobs import JOBS, TransactionalJob, assign_deployments
from edgeward_controller.scheduler.loop import fleet_size
from edgeward_controller.store.schema import all_tables
from edgeward_controller.store.scopes import scoped
from edgeward_controller.store.tables import BundleBlobRow, BundleRow, DeviceRow, WorkloadRow
from edgeward_protocol.api.deployments import DeployRequest, PreviewRequest, RollbackRequest
from edgeward_protocol.api.leases import LeaseRequest, Need
from edgeward_protocol.api.sources import SourceAddition, SourceAdditions
from edgeward_protocol.capabilities import Readings, Runtime
from edgeward_protocol.features import FEATURES
from edgeward_protocol.mqtt.desired import Desired, Endpoints, Intervals
from edgeward_protocol.mqtt.reported import Identity, Serving, Trial, WorkloadReport
from edgeward_protocol.mqtt.sources import SourceReport
from edgeward_protocol.serving.proofs import Check, ProofReport
from edgeward_protocol.trust import MANIFEST_TYPE, Envelope
from edgeward_protocol.wire import decode, encode
from edgeward_sim.boards.board_file import load_board
from edgeward_sim.boards.machine import Machine
from edgeward_system.digests import digest_of

KINDS = ("kv260", "ryzen", "zcu104", "radeon", "vck190")
NAME = "gate"
RUNTIME = Runtime(name="onnxruntime", version="1.30.0", providers=("cpu",), max_ir_version=12, max_opset=24)
CHECKS = tuple(Check(name=name, passed=True, detail="found 0.998, and needs 0.99") for name in ("outputs", "latency"))
PROOF = ProofReport(variant="portable", passed=True, checks=CHECKS, p50_ms=9.1, p99_ms=12.4, accuracy=0.998)
TRIALS = tuple(Trial(variant="portable", runtime="onnxruntime", threads=n, passed=True, p50_ms=9.1) for n in (1, 2, 4))
QUERIES = {
    "one device by name": ("cam-00042", None),
    "a label that 1% have": ("street=7", None),
    "a label and a capability, 5%": ("site=2,fpga.part=xck26", None),
    "a pattern and a comparison, 100 found": ("cam-001*,cpu.cores>=2", None),
    "a page of 1,000": ("all", 1000),
    "the whole list": ("all", None),
}


class Fleet:
    def __init__(self, folder, database, count):
        back_ends, home = BackEnds(database=database), ControllerFolder(folder / "controller")
        initialize(home, back_ends, Endpoints(api=("127.0.0.1:1",), mqtt=("127.0.0.1:1",)))
        self.sent, self.cost_ms = [], defaultdict(list)
        self.controller = Controller(home, lambda topic, payload: self.sent.append((topic, payload)), back_ends)
        self.ids = [random.Random(number).randbytes(16).hex() for number in range(count)]
        self.versions = {}
        self._enrol([self._probe(folder / kind, kind) for kind in KINDS])

    @staticmethod
    def _probe(root, kind):
        Machine(load_board(kind), root, 0).boot()
        return replace(probe_hardware(root, root), runtimes=(RUNTIME,))

    def _enrol(self, boards):
        now, rows = time.time(), []
        for number, device_id in enumerate(self.ids):
            capabilities = replace(boards[number % len(boards)], disk_free_bytes=10**10 + number)
            rows.append(
                {
                    "id": device_id,
                    "name": f"cam-{number:05}",
                    "labels": {"site": str(number % 4), "street": str(number % 100), "pole": str(number // 2)},
                    "identity": Identity(agent_version="1", features=tuple(FEATURES), capabilities=capabilities),
                    "readings": Readings(cpu_percent=41.5, memory_used_bytes=2**30, temperature_c=61.2, power_w=7.9),
                    "intervals": Intervals(offline_s=3600),
                    "certificate_expires": now + 3e7,
                    "online": True,
                    "last_seen": now,
                }
            )
        with self.controller.transaction() as change:
            change.db.execute(insert(DeviceRow), rows)

    @contextmanager
    def timed(self, what):
        started = time.process_time()
        yield
        self.cost_ms[what].append(1000 * (time.process_time() - started))

    def read(self, what, work):
        with self.timed(what), self.controller.inventory.read() as db:
            encode(answer := work(db))
        return answer

    def write(self, what, work):
        with self.timed(what), self.controller.transaction() as change:
            return work(change)

    def push(self, version):
        file = File(path="model.onnx", digest=digest_of(version.encode()), size=1)
        variants = (
            Variant(name="dpu", runtime="vart", files=(file,)),
            Variant(name="gpu", runtime="onnxruntime", provider="migraphx", files=(file,)),
            Variant(name="portable", runtime="onnxruntime", files=(file,)),
        )
        payload = encode(Manifest(name=NAME, version=version, requires=(), variants=variants))
        digest, envelope = digest_of(payload), Envelope(payload_type=MANIFEST_TYPE, payload=payload, signatures=())
        with self.controller.transaction() as change:
            change.db.add(
                BundleRow(digest=digest, name=NAME, version=version, envelope=envelope, pushed_by="ci", pushed_at=0)
            )
            change.db.flush()
            change.db.add(BundleBlobRow(bundle=digest, blob=file.digest))
        self.versions[digest] = version
        return payload

    def answer(self):
        """Each device that was told something runs it by the next step."""
        rows, served = [], dict.fromkeys(self.versions, True)
        for topic, payload in self.sent:
            for told in decode(payload, Desired, topic).workloads:
                serving = Serving(manifest=told.manifest, version=self.versions[told.manifest], variant="portable")
                report = WorkloadReport(
                    name=NAME,
                    manifest=told.manifest,
                    attempt=told.attempt,
                    state="running",
                    serving=serving,
                    proofs=(PROOF,),
                    trials=TRIALS,
                )
                rows.append({"who": topic.split("/")[-2], "report": report, "outcomes": served})
        self.sent.clear()
        if rows:
            with self.controller.transaction() as change:
                change.db.connection().execute(update(WorkloadRow).filter_by(device_id=bindparam("who")), rows)

    def roll_out(self, version, *, watched):
        request = DeployRequest(name=NAME, version=version, selector="all")
        self.write("`deploy`", lambda change: deploy(change, request, "ci"))
        self.read("`status`, as `deploy` answers", lambda db: status(db, NAME))
        with self.timed("assigning it to the devices"):
            assign_deployments(self.controller)
        steps = self.cost_ms["one step of the rollout"]
        first = len(steps)
        while self.sent:
            self.answer()
            with self.timed("one step of the rollout"):
                fleet_size(self.controller)
                with self.controller.transaction() as change:
                    advance_rollouts(change)
            if watched and len(steps) % 10 == 0:
                self.read("`status`, mid-rollout", lambda db: status(db, NAME))
                self.query()
        self.cost_ms["all steps of a rollout"].append(sum(steps[first:]))
        ended = self.read("`status`, at rest", lambda db: status(db, NAME))
        assert ended.rollout.state == "done"
        assert [one.version for one in ended.devices] == [version] * len(self.ids)

    def query(self):
        for what, (selector, limit) in QUERIES.items():
            assert self.read(f"devices: {what}", lambda db: list_inventory(db, selector, time.time(), limit=limit))  # noqa: B023
        with scoped("site=3"):
            assert self.read("devices: 1%, by a scoped token", lambda db: list_inventory(db, "street=7", time.time()))

    def lease(self):
        request = LeaseRequest(needs=(Need("kind=kv260", 2), Need("cam-00001", 1)))
        leases = []
        for _ in range(2):
            with self.timed("asking for a lease"):
                with self.controller.inventory.read() as db:
                    candidates = find_candidates(db, request)
                with self.controller.transaction() as change:
                    leases.append(request_lease(change, request, candidates, "ci"))
        assert [one.state for one in leases] == ["held", "waiting"]
        for _ in range(5):
            self.write("round: tend_leases, while one waits", advance_leases)
        with self.controller.transaction() as change:
            end_lease(change, change.db.merge(leases[1]), "measured")

    def run(self):
        with self.timed("first look at the fleet after a start"):
            fleet_size(self.controller)
        for version in "12":
            request = PreviewRequest(selector="all", manifest=self.push(version))
            self.read("dry run", lambda db: preview(db, request))  # noqa: B023
            self.roll_out(version, watched=version == "2")
        for one in [one for one in JOBS if isinstance(one, TransactionalJob)] * 5:
            self.write(f"round at rest: {one.work.__name__}", one.work)
        self.write("`rollback` of all", lambda change: roll_back(change, NAME, RollbackRequest(), "ci"))
        self.answer()
        fleet_size(self.controller)
        camera = SourceAdditions(sources=(SourceAddition(selector="site=1", workload=NAME, url="/dev/video0"),))
        self.write("`source add` on 25%", lambda change: SourceEditor(change, "ci", "site=1").add(camera))
        self.answer()
        fleet_size(self.controller)
        self.estimate_capacity()
        self.lease()

    def estimate_capacity(self):
        """Every device has four cameras, of which one is new."""
        cameras = [{"name": f"c{n}", "workload": NAME, "url": f"rtsp://10.0.0.{n}/live"} for n in range(4)]
        added = SourceAdditions(sources=tuple(SourceAddition(selector="all", **one) for one in cameras))
        reports = tuple(SourceReport(**one, state="running", fps=25, decode_ms=2.4) for one in cameras[1:])
        with self.controller.transaction() as change:
            SourceEditor(change, "ci").add(added)
            change.db.flush()
            change.db.connection().execute(update(DeviceRow).values(source_reports=reports))
        self.answer()
        fleet_size(self.controller)
        names = {f"cam-{number:05}" for number in range(len(self.ids))}
        for what, some in (("capacity of all", names), ("capacity of one", {"cam-00042"})) * 3:
            assert len(self.read(what, lambda db: CapacityEstimator(db).by_name(some))) == len(some)  # noqa: B023


def measure(database, count):
    with tempfile.TemporaryDirectory() as folder:
        fleet = Fleet(Path(folder), database, count)
        with closing(fleet.controller.inventory) as inventory:
            fleet.run()
            with inventory.write() as db:
                for table in reversed(all_tables().sorted_tables):
                    db.execute(table.delete())
    return fleet.cost_ms


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", help="an empty one of PostgreSQL, whose own CPU time is not counted")
    parser.add_argument("counts", nargs="*", type=int, default=[1000, 10_000])
    options = parser.parse_args()
    # As `edgeward serve` sets them.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    costs = [measure(options.database, count) for count in options.counts]
    print(f"{'ms of CPU: median (most)':48}", *(f"{count:>18,}" for count in options.counts))
    for what in costs[-1]:
        cells = (f"{statistics.median(one[what]):,.0f} ({max(one[what]):,.0f})" for one in costs)
        print(f"{what:48}", *(f"{cell:>18}" for cell in cells))
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main()
