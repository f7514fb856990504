"""What the supervisor asks of an errand, and how."""

import sys
from pathlib import Path

from msgspec import Struct

from edgeward_protocol.errors import EdgewardError, Failure
from edgeward_protocol.trust import Envelope, TrustDocument
from edgeward_protocol.wire import decode, encode
from edgeward_system.deadline import run_with_deadline

DEADLINE_S = 180.0


class Enrol(Struct, frozen=True, kw_only=True, tag="enrol"):
    token: str
    name: str | None
    host_name: str
    labels: dict[str, str]
    check_dates: bool
    hardware_ids: tuple[str, ...] = ()


class Refresh(Struct, frozen=True, kw_only=True, tag="refresh"):
    """Follows the chain of trust to its end, and with `renew` gets a new certificate."""

    addresses: tuple[str, ...]
    renew: bool
    check_dates: bool
    hardware_ids: tuple[str, ...] = ()


class Retire(Struct, frozen=True, kw_only=True, tag="retire"):
    root: str
    check_dates: bool


class Retirement(Struct, frozen=True, kw_only=True):
    """All that a retired device keeps. None of it is secret."""

    id: str
    trust: TrustDocument
    addresses: tuple[str, ...]
    signature: bytes | None = None
    """Of its farewell."""
    heard: bool = False


class Verify(Struct, frozen=True, kw_only=True, tag="verify"):
    envelope: Envelope


class VerifyKit(Struct, frozen=True, kw_only=True, tag="verify-kit"):
    envelope: Envelope


Request = Enrol | Refresh | Retire | Verify | VerifyKit


class Result(Struct, frozen=True):
    failure: Failure | None = None


def run_errand(state: Path, request: Request) -> None:
    command = [sys.executable, "-m", "edgeward_agent.errands", str(state)]
    finished = run_with_deadline(command, seconds=DEADLINE_S, given=encode(request))
    if finished.status != 0:
        raise EdgewardError(f"an errand ended with status {finished.status}: {finished.last_lines}")
    if failure := decode(finished.output, Result, "an errand's answer").failure:
        raise failure.error()
