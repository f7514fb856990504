from contextlib import closing

import pytest
from msgspec.structs import replace
from sqlalchemy import event

from edgeward.cameras.capacity import summarise_capacity
from edgeward_bundles.manifest import File, Manifest, Variant
from edgeward_bundles.task import Task
from edgeward_controller.domain.bundles.compatibility import variant_matcher
from edgeward_controller.domain.capacity.estimate import (
    Cost,
    Feed,
    ModelCost,
    StreamCost,
    estimate_capacity,
    model_cost,
    unmeasured,
)
from edgeward_controller.domain.capacity.service import CapacityEstimator
from edgeward_controller.domain.sources.service import replace_sources
from edgeward_controller.store.database import Inventory
from edgeward_controller.store.tables import BundleRow, DeviceRow, WorkloadRow
from edgeward_protocol.capabilities import Capabilities, Cpu, Runtime
from edgeward_protocol.features import FEATURES, SHORTCUTS
from edgeward_protocol.mqtt.reported import Identity, Serving, Trial, WorkloadReport
from edgeward_protocol.mqtt.sources import Crops, Source, SourceReport, SourceSettings
from edgeward_protocol.serving.proofs import ProofReport
from edgeward_protocol.trust import Envelope
from edgeward_protocol.wire import encode
from edgeward_system.digests import digest_of

STREAM = StreamCost(25, Cost(100, 100))
MODEL = ModelCost(Cost(20, 20))


def feed(url="a", stream=STREAM, model=MODEL, **settings):
    return Feed(url, stream, SourceSettings(**settings), model, can_have_sub_stream=True)


def loads(capacity):
    return {one.resource: (one.least, one.most) for one in capacity.loads}


@pytest.mark.parametrize(
    ("feeds", "least", "most"),
    [
        ([feed()], 0.2, 0.2),
        ([feed(max_fps=10)], 0.3, 0.3),
        ([feed(max_fps=1000)], 0.6, 0.6),
        ([feed(stream=StreamCost(2, Cost(8, 8)))], 0.048, 0.048),
        ([feed(motion=0.01, region="zones")], 0.2, 0.2),
        ([feed(tiles=(3, 2))], 0.8, 0.8),
        ([feed(detect_every=4)], 0.125, 0.2),
        ([feed(), feed()], 0.3, 0.3),
        ([feed(), feed("b")], 0.4, 0.4),
        ([feed(), feed("b", model=None)], 0.3, 0.3),
        ([feed(crops=Crops(workload="w", limit=3))._replace(parent_max_fps=2)], 0.22, 0.22),
    ],
)
def test_cores_that_cameras_need(feeds, least, most):
    capacity = estimate_capacity("d", 2, feeds)
    assert (capacity.verdict, loads(capacity)) == ("fits", {"cpu": (least, most)})


def test_overload_gives_the_figures_and_a_frame_rate_that_fits():
    capacity = estimate_capacity("d", 2, [feed(url, max_fps=25) for url in "abcd"])
    assert (capacity.verdict, capacity.reason) == ("overloaded", "4 cameras need 2.4 cores (1.6 usable)")
    assert capacity.advice[:3] == (
        "lower --max-fps to 15",
        "skip still frames with --motion 1%",
        "decode less with --sub-stream",
    )
    verdicts = [estimate_capacity("d", 2, [feed(url, max_fps=fps) for url in "abcd"]).verdict for fps in (15, 16)]
    assert verdicts == ["fits", "overloaded"]


def test_no_frame_rate_helps_where_decoding_alone_is_too_much_and_a_gate_makes_it_a_worst_case():
    capacity = estimate_capacity("d", 1, [feed(str(number), motion=0.01) for number in range(9)])
    assert (capacity.worst_case, capacity.reason) == (True, "9 cameras need 1.8 cores (0.80 usable) at worst")
    assert capacity.advice[0] == "decode less with --sub-stream"


def test_accelerator_is_a_budget_of_its_own():
    proof = ProofReport(variant="v", passed=True, p50_ms=40, runtime_share=0.8, accelerator_share=0.9375)
    assert model_cost(proof, (), "npu", cores=16).accelerator[:2] == (30, 32)
    proof = replace(proof, overlaps_frames=True)
    capacity = estimate_capacity("d", 16, [feed(model=model_cost(proof, (), "dpu", cores=16), max_fps=15)] * 2)
    assert (capacity.verdict, loads(capacity)) == ("overloaded", {"cpu": (0.4, 0.4), "dpu": (0.9, 0.9)})
    assert "90% of the dpu (80% usable)" in capacity.reason
    assert not any("sub-stream" in way for way in capacity.advice)
    assert model_cost(proof, (), "dpu", cores=16, accelerator_cores=2).accelerator[:2] == (15, 30)
    of_older_agent = model_cost(replace(proof, runtime_share=None), (), "dpu", cores=16)
    assert (of_older_agent.processor[:2], of_older_agent.accelerator[:2]) == ((2.5, 40), (0, 40))


