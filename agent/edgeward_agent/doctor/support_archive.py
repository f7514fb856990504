"""The support archive. It names what goes in, so keys, models, frames and results stay out."""

import io
import os
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgeward_agent.doctor.checks import Diagnosis, describe, diagnose
from edgeward_agent.doctor.facts import gather_facts
from edgeward_agent.doctor.network_checks import check_network
from edgeward_agent.logs.handler import without_secrets
from edgeward_agent.logs.reader import lines_after
from edgeward_agent.logs.segments import segments_in
from edgeward_agent.store.folder import StateFolder
from edgeward_agent.store.state import read_state
from edgeward_protocol import __version__
from edgeward_protocol.features import FEATURES
from edgeward_protocol.source_urls import redact_source
from edgeward_system.redaction import printable

Files = Iterator[tuple[str, str]]


def support_archive(
    folder: StateFolder, root: Path, diagnosis: Diagnosis | None = None, more: Mapping[str, str] | None = None
) -> bytes:
    """Build the zip file. A part that fails leaves a note, since this is wanted most when things are broken.

    `diagnosis` takes the place of a new one, and `more` holds further text files by name.
    """
    parts: dict[str, Callable[[], Files]] = {
        "agent": lambda: _agent(folder),
        "doctor": lambda: _doctor(folder, root, diagnosis),
        "more": lambda: ((name, without_secrets(text)) for name, text in (more or {}).items()),
        "state": lambda: _state(folder),
        "logs": lambda: _logs(folder),
    }
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:

        def add(name: str, text: str) -> None:
            # Zip knows no date before 1980, and a board with no clock starts in 1970.
            entry = zipfile.ZipInfo(name, max(time.gmtime()[:6], (1980, 1, 1, 0, 0, 0)))
            archive.writestr(entry, text.encode(errors="backslashreplace"), zipfile.ZIP_DEFLATED)

        for part, files in parts.items():
            try:
                for name, text in files():
                    add(name, text)
            except Exception as error:
                add(f"{part}-failed.txt", without_secrets(f"{type(error).__name__}: {error}\n"))
    return data.getvalue()


def _agent(folder: StateFolder) -> Files:
    about = {"version": __version__, "features": sorted(FEATURES), "clock": _stamp(time.time())}
    if folder.is_enrolled:
        member = folder.membership()
        about |= {"id": member.id, "name": member.name, "fleet": member.trust.fleet}
    yield "agent.json", _json(about)


def _doctor(folder: StateFolder, root: Path, given: Diagnosis | None) -> Files:
    diagnosis = given or diagnose(gather_facts(root, folder.path, os.environ), check_network(folder, root))
    yield "doctor.txt", "".join(f"{printable(without_secrets(line))}\n" for line in describe(diagnosis))
    yield "doctor.json", _json(diagnosis)


def _state(folder: StateFolder) -> Files:
    state = read_state(folder.state)
    state = replace(state, sources=tuple(map(redact_source, state.sources)))
    yield "state.json", _json(state)
    proofs = {
        name: {
            "serving": record.serving.proofs if record.serving else (),
            "latest_attempt": record.outcome.proofs if record.outcome else (),
        }
        for name, record in state.workloads.items()
    }
    yield "proofs.json", _json(proofs)


def _logs(folder: StateFolder) -> Files:
    lines = (line for _, line in lines_after(segments_in(folder.logs)) if line)
    text = "".join(f"{_stamp(one.time)} {one.level} {one.origin} {one.workload or '-'} {one.text}\n" for one in lines)
    yield "logs.txt", text


def _stamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _json(document: object) -> str:
    return msgspec.json.format(msgspec.json.encode(_cleaned(msgspec.to_builtins(document)))).decode() + "\n"


def _cleaned(value: object) -> object:
    if isinstance(value, dict):
        return {key: _cleaned(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_cleaned(inner) for inner in value]
    return without_secrets(value) if isinstance(value, str) else value
