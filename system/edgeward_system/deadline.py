"""The one way to call another program: with a deadline, and with its last words in the error."""

import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from edgeward_protocol.errors import EdgewardError

KILL_GRACE_S = 5.0


class DeadlineExceeded(EdgewardError):
    """`stuck` says that the process outlived its kill, as one does inside a hung driver."""

    def __init__(self, message: str, *, stuck: bool = False) -> None:
        super().__init__(message)
        self.stuck = stuck


@dataclass(frozen=True)
class Finished:
    status: int
    output: bytes
    errors: bytes

    @property
    def last_lines(self) -> str:
        return last_lines(self.output + b"\n" + self.errors)


def last_lines(output: bytes, count: int = 6) -> str:
    lines = [line.strip() for line in output[-4000:].decode(errors="replace").splitlines()]
    return " | ".join([line for line in lines if line][-count:])


def run_with_deadline(
    command: Sequence[str | Path],
    *,
    seconds: float,
    given: bytes = b"",
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
) -> Finished:
    """Returns whatever the exit status: vendor tools fail with status 0 too, so the caller judges."""
    name = Path(command[0]).name
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, cwd=folder)
    except OSError as error:
        raise EdgewardError(f"cannot start {command[0]}: {error.strerror}") from None
    try:
        output, errors = process.communicate(given, timeout=seconds)
    except subprocess.TimeoutExpired as expired:
        said = last_lines((expired.output or b"") + b"\n" + (expired.stderr or b""))
        message = f"{name} did not finish in {seconds:g} s" + (f": {said}" if said else "")
        raise DeadlineExceeded(message, stuck=not kill(process)) from None
    finally:
        if process.poll() is None:
            process.kill()
        for stream in (process.stdin, process.stdout, process.stderr):
            with suppress(OSError):
                assert stream is not None
                stream.close()
    return Finished(process.returncode, output, errors)


def kill(process: "subprocess.Popen[bytes]") -> bool:
    """Whether the process is gone."""
    process.kill()
    with suppress(subprocess.TimeoutExpired):
        process.wait(KILL_GRACE_S)
    return process.returncode is not None
