"""One file from the controller: resumed where it broke off, at no more than the allowed rate, and verified."""

import time
from pathlib import Path

from edgeward_agent.reconcile.attempt import Attempt
from edgeward_protocol.errors import Unreachable, Untrusted
from edgeward_system.digests import CHUNK_BYTES, Hasher, read_chunks

READ_TIMEOUT_S = 30.0
TRIES_WITH_WRONG_BYTES = 3


def download(attempt: Attempt, route: str, partial: Path, *, digest: str, size: int, what: str) -> None:
    """Leaves the verified content at `partial`. What an earlier run left there counts as downloaded."""
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    attempt.bytes_downloaded += partial.stat().st_size
    for _ in range(TRIES_WITH_WRONG_BYTES):
        hasher = Hasher().add(read_chunks(partial))
        attempt.persist(lambda hasher=hasher: _rest(attempt, route, partial, size, hasher))  # type: ignore[misc]
        if hasher.digest == digest:
            return
        partial.write_bytes(b"")
    partial.unlink()
    raise Untrusted(f"{what} arrived with the wrong digest {TRIES_WITH_WRONG_BYTES} times: push the bundle again")


def _rest(attempt: Attempt, route: str, partial: Path, size: int, hasher: Hasher) -> None:
    start = have = partial.stat().st_size
    if have >= size:
        return
    rate = min(filter(None, (attempt.wanted.max_rate, attempt.host.max_rate)), default=None)
    started = time.monotonic()
    controller = attempt.host.access.https()
    with (
        controller.stream("GET", route, headers={"Range": f"bytes={have}-"}, timeout_s=READ_TIMEOUT_S) as response,
        partial.open("ab") as file,
    ):
        whole = response.headers.get("Content-Range", "").rpartition("/")[2]
        if whole != str(size):
            raise Untrusted(
                f"the controller holds {whole or 'unknown'} bytes where the manifest says {size}: push the bundle again"
            )
        # `read1` hands over what has come, so a link that breaks every few kilobytes still gets somewhere.
        while have < size and (
            chunk := response.read1(min(CHUNK_BYTES, max(1024, (rate or 2**30) // 10), size - have))
        ):
            attempt.check()
            file.write(chunk)
            hasher.add([chunk])
            have += len(chunk)
            attempt.bytes_downloaded += len(chunk)
            if rate:
                attempt.wait(started + (have - start) / rate - time.monotonic())
    if have < size:
        raise Unreachable("the download broke off")
