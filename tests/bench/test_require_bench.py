"""`deploy --require-bench`, on devices whose every message the test writes."""

from itertools import count

import pytest
from msgspec.structs import replace

from edgeward import Client, Conflict, EdgewardError, NotFound, Policy
from edgeward_protocol.api.benches import Benched, BenchRun
from edgeward_protocol.errors import Forbidden
from edgeward_protocol.features import NAMED_VARIANTS
from tests import models
from tests.fleet.scripted import Scripted
from tests.fleet.site import Site, until

_numbers = count(1)


def device(site, name, *, kind="ryzen", simulated=False, runtimes=("onnxruntime",), **labels):
    one = Scripted(site, name, kind=kind, labels=labels)
    has = one.identity.capabilities
    has = replace(has, simulated=simulated, runtimes=tuple(replace(has.runtimes[0], name=name) for name in runtimes))
    one.identity = replace(one.identity, capabilities=has)
    return one.connect()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("gate")) as site:
        site.lab, site.other = device(site, "lab", zone="lab"), device(site, "other", kind="epyc", zone="lab")
        site.simulated = device(site, "pretend", simulated=True, zone="lab")
        site.cars = [device(site, f"car-{number}", zone="road") for number in (1, 2)]
        yield site


class Release:
    """Its variant `tuned` fits only a device that has OpenVINO."""

    def __init__(self, site, folder, name=None, version="1"):
        self.site, self.name = site, name or f"cars-{next(_numbers)}"
        models.affine(folder / "m.onnx")
        (folder / "bundle.toml").write_text(
            f'name = "{self.name}"\nversion = "{version}"\n[[variant]]\nname = "portable"\nmodel = "m.onnx"\n'
            '[[variant]]\nname = "tuned"\nmodel = "m.onnx"\nruntime = "openvino"\n'
        )
        self.digest, self.reference = site.client.bundles.push(folder).digest, f"{self.name}:{version}"

    def bench(self, on, passed=True, *, variant="portable", suite="adas", client=None, summary=""):
        benched = Benched(device=on.id, manifest=self.digest, variant=variant)
        run = BenchRun(suite=suite, passed=passed, summary=summary, benched=(benched,))
        return (client or self.site.client).benches.record(run)

    def deploy(self, **options):
        return self.site.client.deploy(
            self.reference, **{"to": "zone=road", "require_bench": "suites/adas/", **options}
        )

    def refusal(self, **options):
        return self.deploy(dry_run=True, **options).refusal


@pytest.fixture
def release(site, tmp_path):
    return Release(site, tmp_path)


def test_only_a_pass_of_that_suite_and_manifest_on_real_hardware_opens_the_gate(site, release, tmp_path):
    command = "edgeward bench adas --on kind=ryzen,simulated=false --variant portable"
    with pytest.raises(EdgewardError, match=f'variant "portable" was never benched: run `{command}`$'):
        release.deploy()
    assert release.name not in site.client.workloads()
    release.bench(site.lab, suite="another")
    assert release.bench(site.simulated)[0].simulated
    done = site.edgeward("deploy", release.reference, "--to=zone=road", "--require-bench=adas", "--dry-run", status=1)
    assert 'held by the bench "adas": variant "portable" was benched only on simulated devices' in done.stdout
    assert command in done.stderr

    release.bench(site.lab)
    waves = [one.wave for one in release.deploy().devices]
    assert site.cars[waves.index(min(waves))].answer(release.name).variants == ("portable",)
    assert 'require_bench = "adas"' in site.client.describe()
    update = Release(site, tmp_path, release.name, "2")
    with pytest.raises(EdgewardError, match=f"{update.reference} has not passed"):
        update.deploy(require_bench=None)
    fleet = tmp_path / "fleet.toml"
    fleet.write_text(f'[[deployment]]\nbundle = "{update.reference}"\nto = "zone=road"\nrequire_bench = "adas"\n')
    with pytest.raises(EdgewardError, match="has not passed"):
        site.client.apply(fleet)
    assert update.deploy(require_bench="").version == "2"


def test_a_later_failure_overrides_a_pass_until_that_kind_passes_again(site, release):
    release.bench(site.lab)
    release.bench(site.simulated, False)
    assert release.refusal() is None
    release.bench(site.lab, False)
    assert 'variant "portable" failed on ryzen at 2' in release.refusal(to="other")
    release.bench(site.other)
    assert (release.refusal(to="other"), "failed on ryzen" in release.refusal()) == (None, True)
    release.bench(site.lab)
    assert release.refusal() is None


