"""A board's console."""

import re
import time
from typing import Protocol

from edgeward_protocol.errors import EdgewardError
from edgeward_system.redaction import printable

KEPT_BYTES = 1024 * 1024
_READ_S = 0.05


class Port(Protocol):
    def read(self, timeout_s: float) -> bytes:
        """What has come, or nothing once the time is up."""

    def write(self, data: bytes) -> None: ...

    def close(self) -> None: ...


class Console:
    def __init__(self, device: str, port: Port) -> None:
        self._device, self._port = device, port
        self._heard, self._matched = b"", 0

    @property
    def text(self) -> str:
        """What it has printed since it was opened, up to the last megabyte."""
        self._listen(0.001)
        return self._heard.decode(errors="replace")

    def send(self, line: str) -> None:
        self._port.write(f"{line}\n".encode())

    def expect(self, pattern: str, timeout_s: float = 60) -> re.Match[str]:
        """Waits for a regular expression in what follows the last match."""
        deadline, wanted = time.monotonic() + timeout_s, re.compile(pattern)
        while True:
            self._listen(_READ_S)
            unread = self._heard[self._matched :].decode(errors="surrogateescape")
            if match := wanted.search(unread):
                self._matched += len(unread[: match.end()].encode(errors="surrogateescape"))
                return match
            if time.monotonic() > deadline:
                last = printable(self._heard[-300:].decode(errors="replace"))
                raise EdgewardError(
                    f'the console of "{self._device}" did not show "{pattern}" in {timeout_s:g} s: '
                    + (f'it ends with "{last}"' if last else "it is silent")
                )

    def close(self) -> None:
        self._port.close()

    def _listen(self, timeout_s: float) -> None:
        heard = self._heard + self._port.read(timeout_s)
        self._matched = max(0, self._matched - max(0, len(heard) - KEPT_BYTES))
        self._heard = heard[-KEPT_BYTES:]
