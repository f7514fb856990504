"""A device's desired state, read from the inventory."""

from collections.abc import Iterator

from sqlalchemy import func, select

from edgeward_controller.inventory.change import Change
from edgeward_controller.inventory.tables import DeviceRow
from edgeward_protocol.mqtt import topics
from edgeward_protocol.mqtt.desired import Desired, Position

RENEW_BEFORE_S = 120 * 86400
# A TLS handshake costs the broker about 4.5 ms, so a fleet that reconnects over this span takes half a core.
JITTER_S_PER_DEVICE = 0.01


def needs_renewal(device: DeviceRow, now: float) -> bool:
    return device.renewal_due or device.certificate_expires - now < RENEW_BEFORE_S


def desired_messages(change: Change) -> Iterator[tuple[str, Desired]]:
    """For the devices that the change tells. One that a restored inventory has not heard yet may be ahead of it."""
    if not change.told:
        return
    size = change.db.scalar(select(func.count(DeviceRow.id))) or 0
    for device, report in change.told.items():
        if device.restored_generation is None:
            yield (
                topics.down(device.id, topics.Down.DESIRED),
                Desired(
                    position=Position(change.fleet.epoch, device.generation),
                    nonce=device.nonce,
                    workloads=tuple(row.desired for row in device.workloads if row.desired and not row.withheld),
                    intervals=device.intervals,
                    endpoints=change.fleet.endpoints,
                    trust_version=change.fleet.trust_version,
                    reconnect_jitter_s=max(0.5, size * JITTER_S_PER_DEVICE),
                    renew=needs_renewal(device, change.now),
                    retire=device.retired_at is not None,
                    report=report,
                    restarts=device.restarts or {},
                    agent=device.agent_order,
                    sources=None if device.sources_withheld else device.sources,
                ),
            )
