"""Gathers what devices have reported for an estimate of their capacity, from the cache of the fleet.

What a device has not measured itself is taken from its other cameras, or from devices with the same hardware.
"""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from msgspec.structs import replace
from sqlalchemy.orm import Session

from edgeward_bundles.manifest import Manifest, Variant
from edgeward_bundles.matching import provider_of
from edgeward_controller.domain.bundles.compatibility import VariantMatcher, variant_matcher
from edgeward_controller.domain.capacity.estimate import (
    Cost,
    Feed,
    ModelCost,
    StreamCost,
    estimate_capacity,
    is_measured,
    model_cost,
    unmeasured,
)
from edgeward_controller.domain.sources.serializers import sources_to_send
from edgeward_controller.store.device_cache import view_of
from edgeward_controller.store.tables import BundleRow, DeviceRow, WorkloadRow
from edgeward_protocol.api.capacity import Capacity
from edgeward_protocol.api.deployments import Status
from edgeward_protocol.api.sources import SourceStatus
from edgeward_protocol.mqtt.reported import Serving
from edgeward_protocol.mqtt.sources import Source, SourceReport
from edgeward_protocol.source_urls import SourceKind, kind_of, protocol_of

_NO_STREAM = StreamCost(None, unmeasured("no such camera has been measured on this hardware yet"))


class _Timing(NamedTuple):
    """What one device measured of one variant."""

    model: Hashable
    cost: ModelCost


def with_capacity(db: Session, sources: Sequence[SourceStatus]) -> list[SourceStatus]:
    """Return sources, each with the estimate for its device."""
    found = CapacityEstimator(db).by_name({one.device for one in sources if one.device})
    return [replace(one, capacity=found.get(one.device or "")) for one in sources]


def preview_with_capacity(db: Session, preview: Status, candidate: VariantMatcher) -> Status:
    """Return a dry run, with an estimate for each device that would take the version."""
    found = CapacityEstimator(db, candidate).by_name({one.name for one in preview.devices})
    return replace(preview, devices=tuple(replace(one, capacity=found.get(one.name)) for one in preview.devices))


