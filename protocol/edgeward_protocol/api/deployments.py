"""Deploying, and where a deployment stands."""

from datetime import datetime
from enum import Enum

from msgspec import Struct

from edgeward_protocol.names import Word
from edgeward_protocol.serving.proofs import ProofReport


class Action(str, Enum):
    DEPLOY = "deploy"
    ROLLBACK = "rollback"
    REMOVE = "remove"


class DeployRequest(Struct, frozen=True, kw_only=True):
    name: Word
    version: str
    selector: str


class RollbackRequest(Struct, frozen=True, kw_only=True):
    version: str | None = None
    selector: str = "all"


class RemoveRequest(Struct, frozen=True, kw_only=True):
    selector: str = "all"


class PreviewRequest(Struct, frozen=True, kw_only=True):
    """Of a manifest that need not be pushed, or else of the pushed `name` and `version`."""

    selector: str
    manifest: bytes | None = None
    name: str = ""
    version: str = ""


class DeviceStatus(Struct, frozen=True, kw_only=True):
    name: str
    state: str
    version: str | None
    """The one that serves."""
    variant: str | None
    reason: str
    bytes_downloaded: int = 0
    bytes_total: int = 0
    target: str | None = None
    """The version that the device should run."""
    kind: str
    online: bool
    simulated: bool
    proofs: tuple[ProofReport, ...] = ()


class Status(Struct, frozen=True, kw_only=True):
    name: str
    version: str | None
    """Of the newest deployment; None if it removes the workload or gives devices different versions."""
    deployment: int | None
    """None in a dry run."""
    devices: tuple[DeviceStatus, ...]


class HistoryEntry(Struct, frozen=True, kw_only=True):
    deployment: int
    action: Action
    version: str | None
    selector: str
    by: str
    time: datetime