@pytest.mark.parametrize(
    ("cores", "feeds", "why"),
    [
        (None, [feed()], "has not reported its processor"),
        (64, [feed(model=ModelCost(unmeasured("never timed")))], "at least 0.10 cores (51.2 usable); never timed"),
        (64, [feed(stream=StreamCost(None, unmeasured("never seen")))], "never seen"),
        (1, [feed(max_fps=25, detect_every=5)] * 2, "--detect-every saves less"),
    ],
)
def test_what_is_not_known_does_not_fit(cores, feeds, why):
    capacity = estimate_capacity("d", cores, feeds)
    assert capacity.verdict == "unknown"
    assert why in capacity.reason


def test_a_least_load_that_rounds_to_nothing_is_not_given():
    new = feed(stream=StreamCost(None, unmeasured("never seen")), model=ModelCost(Cost(0.2, 0.2)))
    assert estimate_capacity("d", 2, [new]).reason == "never seen"


def test_the_part_that_is_known_can_already_be_too_much():
    feeds = [feed(str(number), StreamCost(None, unmeasured("new"))) for number in range(9)]
    assert estimate_capacity("d", 1, feeds).verdict == "overloaded"


def test_cost_on_the_processor_is_the_time_on_one_thread_or_else_a_range():
    proof = ProofReport(variant="v", passed=True, p50_ms=9, overlaps_frames=True)
    trials = [
        Trial(variant="v", runtime=runtime, threads=threads, p50_ms=ms, passed=ms > 1, chosen=threads == 4)
        for runtime, threads, ms in (("a", 4, 8), ("a", 1, 22), ("b", 1, 20), ("c", 1, 1))
    ]
    assert model_cost(proof, trials, "cpu", cores=4).processor == Cost(20, 20)
    assert model_cost(proof, (), "cpu", cores=4).processor[:2] == (9, 36)
    assert model_cost(replace(proof, overlaps_frames=False), trials, "cpu", cores=16).processor[:2] == (20, 128)
    for nonsense in (None, 0, -1, float("nan"), 1e300):
        assert model_cost(replace(proof, p50_ms=nonsense), (), "cpu", cores=4) is None


def test_summary_of_thousands_is_a_few_lines_with_the_fullest_first():
    kinds = [estimate_capacity("", 1, [feed(str(n)) for n in range(cameras)]) for cameras in (1, 5, 6)]
    kinds.append(estimate_capacity("", None, [feed()]))
    lines = summarise_capacity([None, *(replace(kinds[n % 4], device=f"d{n}") for n in range(10_000))] * 2)
    assert lines[:2] == [
        "warning: 5,000 devices cannot carry their cameras:",
        "  d2: 6 cameras need 1.2 cores (0.80 usable)",
    ]
    assert "It is not known whether 2,500 devices can carry their cameras:" in lines
    assert lines[-1] == "Assumed: a camera with no --max-fps needs 5 frames a second."
    assert len(lines) == 15


def manifest(version, weights, task=None, **others):
    variants = tuple(
        Variant(name=name, runtime="onnxruntime", files=(File(path=name, digest=digest_of(own), size=1),))
        for name, own in {**others, "portable": weights}.items()
    )
    return encode(Manifest(name="w", version=version, requires=(), variants=variants, task=task))


FIRST, HEAVY = manifest("1", b"light"), manifest("2", b"heavy")
BOTH = manifest("4", b"light", accurate=b"heavy")
STEREO = manifest("5", b"light", Task(kind="tensor", cameras=(("c0", "left"), ("c1", "right"))))


@pytest.fixture
def db(tmp_path):
    with closing(Inventory(tmp_path / "inventory.sqlite")) as inventory:
        inventory.migrate()
        with inventory.write() as db:
            for number, payload in enumerate((FIRST, HEAVY, STEREO, BOTH)):
                envelope = Envelope(payload_type="t", payload=payload, signatures=())
                pushed = {"name": "w", "version": str(number), "pushed_by": "", "pushed_at": 0}
                db.add(BundleRow(digest=digest_of(payload), envelope=envelope, **pushed))
            db.flush()
            yield db


