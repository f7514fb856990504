"""Tokens, enrolment and the renewal of certificates."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from edgeward_protocol.mqtt.desired import Endpoints
from edgeward_protocol.names import Line, Word
from edgeward_protocol.tokens import Role

TEN_YEARS_S = 10 * 365 * 86400


class TokenRequest(Struct, frozen=True, kw_only=True):
    role: Role = "join"
    name: Word | None = None
    """Stands in the history beside what the token's holder does."""
    uses: Annotated[int, Meta(ge=1, le=10_000_000)] | None = None
    """How many devices a join token enrols; one by default."""
    expires_s: Annotated[float, Meta(gt=0, le=TEN_YEARS_S)] | None = None


class IssuedToken(Struct, frozen=True, kw_only=True):
    token: str
    name: str
    role: Role
    uses: int | None
    expires: datetime | None


class Caller(Struct, frozen=True, kw_only=True):
    name: str
    role: Role
    fleet: str
    scope: str | None = None


class Dismissal(Struct, frozen=True, kw_only=True):
    """Asks to revoke or to retire devices."""

    selector: str
    reason: Line = ""
    dry_run: bool = False
    count: int | None = None
    """Nothing happens unless just this many match."""


class Enrolment(Struct, frozen=True, kw_only=True):
    secret: Line
    """From the join token."""
    request: str
    """A certificate signing request in PEM, of which only the key counts."""
    name: Line | None = None
    host_name: Line = "device"
    """Without `name`, the device is called this, with a number if that is taken."""
    labels: dict[str, str] = {}


class Enrolled(Struct, frozen=True, kw_only=True):
    id: Word
    name: str
    certificate: str
    endpoints: Endpoints


class Challenge(Struct, frozen=True, kw_only=True):
    challenge: Line


class Renewal(Struct, frozen=True, kw_only=True):
    id: Word
    challenge: Line
    signature: bytes
    """ECDSA with SHA-256 over `renewal_message`, by the enrolled key."""
    certificate: str = ""
    """The old one, which shows the enrolled key when a restored inventory lacks it."""


def renewal_message(fleet: str, device_id: str, challenge: str) -> bytes:
    return f"edgeward renewal v1\n{fleet}\n{device_id}\n{challenge}".encode()
