"""One worker process, asked one thing at a time but for frames."""

import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, TypeVar

from msgspec import Struct

from edgeward_agent.logs.handler import lines_of, log_child_output
from edgeward_agent.probes.worker_command import worker_command
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.serving.frames import pack_frame, read_frame
from edgeward_protocol.serving.worker import WORKER_MODULE, Failed, Look, WorkerReply
from edgeward_protocol.wire import decode
from edgeward_system.deadline import kill, last_lines

T = TypeVar("T")

EXIT_GRACE_S = 2.0
_SLICE_S = 0.5
_SMALLEST_PIPE = 4096
_WIDE_PIPE = 512 * 1024
"""Linux gives one user 64 MB of pipes in all."""


def _widen(pipe: IO[bytes]) -> int:
    """Enlarge a pipe and return its size. A picture that fits goes in one write, with no turn-taking."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            return fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _WIDE_PIPE)
    return _SMALLEST_PIPE


def _processor_ticks(pid: int) -> int | None:
    """Return the user and system time of a process and its sandboxes, or None on a system that does not tell."""
    if sys.platform == "win32":
        from edgeward_agent.probes.windows import processor_ticks

        return processor_ticks(pid)
    try:
        own = sum(map(int, Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[11:13]))
        children = [child for listing in Path(f"/proc/{pid}/task").glob("*/children") for child in _words(listing)]
        return own + sum(_processor_ticks(int(child)) or 0 for child in children)
    except OSError:
        return None


def _words(path: Path) -> list[bytes]:
    with suppress(OSError):
        return path.read_bytes().split()
    return []


class WorkerLost(EdgewardError):
    """The worker crashed or hung with this request."""


class WorkerGone(WorkerLost):
    """The worker had ended before the request was sent, so another may take it."""


class Worker:
    """A child process that runs one model. It takes one request at a time, except for frames."""

    def __init__(self, python: Path, environment: Mapping[str, str]) -> None:
        pipe = subprocess.PIPE
        try:
            self._process = subprocess.Popen(
                worker_command(python, WORKER_MODULE), stdin=pipe, stdout=pipe, stderr=pipe, env=environment
            )
        except OSError as error:
            raise EdgewardError(f"cannot start a worker with {python}: {error.strerror}") from None
        assert self._process.stdin is not None
        self._pipe_bytes = _widen(self._process.stdin)
        self.workload: str | None = None
        """Whose its log lines are."""
        self._request_lock = threading.Lock()
        self._ended, self._hang = False, ""
        self._stderr_tail: deque[bytes] = deque(maxlen=20)
        # Threads do the reading and writing, so that a deadline holds even when the worker takes no bytes.
        self._requests: SimpleQueue[bytes | None] = SimpleQueue()
        self._waiting: deque[SimpleQueue[tuple[bytes, bytes] | None]] = deque()
        self._changed = threading.Condition()
        self._output_closed = False
        self._stderr_reader = threading.Thread(target=self._read_stderr, daemon=True)
        for thread in (
            self._stderr_reader,
            *(threading.Thread(target=job, daemon=True) for job in (self._write, self._read)),
        ):
            thread.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def was_stopped(self) -> bool:
        return self._ended

    def ask(
        self, request: Struct, kind: type[T], *, seconds: float, payload: bytes = b"", stall_s: float | None = None
    ) -> tuple[T, bytes]:
        """Send a request, and return the answer with its payload.

        Raises:
            WorkerLost: The worker ended, took over `seconds` for this request, or used no processor time for `stall_s`.
        """
        frame = pack_frame(request, payload)
        answers: SimpleQueue[tuple[bytes, bytes] | None] = SimpleQueue()
        with nullcontext() if isinstance(request, Look) else self._request_lock:
            with self._changed:
                if is_sent := self.is_alive and not (self._ended or self._output_closed):
                    self._waiting.append(answers)
                    self._send(frame)
            if not is_sent:
                raise WorkerGone(self._describe_exit())
            received = self._receive(answers, type(request).__name__.lower(), seconds, stall_s or seconds)
            if received is None:
                self._ended = True
                raise WorkerLost(self._describe_exit())
        answer = decode(received[0], WorkerReply, "the worker's answer")
        if isinstance(answer, Failed):
            raise answer.failure.error()
        assert isinstance(answer, kind)
        return answer, received[1]

    def retire(self) -> None:
        """Stop the worker after the requests in hand, each of which has a deadline."""
        with self._changed:
            self._ended = True
            self._changed.wait_for(lambda: not self._waiting)
            self._requests.put(None)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_GRACE_S)
        self.kill()

    def kill(self) -> None:
        """Kill the worker. A process inside a hung driver outlives this: see `is_alive`."""
        self._ended = True
        self._requests.put(None)
        kill(self._process)
        self._fail_pending()

    def _receive(
        self, answers: SimpleQueue[tuple[bytes, bytes] | None], step: str, seconds: float, stall_s: float
    ) -> tuple[bytes, bytes] | None:
        """Wait for an answer. Time counts in slices, so neither a suspended machine nor an earlier request counts."""
        slice_s, waited_s, stalled_s, ticks = min(seconds, _SLICE_S), 0.0, 0.0, None
        while waited_s < seconds and stalled_s < stall_s:
            with suppress(Empty):
                return answers.get(timeout=slice_s)
            with self._changed:
                is_first = bool(self._waiting) and self._waiting[0] is answers
            before, ticks = ticks, _processor_ticks(self._process.pid)
            waited_s += slice_s * is_first
            stalled_s = stalled_s + slice_s if is_first and ticks is not None and ticks == before else 0.0
        took_s = seconds if waited_s >= seconds else stall_s
        # The kill wakes every other request, and each must give this cause and not the signal.
        self._hang = f'the worker hung: "{step}" took over {took_s:g} s'
        self.kill()
        raise WorkerLost(self._describe_exit())

    def _send(self, frame: bytes) -> None:
        """Write a frame, directly if it is short and the pipe is empty, and otherwise through the writing thread."""
        assert self._process.stdin is not None
        if len(self._waiting) == 1 and len(frame) <= self._pipe_bytes:
            with suppress(OSError, ValueError):  # the worker has ended, which the reading thread reports
                self._process.stdin.write(frame)
                self._process.stdin.flush()
        else:
            self._requests.put(frame)

    def _fail_pending(self) -> None:
        with self._changed:
            self._output_closed = True
            while self._waiting:
                self._waiting.popleft().put(None)
            self._changed.notify_all()

    def _deliver(self, answer: tuple[bytes, bytes]) -> None:
        with self._changed:
            if self._waiting:
                self._waiting.popleft().put(answer)
            self._changed.notify_all()

    def _describe_exit(self) -> str:
        if self._hang:
            return self._hang + self._stderr_suffix()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_GRACE_S)
        self._stderr_reader.join(0.2)
        status = self._process.returncode
        if status is None:
            return f"the worker broke off its answers{self._stderr_suffix()}"
        how = f"with status {status}" if status >= 0 else f"by signal {-status} ({signal.strsignal(-status)})"
        return f"the worker ended {how}{self._stderr_suffix()}"

    def _stderr_suffix(self) -> str:
        said = last_lines(b"".join(self._stderr_tail.copy()))
        return f": {said}" if said else ""

    def _write(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError), self._process.stdin as pipe:
            while (frame := self._requests.get()) is not None:
                pipe.write(frame)
                pipe.flush()
                del frame

    def _read(self) -> None:
        assert self._process.stdout is not None
        with suppress(EOFError, OSError, EdgewardError), self._process.stdout as pipe:
            while True:
                self._deliver(read_frame(pipe))
        self._fail_pending()

    def _read_stderr(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as pipe:
            for line in lines_of(pipe):
                self._stderr_tail.append(line)
                log_child_output("worker", self.workload, line)
