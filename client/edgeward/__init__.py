"""The Python SDK, and the `edgeward` command under `commands`.

Import from this module only. Start with `Client`: `Client().deploy("model.onnx", to="all", wait=True)`.
"""

from edgeward.cameras.consumers import ConsumerAccess
from edgeward.cameras.records import Export
from edgeward.cameras.results import Evidence, Picture, SavedFrame
from edgeward.client import Client
from edgeward.deployments.local_build import BuildOptions
from edgeward.deployments.wait import DeploymentFailed, Waiting
from edgeward.fleet_file.results import Applied, ApplyFailed, Change
from edgeward.ground_truth.calls import GroundTruthStatus
from edgeward.inference import Inference
from edgeward_protocol import __version__
from edgeward_protocol.api.agents import AgentStatus
from edgeward_protocol.api.alerts import Alert, Rule, RuleChange
from edgeward_protocol.api.capacity import Capacity, ResourceLoad
from edgeward_protocol.api.deployments import DeviceStatus, Policy, RolloutState, Status
from edgeward_protocol.api.devices import Device, DeviceChange, Event
from edgeward_protocol.api.leases import Lease, LeaseState, Need
from edgeward_protocol.api.lifecycle import ListedDevice
from edgeward_protocol.api.live_feed import LiveUpdate
from edgeward_protocol.api.record_log import Retention
from edgeward_protocol.api.sources import FrameCounts, SettingsChange, SourceStatus, Watched
from edgeward_protocol.api.telemetry import Chart
from edgeward_protocol.errors import (
    BadInput,
    Conflict,
    EdgewardError,
    Forbidden,
    NotFound,
    TooLarge,
    Unreachable,
    Untrusted,
)
from edgeward_protocol.mqtt.desired import ShadowPolicy
from edgeward_protocol.mqtt.results import ResultGap
from edgeward_protocol.mqtt.sources import CountingLine, Crops, MaskArea, Zone
from edgeward_protocol.serving.tuning import Shortcuts, Tuning, TuningTrial

__all__ = [
    "AgentStatus",
    "Alert",
    "Applied",
    "ApplyFailed",
    "BadInput",
    "BuildOptions",
    "Capacity",
    "Change",
    "Chart",
    "Client",
    "Conflict",
    "ConsumerAccess",
    "CountingLine",
    "Crops",
    "DeploymentFailed",
    "Device",
    "DeviceChange",
    "DeviceStatus",
    "EdgewardError",
    "Event",
    "Evidence",
    "Export",
    "Forbidden",
    "FrameCounts",
    "GroundTruthStatus",
    "Inference",
    "Lease",
    "LeaseState",
    "ListedDevice",
    "LiveUpdate",
    "MaskArea",
    "Need",
    "NotFound",
    "Picture",
    "Policy",
    "ResourceLoad",
    "ResultGap",
    "Retention",
    "RolloutState",
    "Rule",
    "RuleChange",
    "SavedFrame",
    "SettingsChange",
    "ShadowPolicy",
    "Shortcuts",
    "SourceStatus",
    "Status",
    "TooLarge",
    "Tuning",
    "TuningTrial",
    "Unreachable",
    "Untrusted",
    "Waiting",
    "Watched",
    "Zone",
    "__version__",
]
