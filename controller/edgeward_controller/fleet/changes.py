"""An operator's changes to devices: names, labels and intervals."""

from msgspec import structs

from edgeward_controller.inventory.change import Change
from edgeward_controller.inventory.devices import name_is_taken, require_devices
from edgeward_controller.inventory.tables import DeviceRow
from edgeward_controller.rollouts.targets import converge
from edgeward_controller.sources.assigning import converge_sources, follow_rename
from edgeward_protocol.api.devices import DeviceChange
from edgeward_protocol.errors import BadInput, Conflict
from edgeward_protocol.mqtt.desired import Intervals
from edgeward_protocol.names import check_device_name, check_labels


def change_devices(change: Change, request: DeviceChange, by: str) -> list[DeviceRow]:
    devices = require_devices(change.db, request.selector)
    if request.name is not None and len(devices) > 1:
        raise BadInput(f'selector "{request.selector}" matches {len(devices)} devices, and a name is for one')
    for device in devices:
        if request.name is not None and request.name != device.name:
            if name_is_taken(change.db, request.name):
                raise Conflict(f'a device called "{request.name}" exists already: choose another name')
            change.record("rename", f"{by}: renamed from {device.name}", device=device)
            device.former_names = (*device.former_names, (device.name, change.newest_deployment))
            follow_rename(change, device.name, check_device_name(request.name))
            device.name = request.name
        labels = {key: value for key, value in {**device.labels, **request.labels}.items() if value is not None}
        if labels != device.labels:
            device.labels = check_labels(labels)
            change.record("label", f"{by}: changed {', '.join(request.labels)}", device=device)
        if (intervals := _intervals(device.intervals, request)) != device.intervals:
            device.intervals = intervals
            change.new_generation(device)
    converge(change, devices)
    converge_sources(change, devices)
    return devices


def _intervals(before: Intervals, request: DeviceChange) -> Intervals:
    given = {key: value for key in Intervals.__struct_fields__ if (value := getattr(request, key)) is not None}
    if request.heartbeat_s and not request.offline_s:
        given["offline_s"] = min(3 * request.heartbeat_s + 5, 7 * 86400)
    after = structs.replace(before, **given)
    if after.offline_s < 2 * after.heartbeat_s:
        raise BadInput(
            f"offline after {after.offline_s:g} s is too soon for a heartbeat every {after.heartbeat_s:g} s: "
            "allow at least two heartbeats"
        )
    return after
