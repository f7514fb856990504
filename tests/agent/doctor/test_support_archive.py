import io
import zipfile

import pytest

from edgeward.monitoring.diagnostics import save_support, with_files
from edgeward_agent.doctor import support_archive
from edgeward_agent.store.folder import StateFolder
from edgeward_agent.store.state import AgentState
from edgeward_protocol.errors import Conflict, EdgewardError
from edgeward_protocol.mqtt.sources import Source, SourceSettings
from edgeward_protocol.wire import encode
from tests.fleet.site import run


def test_part_that_fails_leaves_a_note_on_a_board_whose_clock_says_1970(tmp_path, monkeypatch):
    def broken(*_):
        raise OSError("cannot open rtsp://a:hunter2@cam/")

    epoch = support_archive.time.gmtime(0)
    monkeypatch.setattr(support_archive, "gather_facts", broken)
    monkeypatch.setattr(support_archive.time, "gmtime", lambda *_: epoch)
    made = zipfile.ZipFile(io.BytesIO(support_archive.support_archive(StateFolder(tmp_path), tmp_path)))
    assert made.read("doctor-failed.txt") == b"OSError: cannot open rtsp://a:***@cam/\n"
    assert {"state.json", "logs.txt"} < set(made.namelist())


def test_secret_of_a_sub_stream_stays_out(tmp_path):
    folder, settings = StateFolder(tmp_path), SourceSettings(sub_stream="/sub?k=hunter2")
    source = Source(name="a", workload="w", url="rtsp://cam/main", settings=settings)
    folder.state.write_bytes(encode(AgentState(sources=(source,))))
    assert '"/sub?k=***"' in dict(support_archive._state(folder))["state.json"]


def test_a_file_of_another_kind_is_refused_before_the_device_is_asked(tmp_path):
    (tmp_path / "fleet.toml").write_text("device = []")
    with pytest.raises(Conflict, match="is not a support archive"):
        save_support(None, "cam", tmp_path / "fleet.toml")
    refused = run("edgeward_agent", "support", tmp_path / "fleet.toml", "--state", tmp_path, status=2)
    assert "is not a support archive" in refused.stderr
    assert (tmp_path / "fleet.toml").read_text() == "device = []"


@pytest.mark.parametrize("name", ["../x", "/x", "a\\b", ".profile"])
def test_archive_with_a_path_in_it_is_not_saved(name):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as made:
        made.writestr(name, "")
    with pytest.raises(EdgewardError, match="not saved"):
        with_files(data.getvalue(), {}, "cam")
