"""Decides what a tuning is to try, and refuses the sources whose counts it could not vouch for."""

from collections.abc import Sequence

from msgspec.structs import replace

from edgeward_bundles.task import Task
from edgeward_protocol.errors import BadInput
from edgeward_protocol.mqtt.sources import Source, find_source
from edgeward_protocol.serving.tuning import StartTuning, TuningJob
from edgeward_protocol.source_urls import SourceKind, kind_of, sub_stream_path, sub_stream_url


def plan_tuning(
    request: StartTuning,
    workload: str,
    sources: Sequence[Source],
    task: Task | None,
    version: str,
    variants: Sequence[str],
) -> TuningJob:
    """Return the job for a request, given all the device's sources and what the workload serves."""
    source = find_source(sources, workload, request.source)
    _check_tunable(source, task, request)
    sharing = [one for one in sources if one.url == source.url and one != source]
    cropping = [one.workload for one in sharing if one.settings.crops and one.settings.crops.workload == workload]
    notes = [f'"{name}" runs on this source\'s crops, and its results were not checked' for name in cropping]
    if others := [one.workload for one in sharing if not one.settings.crops]:
        notes.append(f'"{others[0]}" watches this camera too, and decoding gets cheaper only once both are tuned')
    uses_sub_stream = sub_stream_url(source) is not None
    if request.sub_stream:
        if request.footage:
            raise BadInput("a sub-stream is compared on a recording of both streams: leave out --footage")
        if cropping:
            raise BadInput(f'"{cropping[0]}" would get its crops from the small picture: leave out --sub-stream')
        path = sub_stream_path(request.sub_stream, source.url)
        if uses_sub_stream and path != source.settings.sub_stream:
            raise BadInput("the source has another sub-stream: first remove that with `source set --unset sub-stream`")
        source = replace(source, settings=replace(source.settings, sub_stream=path))
    elif uses_sub_stream and request.footage:
        notes.append("the footage was taken to be of the sub-stream, which stays as it is")
    elif not uses_sub_stream and kind_of(source.url) is SourceKind.STREAM and not (request.footage or cropping):
        notes.append("to try the camera's smaller stream too, give its path with --sub-stream")
    return TuningJob(
        request=request,
        source=source,
        uses_sub_stream=uses_sub_stream,
        version=version,
        variants=tuple(variants),
        notes=tuple(notes),
    )


def _check_tunable(source: Source, task: Task | None, request: StartTuning) -> None:
    if crops := source.settings.crops:
        raise BadInput(f'"{source.name}" runs on the crops of "{crops.workload}", which picks its frames: tune that')
    if task is None or not task.may_find_boxes:
        raise BadInput(f'"{source.workload}" finds no boxes, so it has no counts to compare: tune a detector')
    if task.state or task.camera_names:
        raise BadInput(f'"{source.workload}" has state or takes several cameras, and such a model cannot be tuned')
    if not (source.settings.lines or source.settings.zones):
        raise BadInput(f'"{source.name}" has no counts to compare: first give it a --line or a --zone')
    if kind_of(source.url) is SourceKind.V4L2 and not request.footage:
        raise BadInput("a local camera can be read only once at a time: give a video of it with --footage")
    if request.footage and kind_of(request.footage) is not SourceKind.PATH:
        raise BadInput("--footage takes the absolute path of a video file on the device")