class CapacityEstimator:
    """Estimates for one request. It queries once for each version that it meets, and never for a device."""

    def __init__(self, db: Session, candidate: VariantMatcher | None = None) -> None:
        """With a `candidate`, that version takes the place of its workload's."""
        self._db, self._candidate = db, candidate
        self._devices = [one.row for one in view_of(db).in_service]
        self._matcher = cache(self._read_matcher)
        self._usual_stream = cache(self._find_usual_stream)
        self._usual_timings = cache(self._find_usual_timings)
        self._is_live = cache(lambda url: bool(protocol_of(url)) or kind_of(url) is SourceKind.V4L2)

    def by_name(self, names: Container[str]) -> dict[str, Capacity]:
        return {one.name: found for one in self._devices if one.name in names and (found := self.of(one))}

    def of(self, device: DeviceRow) -> Capacity | None:
        """Return the estimate, or None if there is no live camera to carry. A file waits for its model."""
        sources = [one for one in sources_to_send(device) or () if self._is_live(one.url)]
        if not sources or (self._candidate and not self._takes_candidate(device, sources)):
            return None
        measured = list(_measured_streams(device))
        models = {name: self._model(device, name) for name in {one.workload for one in sources}}
        feeds = []
        for source in sources:
            first = _first_of_chain(source, sources)
            cost, cameras = models[source.workload]
            feeds.append(
                Feed(
                    url=f"{first.url} {first.settings.sub_stream}",
                    stream=self._stream(device, first, measured),
                    settings=source.settings,
                    model=None if source.name in cameras[1:] else cost,
                    can_have_sub_stream=first.settings.sub_stream is None and bool(protocol_of(first.url)),
                    parent_max_fps=first.settings.max_fps,
                )
            )
        return estimate_capacity(device.name, _cores(device), feeds, simulated=device.capabilities.simulated)

    def _takes_candidate(self, device: DeviceRow, sources: Sequence[Source]) -> bool:
        assert self._candidate
        name = self._candidate.manifest.name
        workload = device.workload(name)
        is_pinned = workload is not None and workload.pin is not None
        return (
            any(one.workload == name for one in sources)
            and not is_pinned
            and bool(self._candidate.fit(device).variants)
        )

    def _stream(self, device: DeviceRow, source: Source, measured: Sequence[tuple[Source, SourceReport]]) -> StreamCost:
        path = source.settings.sub_stream
        for other, report in measured:
            if (other.url, other.settings.sub_stream) == (source.url, path):
                return _stream_cost(report)

        def like(*, is_sub: bool) -> StreamCost | None:
            own = [report for other, report in measured if bool(other.settings.sub_stream) == is_sub]
            return _typical_stream(own, "its other cameras") or self._usual_stream(_hardware(device), is_sub)

        if found := like(is_sub=bool(path)):
            return found
        if path and (main := like(is_sub=False)):
            return StreamCost(main.fps, Cost(0, main.decoding.most, "no sub-stream has been measured yet"))
        return _NO_STREAM

    def _find_usual_stream(self, hardware: Hashable, is_sub: bool) -> StreamCost | None:
        reports = [
            report
            for device in self._by_hardware[hardware]
            for source, report in _measured_streams(device)
            if bool(source.settings.sub_stream) == is_sub
        ]
        return _typical_stream(reports, "those of devices with the same hardware")

    def _model(self, device: DeviceRow, name: str) -> tuple[ModelCost, Sequence[str]]:
        """Return the cost of a workload's model, and the cameras that it takes together, if it takes several."""
        workload = device.workload(name)
        present = self._matcher(workload and (workload.serving or workload.target))
        wanted = self._candidate if self._candidate and self._candidate.manifest.name == name else present
        if wanted is None:
            return ModelCost(unmeasured(f'"{name}" is not deployed to it')), ()
        manifest = wanted.manifest
        cameras = manifest.task.camera_names if manifest.task else ()
        if cost := self._timed_cost(device, workload, wanted):
            return cost, cameras
        doubt = f"no such device reports a timing of {name}:{manifest.version}: deploy it to one first"
        if present and (old := self._timed_cost(device, workload, present)):
            assumption = f"{name}:{manifest.version} costs no less than version {present.manifest.version}"
            processor = Cost(old.processor.least, math.inf, doubt)
            accelerator = old.accelerator and Cost(old.accelerator.least, math.inf, doubt)
            return ModelCost(processor, accelerator, old.provider, assumption), cameras
        return ModelCost(unmeasured(doubt)), cameras

    def _timed_cost(self, device: DeviceRow, workload: WorkloadRow | None, wanted: VariantMatcher) -> ModelCost | None:
        """Return the cost of a version, from this device or its like. Another version with the same model will do."""
        manifest = wanted.manifest
        models = set(map(_model_of, manifest.variants))
        for own in self._timings(device, workload) if workload else ():
            if own.model in models:
                return own.cost
        usual, fitting = self._usual_timings(_hardware(device)), wanted.fit(device).variants
        costs = {
            one.name: cost for one in manifest.variants if one.name in fitting and (cost := usual.get(_model_of(one)))
        }
        if not costs:
            return None
        name = min(costs, key=lambda one: _duration(costs[one]))
        return costs[name]._replace(
            assumption=f'variant "{name}" of {manifest.name} runs as on the same hardware elsewhere'
        )

    def _find_usual_timings(self, hardware: Hashable) -> dict[Hashable, ModelCost]:
        """Return the median cost of each model that such devices have timed."""
        costs = defaultdict[Hashable, list[ModelCost]](list)
        for device in self._by_hardware[hardware]:
            for timing in (timing for one in device.workloads for timing in self._timings(device, one)):
                costs[timing.model].append(timing.cost)
        return {model: sorted(own, key=_duration)[len(own) // 2] for model, own in costs.items()}

    def _timings(self, device: DeviceRow, workload: WorkloadRow) -> Iterator[_Timing]:
        """Yield the timing of each variant of the serving version that passed its proof, the serving one first."""
        if (serving := _serving(workload)) is None:
            return
        matcher = self._matcher(serving.manifest)
        for proof in sorted(serving.proofs, key=lambda one: one.variant != serving.variant):
            if not (proof.passed and matcher and (variant := _variant(matcher.manifest, proof.variant))):
                continue
            dpu = device.capabilities.dpu if provider_of(variant) == "dpu" else None
            cost = model_cost(
                proof,
                [one for one in serving.trials if one.variant == proof.variant],
                provider_of(variant),
                cores=_cores(device) or 1,
                accelerator_cores=max(1, (dpu and dpu.cores) or 1),
            )
            if cost:
                yield _Timing(_model_of(variant), cost)

    def _read_matcher(self, digest: str | None) -> VariantMatcher | None:
        bundle = self._db.get(BundleRow, digest) if digest else None
        return variant_matcher(bundle.envelope.payload) if bundle else None

    @cached_property
    def _by_hardware(self) -> dict[Hashable, list[DeviceRow]]:
        groups = defaultdict[Hashable, list[DeviceRow]](list)
        for device in self._devices:
            groups[_hardware(device)].append(device)
        return groups


def _serving(workload: WorkloadRow) -> Serving | None:
    """Return the serving version with its proofs and trials. The report's own are of the latest attempt."""
    report = workload.report
    if report and report.serving and not report.serving.proofs and report.serving.manifest == report.manifest:
        return replace(report.serving, proofs=report.proofs, trials=report.trials)
    return report.serving if report else None


def _hardware(device: DeviceRow) -> Hashable:
    has = device.capabilities
    return has.kind, has.simulated, has.board, has.cpu.model, has.cpu.cores, *(one.name for one in has.gpus)


def _cores(device: DeviceRow) -> int | None:
    """Return the cores that the agent may use. Autotune tries them all, which shows it if a container has fewer."""
    cores = device.capabilities.cpu.cores
    if cores is None or not is_measured(cores):
        return None
    tried = (trial.threads or 0 for one in filter(None, map(_serving, device.workloads)) for trial in one.trials)
    return min(cores, max(tried, default=0) or cores)


def _variant(manifest: Manifest, name: str) -> Variant | None:
    return next((one for one in manifest.variants if one.name == name), None)


def _model_of(variant: Variant) -> Hashable:
    return variant.runtime, variant.provider, *(one.digest for one in variant.files)


def _duration(cost: ModelCost) -> float:
    return cost.processor.most + (cost.accelerator.most if cost.accelerator else 0)


def _first_of_chain(source: Source, sources: Sequence[Source]) -> Source:
    """Return the source whose frames this one sees: itself, unless it runs on crops."""
    for _ in sources:
        if (crops := source.settings.crops) is None:
            break
        source = next((one for one in sources if (one.workload, one.url) == (crops.workload, source.url)), source)
    return source


def _measured_streams(device: DeviceRow) -> Iterator[tuple[Source, SourceReport]]:
    reports = {(one.workload, one.name): one for one in device.source_reports or ()}
    for source in device.sources or ():
        report = reports.get((source.workload, source.name))
        if report and is_measured(report.fps) and is_measured(report.decode_ms) and not source.settings.crops:
            yield source, report


def _stream_cost(report: SourceReport, assumption: str = "") -> StreamCost:
    decoding_ms = _decoding_ms(report)
    return StreamCost(report.fps, Cost(decoding_ms, decoding_ms), assumption)


def _decoding_ms(report: SourceReport) -> float:
    return (report.fps or 0) * (report.decode_ms or 0)


def _typical_stream(reports: Iterable[SourceReport], whose: str) -> StreamCost | None:
    """Return the median of these streams, for one that has not been measured."""
    if not (ordered := sorted(reports, key=_decoding_ms)):
        return None
    middle = ordered[len(ordered) // 2]
    size = "{}x{} at ".format(*middle.size) if middle.size else ""
    return _stream_cost(
        middle, f"a stream that is not measured yet is like {whose}: {size}{middle.fps:g} frames a second"
    )
