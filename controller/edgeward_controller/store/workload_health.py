"""The stored sums of a version's telemetry on one device: errors, latency, temperature and detections."""

from collections.abc import Iterable
from operator import add

from msgspec import Struct, structs

from edgeward_protocol.histogram import Histogram
from edgeward_protocol.mqtt.records import Sample, WorkloadSample
from edgeward_protocol.mqtt.sources import MAX_SOURCES, SourceSample


class Detections(Struct, frozen=True, array_like=True, gc=False):
    """What a model saw in a camera's frames, in a form that adds up over time and over cameras."""

    frames: int = 0
    objects: int = 0
    score_sum: float = 0.0
    errors: int = 0
    active_s: float = 0.0
    """The length of the samples that held an object. Objects of one visit are no independent evidence; visits are."""
    seconds: float = 0.0
    unseen_frames: int = 0
    """Those that were left out, by a frame rate, a motion gate or overload."""
    unseen_objects: int = 0
    """What they would have held, if they were like the frames around them."""

    def __add__(self, other: "Detections") -> "Detections":
        return Detections(*map(add, structs.astuple(self), structs.astuple(other)))

    @property
    def camera_frames(self) -> int:
        return self.frames + self.unseen_frames

    @property
    def objects_per_frame(self) -> float | None:
        """Over all the camera's frames. A motion gate shows the model the busy ones, which would overstate it."""
        return (self.objects + self.unseen_objects) / self.camera_frames if self.frames else None

    @property
    def mean_score(self) -> float | None:
        return self.score_sum / self.objects if self.objects else None


NO_DETECTIONS = Detections()


def total(parts: Iterable[Detections]) -> Detections:
    return sum(parts, NO_DETECTIONS)


def weight_of(source: SourceSample) -> float:
    """Return for how many of a camera's frames each one with results stands.

    A motion gate leaves out the frames that show only what is parked. Unweighted, turning it on would look like a
    change in what the camera sees.
    """
    return 1 + (source.skipped + source.still + source.dropped) / source.frames if source.frames else 1.0


def detections_of(source: SourceSample, sample: Sample) -> Detections:
    """Return what one source saw in a sample. One that spans a switch mixes two versions, and counts for neither."""
    if not (source.frames or source.errors):
        return NO_DETECTIONS
    if len(sample.workloads) > 1 and len({one.version for one in sample.workloads if one.name == source.workload}) > 1:
        return NO_DETECTIONS
    objects = sum(source.confidence)
    score_sum = sum(count * (tenth + 0.5) / 10 for tenth, count in enumerate(source.confidence))
    active_s, more = sample.seconds * bool(objects), weight_of(source) - 1
    unseen = round(more * source.frames), round(more * objects)
    return Detections(source.frames, objects, score_sum, source.errors, active_s, sample.seconds, *unseen)


class WorkloadHealth(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The sums of a version's telemetry since one device took it."""

    samples: int = 0
    errors: int = 0
    latency: Histogram = Histogram()
    hottest_c: float | None = None
    cameras: dict[str, Detections] = {}
    past: dict[str, Detections] | None = None
    """What each camera saw before. It is looked up when the first sample with a camera comes."""
    is_control: bool = False
    """The device is not updated yet, and shows what cameras see meanwhile."""

    @property
    def calls(self) -> int:
        return self.errors + self.latency.count

    def after(self, own: WorkloadSample, sample: Sample) -> "WorkloadHealth":
        """Return the health with one more sample. `own` is the version's part of it."""
        cameras = dict(self.cameras)
        for source in sample.sources:
            if source.workload == own.name and (source.name in cameras or len(cameras) < MAX_SOURCES):
                cameras[source.name] = cameras.get(source.name, NO_DETECTIONS) + detections_of(source, sample)
        return structs.replace(
            self,
            samples=self.samples + 1,
            errors=self.errors + own.errors,
            latency=Histogram.merged([self.latency, own.latency]),
            hottest_c=max((c for c in (self.hottest_c, sample.readings.temperature_c) if c is not None), default=None),
            cameras=cameras,
        )
