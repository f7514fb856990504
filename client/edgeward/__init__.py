"""The Python SDK: `Client().deploy("model.onnx", to="all", wait=True)`."""

from edgeward.client import Client
from edgeward.inference import Inference
from edgeward.waiting import DeploymentFailed, Waiting
from edgeward_protocol import __version__
from edgeward_protocol.api.deployments import DeviceStatus, Policy, Status
from edgeward_protocol.api.devices import Device
from edgeward_protocol.errors import BadInput, Conflict, EdgewardError, NotFound, Unreachable
from edgeward_protocol.mqtt.desired import ShadowPolicy

__all__ = [
    "BadInput",
    "Client",
    "Conflict",
    "DeploymentFailed",
    "Device",
    "DeviceStatus",
    "EdgewardError",
    "Inference",
    "NotFound",
    "Policy",
    "ShadowPolicy",
    "Status",
    "Unreachable",
    "Waiting",
    "__version__",
]