def test_a_regression_stands_until_a_run_against_a_baseline_passes_on_that_kind(site, release):
    regressed, clean = (f"2 of 2 tests passed; {count} of 5 figures regressed" for count in (1, 0))
    release.bench(site.lab, False, summary=regressed)
    release.bench(site.lab, False, summary=clean)
    release.bench(site.simulated, summary=clean)
    assert [release.bench(device)[0].passed for device in (site.lab, site.other)] == [False, False]
    assert "a regression stands: run" in release.refusal()
    assert release.refusal().endswith("--baseline FILE`")
    release.bench(site.other, summary=clean)
    assert release.refusal(to="other") is None
    assert not release.bench(site.lab)[0].passed
    release.bench(site.lab, summary=clean)
    assert release.bench(site.lab)[0].passed
    assert release.refusal() is None


def test_a_later_joiner_that_could_take_an_unbenched_variant_waits_for_its_pass(site, release):
    release.bench(site.lab)
    site.client.label("car-1", {"fleet": release.name})
    release.deploy(to=f"fleet={release.name}")
    site.cars[0].answer(release.name)
    until(lambda: site.client.status(release.name).rollout.state == "done")
    joiner = device(site, "joiner", runtimes=("onnxruntime", "openvino"), fleet=release.name)
    plain = device(site, "plain", fleet=release.name)
    plain.answer(release.name)
    held = site.standing(release.name, "joiner")
    assert (held.reason, held.settled) == ('held by the bench "adas": variant "tuned" was never benched', True)
    assert joiner.order(release.name) is None
    release.bench(site.lab, variant="tuned")
    assert joiner.answer(release.name).variants == ("portable", "tuned")


def test_a_failure_pauses_a_rollout_which_resumes_only_after_a_pass(site, release):
    release.bench(site.lab)
    status = release.deploy(policy=Policy(waves="1,100%"))
    first, second = (site.cars[place] for place in sorted((0, 1), key=lambda place: status.devices[place].wave))
    release.bench(site.lab, False)
    first.answer(release.name)
    with pytest.raises(Conflict, match="failed a later run"):
        site.client.steer(release.name, "resume")
    release.bench(site.lab)
    assert (site.client.status(release.name).rollout.state, second.order(release.name)) == ("paused", None)
    site.client.steer(release.name, "resume")
    second.answer(release.name)


def test_runs_keep_to_roles_and_scopes_and_a_pass_in_the_lab_counts_on_the_road(site, release):
    lab, road, viewer = (
        Client(token=site.client.create_token(role, name=name, scope=scope).token)
        for role, name, scope in (
            ("operator", "ci", "zone=lab"),
            ("operator", "ops", "zone=road"),
            ("viewer", "v", None),
        )
    )
    with pytest.raises(Forbidden):
        release.bench(site.lab, client=viewer)
    with pytest.raises(NotFound, match="there is no device"):
        release.bench(site.lab, client=road)
    with pytest.raises(NotFound, match='has no variant "portabel"; did you mean "portable"'):
        release.bench(site.lab, variant="portabel")
    release.bench(site.lab, client=lab)
    assert [(one.by, one.device, one.passed) for one in viewer.benches(release.name)] == [("ci", "lab", True)]
    assert road.benches(release.name) == []
    assert road.deploy(release.reference, to="all", require_bench="adas", dry_run=True).refusal is None
    entry = [one for one in site.client.audit() if one.caller == "ci"][-1]
    assert (entry.action, entry.details) == ("POST /v1/benches", "suite=adas passed=True")


def test_only_a_named_variant_needs_a_pass_and_a_pin_and_an_abort_keep_the_one_that_was_reached(site, release):
    both = device(site, "both", runtimes=("onnxruntime", "openvino"))
    release.bench(site.lab)
    release.bench(site.lab, False, variant="tuned")
    assert 'variant "tuned" failed' in release.refusal(to="both")
    release.deploy(to="both", variant="portable")
    order = both.answer(release.name)
    assert (order.variants, NAMED_VARIANTS in order.requires) == (("portable",), True)
    until(lambda: site.client.status(release.name).rollout.state == "done")

    release.deploy(to="both", require_bench="", variant="tuned")
    tried = until(lambda: both.order(release.name) != order and both.order(release.name))
    site.client.steer(release.name, "abort")
    undone = both.answer(release.name, after=tried)
    site.client.pin("both", release.name)
    assert [one.variants for one in (tried, undone, both.answer(release.name, after=undone))] == [
        ("tuned",),
        ("portable",),
        ("portable",),
    ]
