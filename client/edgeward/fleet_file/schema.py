"""The structure of a fleet file: its tables as typed, with keys named like the commands' flags, and as validated."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta, Struct

from edgeward.deployments.local_build import BuildOptions
from edgeward_compiler.recipes.bundle_toml import TomlSchema
from edgeward_protocol.api.alerts import RuleChange, SceneCount, WebhookRequest
from edgeward_protocol.api.deployments import Policy
from edgeward_protocol.api.devices import DeviceChange
from edgeward_protocol.api.lifecycle import ListedDevice
from edgeward_protocol.mqtt.sources import DetectEvery, Labels, Share, Source
from edgeward_protocol.names import Line

Amount = str | float
"""A duration or a size with its unit, or a plain number of seconds or bytes."""
Tables = list[Any]
Pair = Annotated[list[Annotated[float, Meta(ge=0, le=1e6)]], Meta(min_length=2, max_length=2)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]


class DeviceKeys(Struct, frozen=True):
    """A `[[device]]` table."""

    name: str = ""
    serial: str | None = None
    mac: str | None = None
    labels: dict[str, str | int | bool] = {}


class IntervalKeys(Struct, frozen=True):
    """An `[[intervals]]` table."""

    to: str = ""
    heartbeat: Amount | None = None
    telemetry: Amount | None = None
    keep_alive: Amount | None = None
    offline: Amount | None = None
    results: Amount | None = None
    metered: bool | None = None


class DeploymentKeys(Struct, frozen=True):
    """A `[[deployment]]` table."""

    bundle: str = ""
    to: str = ""
    later: bool = False
    name: str | None = None
    version: str | None = None
    task: str | None = None
    labels: str | None = None
    samples: str | None = None
    waves: str | int | None = None
    soak: Amount | None = None
    max_failures: Annotated[int, Meta(ge=0, le=2**53)] | None = None
    max_error_percent: Annotated[float, Meta(ge=0, le=100)] | None = None
    max_p99_ms: Positive | None = None
    max_temperature: Annotated[float, Meta(ge=-273, le=1e9)] | None = None
    shadow: bool | None = None
    shadow_share: Annotated[float, Meta(gt=0, le=1)] | None = None
    shadow_inputs: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    shadow_agreement: Share | None = None
    shadow_slowdown: Positive | None = None
    shadow_timeout: Amount | None = None
    window: str | None = None
    max_downloads: Annotated[int, Meta(ge=1, le=10_000_000)] | None = None
    max_rate: Amount | None = None
    autotune: bool | None = None
    require_bench: str | None = None
    allow_change: bool | None = None
    variant: str | None = None


class ShapeKeys(Struct, frozen=True):
    """A `[[source.zone]]` or `[[source.line]]` table."""

    name: str = ""
    points: list[Pair] = []
    labels: Labels = ()


class MaskKeys(ShapeKeys, frozen=True):
    """A `[[source.mask]]` table."""

    blank: bool = False


class SourceKeys(Struct, frozen=True):
    """A `[[source]]` table."""

    name: str = "camera"
    workload: str = ""
    to: str = ""
    later: bool = False
    url: str = ""
    certificate: str | None = None
    threshold: Share | None = None
    labels: Labels = ()
    track: bool = False
    motion: Share | None = None
    max_fps: Annotated[float, Meta(ge=0.001, le=1000)] | None = None
    detect_every: DetectEvery | None = None
    region: str | list[Annotated[float, Meta(ge=0, le=1e6)]] | None = None
    tiles: str | None = None
    sub_stream: str | None = None
    loop: bool = False
    crops: str | None = None
    crops_limit: Annotated[int, Meta(ge=1, le=64)] | None = None
    keep_below: Share | None = None
    keep_disagreements: bool | None = None
    keep_quota: Amount | None = None
    keep_every: Amount | None = None
    ignore_faults: Labels = ()
    blur: Labels = ()
    evidence: str | None = None
    evidence_quota: Amount | None = None
    events_only: bool = False
    pixels: str | None = None
    zone: Tables = []
    line: Tables = []
    mask: Tables = []


class AlertKeys(Struct, frozen=True):
    """An `[[alert]]` table."""

    name: str = ""
    kind: str | None = None
    to: str | None = None
    workload: str | None = None
    threshold: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    clear: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    hold: Amount | None = None
    clear_hold: Amount | None = None
    severity: str | None = None
    enabled: bool | None = None
    zone: Line | None = None
    line: Line | None = None
    label: Line | None = None
    direction: str | None = None
    above: SceneCount | None = None
    below: SceneCount | None = None
    during: Annotated[str, Meta(max_length=1000)] | None = None


class WebhookKeys(Struct, frozen=True):
    """A `[[webhook]]` table."""

    name: str = ""
    url: str = ""
    severity: str = "warning"
    group: Amount = 30


class FleetKeys(Struct, frozen=True):
    """The top level of the file."""

    device: Tables = []
    intervals: Tables = []
    deployment: Tables = []
    source: Tables = []
    alert: Tables = []
    webhook: Tables = []


FLEET = TomlSchema(
    FleetKeys,
    {
        "[[device]]": DeviceKeys,
        "[[intervals]]": IntervalKeys,
        "[[deployment]]": DeploymentKeys,
        "[[source]]": SourceKeys,
        "[[source.zone]] or [[source.line]]": ShapeKeys,
        "[[source.mask]]": MaskKeys,
        "[[alert]]": AlertKeys,
        "[[webhook]]": WebhookKeys,
    },
    {"selector": "to", "only": "to", "devices": "to", "path": "bundle", "model": "bundle", "camera": "source"},
)


@dataclass(frozen=True)
class IntervalsSpec:
    """A validated `[[intervals]]` entry."""

    origin: str
    change: DeviceChange


@dataclass(frozen=True)
class DeploymentSpec:
    """A validated `[[deployment]]` entry."""

    origin: str
    selector: str
    bundle: str
    """A path, or a pushed `name:version`."""
    options: BuildOptions = field(default_factory=BuildOptions)
    policy: Policy = field(default_factory=Policy)
    later: bool = False


@dataclass(frozen=True)
class SourceSpec:
    """A validated `[[source]]` entry."""

    origin: str
    selector: str
    source: Source = field(repr=False)
    later: bool = False
    masked: dict[str, str] = field(default_factory=dict)
    """The `url` and `sub_stream` with `***` for each variable, if one stands where the controller would show it."""


@dataclass(frozen=True)
class FleetSpec:
    """A validated fleet file, in the protocol's units. Each entry's `origin` names it in errors."""

    devices: tuple[ListedDevice, ...] = ()
    intervals: tuple[IntervalsSpec, ...] = ()
    deployments: tuple[DeploymentSpec, ...] = ()
    sources: tuple[SourceSpec, ...] = ()
    alerts: tuple[RuleChange, ...] = ()
    webhooks: tuple[WebhookRequest, ...] = field(default=(), repr=False)
    headings: frozenset[str] = frozenset()
    """Those that the file has, even with no entry. Nothing of another kind is pruned."""
    has_secrets: bool = True
    """Without them, the URLs hold stand-ins, and are only good for comparing."""