def device(db, name, decode_ms, *, serves=FIRST, ms=20, cpu="Zen", threads=2, features=FEATURES, **settings):
    """Add one with a camera for each of `decode_ms`, which is None until it is measured."""
    runtime = Runtime(name="onnxruntime", version="1.30.0", providers=("cpu",))
    capabilities = Capabilities(cpu=Cpu(model=cpu, cores=2), runtimes=(runtime,))
    row = DeviceRow(id=name, name=name)
    row.identity = Identity(agent_version="1", features=tuple(features), capabilities=capabilities)
    cameras = [{"name": f"c{n}", "workload": "w", "url": f"rtsp://{name}/{n}"} for n in range(len(decode_ms))]
    row.sources = tuple(Source(**one, settings=SourceSettings(**settings)) for one in cameras)
    row.source_reports = tuple(
        SourceReport(**one, state="running", size=(1920, 1080), fps=cost and 25, decode_ms=cost)
        for one, cost in zip(cameras, decode_ms, strict=True)
    )
    if serves:
        trial = {"variant": "portable", "runtime": "onnxruntime", "passed": True, "p50_ms": ms}
        report = WorkloadReport(
            name="w",
            manifest=digest_of(serves),
            state="running",
            serving=Serving(manifest=digest_of(serves), version="", variant="portable"),
            proofs=(ProofReport(variant="portable", passed=True, p50_ms=ms, overlaps_frames=True),),
            trials=tuple(Trial(**trial, threads=count) for count in {1, threads}),
        )
        row.workloads = [WorkloadRow(name="w", report=report, progressed=0)]
    db.add(row)
    return row


def estimate(db, row, candidate=None):
    return CapacityEstimator(db, candidate and variant_matcher(candidate)).of(row)


def test_new_camera_is_like_the_devices_others_or_else_like_those_on_the_same_hardware(db):
    own, new, other = device(db, "own", [4, None]), device(db, "new", [None]), device(db, "other", [None], cpu="Arm")
    for name in "ab":
        device(db, name, [8])
    assert (loads(estimate(db, own)), loads(estimate(db, new))) == ({"cpu": (0.4, 0.4)}, {"cpu": (0.3, 0.3)})
    assert "like its other cameras: 1920x1080 at 25 frames a second" in estimate(db, own).assumptions[-1]
    assert "the same hardware" in estimate(db, new).assumptions[0]
    assert estimate(db, other).verdict == "unknown"


def test_figures_of_the_main_stream_are_only_an_upper_bound_of_a_new_sub_stream(db):
    row = device(db, "a", [8, 8])
    first, second = row.sources
    replace_sources(row, (first, replace(second, settings=SourceSettings(sub_stream="/sub"))))
    assert loads(estimate(db, row)) == {"cpu": (0.4, 0.6)}


def test_candidate_is_judged_by_its_model_and_one_that_never_ran_does_not_fit(db):
    row = device(db, "a", [4])
    assert estimate(db, row, manifest("3", b"light")).verdict == "fits"
    assert loads(estimate(db, row, HEAVY)) == {"cpu": (0.2, None)}
    assert "timing of w:2: deploy it to one first" in estimate(db, row, HEAVY).reason
    device(db, "other hardware", [], serves=HEAVY, ms=1, cpu="Arm")
    assert estimate(db, row, HEAVY).verdict == "unknown"
    device(db, "canary", [], serves=HEAVY, ms=400)
    assert (estimate(db, row, HEAVY).verdict, loads(estimate(db, row, HEAVY))) == ("overloaded", {"cpu": (2.1, 2.1)})


def test_named_variant_is_judged_by_its_own_proof_though_another_serves(db):
    row = device(db, "a", [4], serves=BOTH)
    report = row.workloads[0].report
    slow = ProofReport(variant="accurate", passed=True, p50_ms=400)
    row.workloads[0].report = replace(report, proofs=(slow, *report.proofs))
    verdicts = [CapacityEstimator(db, variant_matcher(BOTH, only)).of(row).verdict for only in (None, "accurate")]
    assert verdicts == ["fits", "overloaded"]


def test_timing_of_a_rejected_version_is_not_taken_for_that_of_the_serving_one(db):
    row = device(db, "a", [4], ms=1)
    rejected = replace(row.workloads[0].report, manifest=digest_of(HEAVY), state="rejected")
    row.workloads[0].report = rejected
    assert estimate(db, row).verdict == "unknown"
    own = replace(rejected.serving, proofs=(replace(rejected.proofs[0], p50_ms=40),))
    row.workloads[0].report = replace(rejected, serving=own)
    assert loads(estimate(db, row)) == {"cpu": (0.3, 0.5)}


def test_only_what_the_device_really_does_is_counted(db):
    old = device(db, "old", [4], features=FEATURES - {SHORTCUTS}, tiles=(3, 3))
    assert loads(estimate(db, old)) == {"cpu": (0.2, 0.2)}
    assert loads(estimate(db, device(db, "stereo", [4, 4], serves=STEREO))) == {"cpu": (0.3, 0.3)}
    assert estimate(db, device(db, "confined", [4], threads=1)).loads[0].available == 0.8
    assert '"w" is not deployed' in estimate(db, device(db, "idle", [4], serves=None)).reason
    old.sources = (Source(name="file", workload="w", url="/a.mp4"),)
    assert estimate(db, old) is None


def test_queries_do_not_grow_with_the_devices(db):
    names = {device(db, f"d{number}", [4, None]).name for number in range(50)}
    estimator, queries = CapacityEstimator(db), []
    event.listen(db.connection(), "before_cursor_execute", lambda *given: queries.append(given[2]))
    assert (len(estimator.by_name(names)), len(queries)) == (50, 1)
