"""A real pipeline process and real workers, with the test in the agent's place."""

import os
import sys
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import psutil

from edgeward_agent.cameras.scene_spool import SceneSpool
from edgeward_agent.cameras.supervisor import PipelineProcess
from edgeward_agent.probes.video_decoding import VideoDecoding
from edgeward_agent.store.folder import StateFolder
from edgeward_agent.supervision.worker import Worker
from edgeward_protocol.mqtt.results import FrameResults
from edgeward_protocol.mqtt.scenes import SceneRecord
from edgeward_protocol.mqtt.sources import Source, SourceSettings
from edgeward_protocol.serving.calls import Inferred
from edgeward_protocol.serving.pipeline import (
    Configure,
    FetchPictures,
    Flush,
    Flushed,
    FrameProcessed,
    FrameReply,
    LinkReply,
    LinkRequest,
    SceneRecorded,
)
from edgeward_protocol.serving.worker import CloseLink, LinkAddress, Loaded, Measured, OpenLink
from edgeward_protocol.wire import decode
from tests.fleet.site import until
from tests.inference.workers import release


def source(url, workload="colours", name="camera", **settings):
    return Source(name=name, workload=workload, url=str(url), settings=SourceSettings(**settings))


def start_worker(bundle, folder):
    worker = Worker(Path(sys.executable), os.environ)
    worker.ask(release(bundle, folder), Loaded, seconds=60)
    return worker


class PipelineHarness:
    def __init__(self, folder, workers):
        self.workers = dict(workers)
        self.host = SimpleNamespace(root=folder, folder=StateFolder(folder))
        self.open = threading.Event()
        """While it is clear, the models answer nothing. `pause` clears it."""
        self.has_links = True
        self.open.set()
        self.spool, self.records = SceneSpool(folder / "harness.sqlite", "run"), []
        """Unlike the rest, scene records are kept across restarts."""
        self.start()

    def start(self):
        before = set(psutil.Process().children())
        self.pipeline = PipelineProcess(self.host, VideoDecoding(Path(sys.executable)), self._hear, self._answer)
        (self.process,) = set(psutil.Process().children()) - before
        self.reset()

    def pause(self):
        self.open.clear()
        self.close_links()

    def close_links(self):
        self.has_links = False
        for worker in self.workers.values():
            if isinstance(worker, Worker):
                worker.ask(CloseLink(), Measured, seconds=60)

    def reset(self):
        self.through_agent = 0
        self.seen, self.reports, self.counts, self.all_reports = [], {}, Counter(), []
        self.classes, self.tenths = Counter(), Counter()

    def run(self, *sources):
        self.spool.keep_checkpoints_of({f"{one.workload}+{one.name}" for one in sources})
        self.pipeline.configure(Configure(sources=sources, serving=frozenset(self.workers)), self.spool.checkpoints())
        until(lambda: self.all_reports and set(self.reports) == {one.name for one in sources})

    def reaches(self, state, name="camera"):
        return (
            until(lambda: self.pipeline.failure() or self.reports[name].state == state) is True and self.reports[name]
        )

    def play(self, *sources):
        self.run(*sources)
        for one in sources:
            assert self.reaches("ended", one.name), self.pipeline.failure()
        return self.seen

    def fetch(self, request, kind, workload="colours"):
        return self.pipeline.rpc.ask(FetchPictures(workload=workload, request=request), kind, seconds=30)

    def _hear(self, message, payload):
        if isinstance(message, FrameProcessed):
            self.seen.append(decode(payload, FrameResults, "results"))
            return
        if isinstance(message, SceneRecorded):
            records = [decode(one, SceneRecord, "a record") for one in message.records]
            self.spool.add(f"{message.workload}+{message.source}", records, payload)
            self.records += records
            return
        for sample in message.samples:
            keys = "frames", "reused", "dropped", "skipped", "still", "errors", "reconnects"
            self.counts.update({key: getattr(sample, key) for key in keys})
            self.classes.update(sample.classes)
            self.tenths += Counter(dict(enumerate(sample.confidence)))
        self.reports = {report.name: report for report in message.reports}
        self.all_reports.append(message.reports)

    def _answer(self, show):
        if isinstance(show, Flush):
            return Flushed(), b""
        if isinstance(show, LinkRequest):
            if not (self.has_links and isinstance(worker := self.workers[show.workload], Worker)):
                return LinkReply(), b""
            return LinkReply(link=worker.ask(OpenLink(), LinkAddress, seconds=60)[0], timeout_s=60), b""
        self.open.wait()
        self.through_agent += 1
        return FrameReply(answer=self.workers[show.workload].ask(show.request, Inferred, seconds=60)[0]), b""
