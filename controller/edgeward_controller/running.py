"""Starts a controller's parts, keeps them going, and stops them."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

from msgspec import Struct, structs
from sqlalchemy import func, select

from edgeward.credentials import Credentials
from edgeward.home import ControllerFolder
from edgeward_controller.access.trust import current_trust
from edgeward_controller.api.app import create_app
from edgeward_controller.api.server import create_server
from edgeward_controller.brokers.embedded import COMFORTABLE_DEVICES, EmbeddedBroker
from edgeward_controller.controller import Controller
from edgeward_controller.fleet.desired import JITTER_S_PER_DEVICE
from edgeward_controller.fleet.ingest import Ingest
from edgeward_controller.fleet.link import ControllerPeer
from edgeward_controller.founding import found_fleet
from edgeward_controller.inventory.devices import all_devices
from edgeward_controller.inventory.tables import DeviceRow, FleetRow
from edgeward_controller.listening import Listeners, listen, local_address
from edgeward_controller.rounds import Round, do_rounds
from edgeward_protocol.addresses import DEFAULT_API_PORT, DEFAULT_MQTT_PORT, split_address
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.mqtt.desired import Endpoints
from edgeward_protocol.mqtt.topics import CONTROLLER
from edgeward_protocol.trust import TrustDocument
from edgeward_protocol.wire import decode, encode
from edgeward_system.durable import write_durably
from edgeward_system.locks import exclusive
from edgeward_system.mqtt import Link
from edgeward_system.tls import client_context, server_context

log = logging.getLogger(__name__)

BROKER_START_S = 60.0


class Where(Struct, frozen=True, kw_only=True):
    """What a start leaves out is as at the last one, so that a plain `serve` never strands the fleet."""

    host: str = "127.0.0.1"
    port: int = DEFAULT_API_PORT
    mqtt_port: int = DEFAULT_MQTT_PORT
    advertise: tuple[str, ...] = ()


@contextmanager
def run_controller(folder: ControllerFolder, **given: object) -> Iterator[Endpoints]:
    """`given` are fields of `Where`."""
    remembered = folder.path / "listening.json"
    with ExitStack() as stack:
        taken = f"a controller is running on {folder.path} already: stop it, or set another EDGEWARD_HOME"
        founded = folder.inventory.exists()
        if founded:
            stack.enter_context(exclusive(folder.path, taken))
        last = decode(remembered.read_bytes(), Where, str(remembered)) if remembered.exists() else Where()
        where = structs.replace(last, **given)
        listeners = Listeners(
            stack.enter_context(listen(where.host, where.port, "--port")),
            stack.enter_context(listen(where.host, where.mqtt_port, "--mqtt-port")),
        )
        endpoints = listeners.endpoints(where.advertise)
        if not founded:
            found_fleet(folder, endpoints, time.time())
            stack.enter_context(exclusive(folder.path, taken))
        bound = structs.replace(where, port=listeners.api.getsockname()[1], mqtt_port=listeners.mqtt.getsockname()[1])
        write_durably(remembered, encode(bound))
        if listeners.is_loopback and where.advertise:
            log.warning("only this machine can connect: add --host 0.0.0.0, unless a proxy stands in front")
        _start(stack, folder, listeners, endpoints)
        yield endpoints


def _start(stack: ExitStack, folder: ControllerFolder, listeners: Listeners, endpoints: Endpoints) -> None:
    controller = Controller(folder, lambda topic, payload: link.publish(topic, payload))
    stack.enter_context(closing(controller.inventory))
    stack.callback(controller.deltas.close)
    controller.blobs.clear_incoming()
    trust = _prepare(controller, endpoints)
    controller.write_grants()
    broker = EmbeddedBroker(listeners.mqtt, folder.key("server"), trust.cas, folder.grants)
    broker.keep_running()
    stack.callback(broker.stop)

    ingest, stop = Ingest(controller), threading.Event()
    context = client_context(trust.fleet, trust.cas, identity=folder.key("controller"))
    peer = ControllerPeer(controller, ingest, local_address(listeners.mqtt), context)
    link = Link(peer, longest_wait_s=1)
    link.start()
    stack.callback(link.stop)
    server = create_server(create_app(controller), server_context(folder.key("server"), trust.cas, insist=False))
    if not peer.subscribed.wait(BROKER_START_S):
        raise EdgewardError(f"the embedded broker did not come up in {BROKER_START_S:g} s")
    stored = decode(folder.operator.read_bytes(), Credentials, str(folder.operator))
    structs.replace(stored, addresses=(local_address(listeners.api),), cas=trust.cas).save(folder.operator)

    jobs: list[Callable[[], None]] = [
        lambda: ingest.run(stop),
        lambda: _tend(controller, broker, stop),
        lambda: server.run([listeners.api]),
    ]
    for job in jobs:
        thread = threading.Thread(target=job, daemon=True)
        thread.start()
        stack.callback(thread.join, 5)
    # Devices keep idle connections open, and resume what is cut off, so there is nothing to wait for.
    stack.callback(vars(server).update, should_exit=True, force_exit=True)
    stack.callback(controller.rollouts_moved.set)
    stack.callback(stop.set)


def _prepare(controller: Controller, endpoints: Endpoints) -> TrustDocument:
    with controller.inventory.write() as db:
        trust = current_trust(db)
        fleet = db.scalars(select(FleetRow)).one()
        moved, fleet.endpoints = fleet.endpoints != endpoints, endpoints
        devices = all_devices(db)
        for device in devices:
            if device.online:
                wait_s = device.intervals.offline_s + JITTER_S_PER_DEVICE * len(devices)
                controller.expected[device.id] = time.time() + wait_s
            device.online = False
            device.generation += moved
    hosts = [trust.fleet, "localhost", "127.0.0.1", "::1", *(split_address(one)[0] for one in endpoints.api)]
    controller.authority.write_identity(controller.folder.key("server"), trust.fleet, hosts)
    controller.authority.write_identity(controller.folder.key("controller"), CONTROLLER)
    return trust


def _tend(controller: Controller, broker: EmbeddedBroker, stop: threading.Event) -> None:
    """Moves rollouts whenever something happened, and does the rounds once a second."""
    due: dict[Round, float] = {}
    warned = False
    while not stop.is_set():
        controller.rollouts_moved.clear()
        started = time.monotonic()
        try:
            broker.keep_running()
            warned = warned or _warn_of_size(controller)
        except Exception:
            log.exception("could not look after the broker, and will try again")
        do_rounds(controller, due, started)
        # However large the fleet, this loop leaves the write lock free for most of the time.
        stop.wait(2 * (time.monotonic() - started))
        controller.rollouts_moved.wait(1)


def _warn_of_size(controller: Controller) -> bool:
    with controller.inventory.read() as db:
        if (db.scalar(select(func.count(DeviceRow.id))) or 0) <= COMFORTABLE_DEVICES:
            return False
    message = f"the embedded broker slows down beyond {COMFORTABLE_DEVICES} devices"
    log.warning(message)
    with controller.change() as change:
        change.record("broker", message)
    return True
