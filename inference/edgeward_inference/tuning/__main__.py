"""The tuner process, `python -m edgeward_inference.tuning FOLDER`. It reads one job, and ends with its input."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from msgspec.structs import replace

from edgeward_inference.pipeline.model_client import ModelClient
from edgeward_inference.pipeline.ring_buffer import RingBuffer
from edgeward_inference.serving.pipes import take_input, take_output
from edgeward_inference.tuning.footage import Footage, record, video_file
from edgeward_inference.tuning.search import Search
from edgeward_protocol.errors import EdgewardError, Failure
from edgeward_protocol.serving.frames import read_frame
from edgeward_protocol.serving.tuning import DEFAULT_SECONDS, MAX_SECONDS, TuningJob, TuningProgress
from edgeward_protocol.source_urls import SourceKind, is_encrypted, kind_of, sub_stream_url
from edgeward_protocol.wire import decode
from edgeward_system.pipe_rpc import PipeRpc
from edgeward_system.priority import lower_priority

HEARTBEAT_S = 10.0


def gather_footage(job: TuningJob, folder: Path, report: Callable[[str], None]) -> dict[bool, Footage]:
    """Open the job's file, or else record its camera's streams at the same time. The sub-stream's key is True."""
    source, seconds = job.source, job.request.seconds
    if job.request.footage or kind_of(source.url) is SourceKind.PATH:
        return {False: video_file(job.request.footage or source.url, seconds or MAX_SECONDS)}
    seconds, certificate = seconds or DEFAULT_SECONDS, source.settings.certificate if is_encrypted(source.url) else None
    report(f"recording {seconds:g} s of the camera")

    def record_stream(name: str, url: str) -> Footage:
        try:
            return record(url, certificate, seconds, folder, name)
        except EdgewardError as error:
            raise type(error)(f"cannot record the {name}: {error}") from None

    # Without a `with`, so that an error in one stream does not wait for the other's recording.
    pool, sub_url = ThreadPoolExecutor(), sub_stream_url(source)
    recordings = {pool.submit(record_stream, "camera", source.url): False}
    if sub_url:
        recordings[pool.submit(record_stream, "sub-stream", sub_url)] = True
    return {recordings[one]: one.result() for one in as_completed(recordings)}


def tune(job: TuningJob, agent: PipeRpc, folder: Path) -> TuningProgress:
    last_step, due_s = "", 0.0

    def report(step: str) -> None:
        nonlocal last_step, due_s
        if step != last_step or time.monotonic() > due_s:
            last_step, due_s = step, time.monotonic() + HEARTBEAT_S
            agent.notify(TuningProgress(step=step))

    try:
        footages = gather_footage(job, folder, report)
        lower_priority(os.getpid())
        search = Search(job, footages, lambda variant: ModelClient(variant, agent), RingBuffer(1, folder), report)
        return TuningProgress(result=replace(search.run(), is_file=kind_of(job.source.url) is SourceKind.PATH))
    except EdgewardError as error:
        return TuningProgress(failure=Failure.of(error))
    except Exception as error:  # its text may hold the URL
        traceback.print_tb(error.__traceback__)
        cause = getattr(error, "strerror", None) or type(error).__name__
        return TuningProgress(failure=Failure.of(EdgewardError(f"the tuning failed: {cause}")))


def main() -> None:
    requests, agent = take_input(), PipeRpc(take_output(), lambda *_: None, lambda message: (message, b""))
    job = decode(read_frame(requests)[0], TuningJob, "the job")

    def listen() -> None:
        agent.listen(requests)
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    agent.notify(tune(job, agent, Path(sys.argv[1])))
    os._exit(0)


if __name__ == "__main__":
    main()
