import io
import zipfile

import pytest

from edgeward.operations.support import with_files
from edgeward_agent.doctor import archive
from edgeward_agent.store.folder import StateFolder
from edgeward_protocol.errors import EdgewardError


def test_part_that_fails_leaves_a_note_on_a_board_whose_clock_says_1970(tmp_path, monkeypatch):
    def broken(*_):
        raise OSError("cannot open rtsp://a:hunter2@cam/")

    epoch = archive.time.gmtime(0)
    monkeypatch.setattr(archive, "gather", broken)
    monkeypatch.setattr(archive.time, "gmtime", lambda *_: epoch)
    made = zipfile.ZipFile(io.BytesIO(archive.support_archive(StateFolder(tmp_path), tmp_path)))
    assert made.read("doctor-failed.txt") == b"OSError: cannot open rtsp://a:***@cam/\n"
    assert {"state.json", "logs.txt"} < set(made.namelist())


@pytest.mark.parametrize("name", ["../x", "/x", "a\\b", ".profile"])
def test_archive_with_a_path_in_it_is_not_saved(name):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as made:
        made.writestr(name, "")
    with pytest.raises(EdgewardError, match="not saved"):
        with_files(data.getvalue(), {}, "cam")
