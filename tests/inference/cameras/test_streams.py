"""Cameras, through a real RTSP server."""

import io
from itertools import count
from urllib.parse import quote

import av
import pytest
from PIL import Image

from edgeward_bundles.reference_frames.files import SUFFIX, read_frame_file
from edgeward_protocol.mqtt.pictures import FetchedEvidence, FetchEvidence, Snapped, Snapshot
from edgeward_protocol.mqtt.sources import Zone
from edgeward_protocol.wire import encode
from edgeward_system.resources import usable_cores
from tests.fleet.site import until
from tests.inference.cameras.harness import source
from tests.inference.cameras.rtsp import RtspServer, needs_mediamtx

pytestmark = [pytest.mark.slow, needs_mediamtx]

# The server cannot read a colon in a password: test_parts.py checks that on the wire.
PASSWORDS = {"plain": "word", "odd": "Xy@ZqWv/Uk%Tj# Sh", "percent": "Xy%41Zq"}


@pytest.fixture
def server(tmp_path):
    server = RtspServer(tmp_path, PASSWORDS)
    yield server
    server.stop()


def sees(stage, colour, size=(96, 64)):
    until(lambda: [(one.results[0].label, one.size) for one in stage.seen[-1:]] == [(colour, size)])


def test_odd_passwords_connect_as_typed_or_encoded_and_show_nowhere(stage, server, closed_port):
    odd = PASSWORDS["odd"]
    good = {
        "typed": f"odd:{odd}",
        "encoded": f"odd:{quote(odd, safe='')}",
        "percent": f"percent:{PASSWORDS['percent']}",
    }
    urls = {name: server.url(credentials) for name, credentials in good.items()}
    urls |= {"wrong": server.url(f"plain:{odd}"), "closed": f"RTSP://odd:{odd}@127.0.0.1:{closed_port}/live"}
    with server.camera("red"):
        stage.run(*(source(url, name=name) for name, url in urls.items()))
        until(lambda: {one.source for one in stage.seen} == set(good))
        assert "refused the user name or the password" in stage.reaches("down", "wrong").reason
        assert "refused" in stage.reaches("down", "closed").reason
    assert stage.reports["typed"].url == server.url("odd:***")
    shown = [stage.all_reports, stage.process.cmdline()[1:3], stage.process.cmdline()[4:]]
    stage.pipeline.stop()
    text = encode([shown, stage.pipeline.failure()]).decode()
    assert [part for part in ("Xy", "Zq", "Wv", "Uk", "Tj", "Sh") if part in text] == []


def test_stream_that_is_absent_changes_size_stalls_and_drops_recovers(stage, server):
    stage.run(source(server.url("plain:word")))
    assert "no stream at this path" in stage.reaches("down").reason
    with server.camera("red") as camera:
        sees(stage, "red")
        camera.size = (160, 120)
        sees(stage, "red", (160, 120))
        until(lambda: stage.reports["camera"].size == (160, 120))
        camera.colour = None
        assert stage.reaches("down").reason == "the camera sends nothing"
        assert stage.fetch(Snapshot(), Snapped)[0].stale.endswith(
            "s old, and the source is down: the camera sends nothing"
        )
        camera.colour = "green"
        sees(stage, "green", (160, 120))
        stage.reaches("running")
        assert stage.fetch(Snapshot(), Snapped)[0].stale == ""
        server.stop()
        stage.reaches("down")
    server.start()
    with server.camera("blue"):
        sees(stage, "blue")
    numbers = [one.frame for one in stage.seen]
    assert numbers == sorted(set(numbers))
    assert stage.counts["reconnects"] >= 2


def test_models_share_one_connection_and_the_newest_frame_wins_after_a_pause(stage, server):
    url, in_flight = server.url("plain:word"), usable_cores() + 3
    with server.camera("red"):
        stage.run(source(url))
        until(lambda: stage.seen)
        stage.run(source(url), source(url, "halves", "second"))
        until(lambda: any(one.source == "second" for one in stage.seen))
        stage.run(source(url))
        stage.pause()
        dropped = stage.counts["dropped"]
        until(lambda: stage.counts["dropped"] > dropped + 40)
        before = len(stage.seen)
        stage.open.set()
        until(lambda: len(stage.seen) > before + 2 * in_flight)
    numbers = [one.frame for one in stage.seen[before - 1 :] if one.source == "camera"]
    assert numbers[in_flight] - numbers[0] > 30
    assert server.log.read_text().count("is reading from path") == 1


def test_model_sees_the_sub_stream_and_evidence_is_of_the_main_stream_while_that_shows_the_same(stage, server):
    def evidence(name, kind="picture"):
        """A zone with a new name is entered by what the model always finds."""
        zone = Zone(name=name, points=((0, 0), (1, 0), (1, 1), (0, 1)))
        stage.run(source(server.url("plain:word"), "halves", sub_stream="/small", zones=(zone,), evidence="clip"))
        event = until(lambda: [one for one in stage.records if getattr(one, "zone", "") == name])[0]
        return stage.fetch(FetchEvidence(event=event.id, kind=kind), FetchedEvidence, "halves")[1]

    def size_of(name):
        return Image.open(io.BytesIO(evidence(name))).size

    names = (f"zone{number}" for number in count())
    with server.camera("red", path="small"):
        assert size_of(next(names)) == (96, 64)
        until(lambda: "main stream is down: the camera has no stream at this path" in stage.reports["camera"].reason)
        with server.camera("red", (320, 180)) as main:
            until(lambda: size_of(next(names)) == (320, 180))
            with av.open(io.BytesIO(evidence(next(names), "clip"))) as clip:
                assert next(clip.decode(video=0)).width == 320
            main.colour = "blue"
            until(lambda: size_of(next(names)) == (96, 64))
            assert until(lambda: stage.reports["camera"].fps) > 5
            assert (stage.reports["camera"].reason, stage.reports["camera"].size) == ("", (96, 64))
    assert {one.size for one in stage.seen} == {(96, 64)}
    stored = [read_frame_file(path)[0].frame for path in stage.host.folder.pipeline.glob(f"evidence/*/*/*{SUFFIX}")]
    assert {(one.size, one.results[0].box) for one in stored} == {
        ((96, 64), (0, 0, 48, 64)),
        ((320, 180), (0, 0, 160, 180)),
    }
