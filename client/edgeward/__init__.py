"""The Python SDK: `Client().deploy("model.onnx", to="all", wait=True)`."""

from edgeward.applying.outcomes import Applied, ApplyFailed
from edgeward.client import Client
from edgeward.inference import Inference
from edgeward.waiting import DeploymentFailed, Waiting
from edgeward_protocol import __version__
from edgeward_protocol.api.alerts import Alert, RuleChange
from edgeward_protocol.api.deployments import DeviceStatus, Policy, Status
from edgeward_protocol.api.devices import Device
from edgeward_protocol.api.leases import Lease, Need
from edgeward_protocol.api.sources import SettingsChange, SourceStatus, Watched
from edgeward_protocol.errors import BadInput, Conflict, EdgewardError, NotFound, Unreachable
from edgeward_protocol.mqtt.desired import ShadowPolicy
from edgeward_protocol.mqtt.sources import CountingLine, Crops, Zone

__all__ = [
    "Alert",
    "Applied",
    "ApplyFailed",
    "BadInput",
    "Client",
    "Conflict",
    "CountingLine",
    "Crops",
    "DeploymentFailed",
    "Device",
    "DeviceStatus",
    "EdgewardError",
    "Inference",
    "Lease",
    "Need",
    "NotFound",
    "Policy",
    "RuleChange",
    "SettingsChange",
    "ShadowPolicy",
    "SourceStatus",
    "Status",
    "Unreachable",
    "Waiting",
    "Watched",
    "Zone",
    "__version__",
]
