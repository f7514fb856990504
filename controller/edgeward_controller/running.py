"""Starts a controller's parts, keeps them going, and stops them."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from msgspec import Struct, structs
from sqlalchemy import func, select

from edgeward.home import ControllerFolder
from edgeward_controller.api.app import create_app
from edgeward_controller.api.server import create_server
from edgeward_controller.brokers.choices import EMBEDDED, OWN_BROKERS, Choice, Outside, check_move, parse_brokers
from edgeward_controller.brokers.embedded.broker import COMFORTABLE_DEVICES
from edgeward_controller.brokers.keeping import Keeper
from edgeward_controller.controller import Controller
from edgeward_controller.fleet.desired import JITTER_S_PER_DEVICE
from edgeward_controller.fleet.ingest import Ingest
from edgeward_controller.fleet.link import ControllerPeer
from edgeward_controller.founding import found_fleet
from edgeward_controller.identities import Identities
from edgeward_controller.inventory.devices import all_devices
from edgeward_controller.inventory.tables import DeviceRow, FleetRow
from edgeward_controller.listening import Listeners, listen, local_address, raise_file_limit
from edgeward_controller.rounds import Round, do_rounds
from edgeward_protocol.addresses import DEFAULT_API_PORT, DEFAULT_MQTT_PORT, split_address
from edgeward_protocol.errors import Unreachable
from edgeward_protocol.mqtt.desired import Endpoints
from edgeward_protocol.wire import decode, encode
from edgeward_system.durable import write_durably
from edgeward_system.locks import exclusive

log = logging.getLogger(__name__)

BROKER_START_S = 60.0
SPARE_FILES = 256


class Where(Struct, frozen=True, kw_only=True):
    """What a start leaves out is as at the last one, so that a plain `serve` never strands the fleet."""

    host: str = "127.0.0.1"
    port: int = DEFAULT_API_PORT
    mqtt_port: int = DEFAULT_MQTT_PORT
    advertise: tuple[str, ...] = ()
    broker: tuple[str, ...] = (EMBEDDED,)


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
        brokers = parse_brokers(where.broker)
        own = any(one in OWN_BROKERS for one in brokers)
        listeners = Listeners(
            stack.enter_context(listen(where.host, where.port, "--port")),
            stack.enter_context(listen(where.host, where.mqtt_port, "--mqtt-port")) if own else None,
        )
        endpoints = listeners.endpoints(where.advertise, brokers[0].nodes if isinstance(brokers[0], Outside) else ())
        if not founded:
            found_fleet(folder, endpoints, time.time())
            stack.enter_context(exclusive(folder.path, taken))
        mqtt_port = listeners.mqtt.getsockname()[1] if listeners.mqtt else where.mqtt_port
        bound = structs.replace(where, port=listeners.api.getsockname()[1], mqtt_port=mqtt_port)
        if listeners.is_loopback and where.advertise:
            log.warning("only this machine can connect: add --host 0.0.0.0, unless a proxy stands in front")
        controller = Controller(folder, lambda topic, payload: None)
        stack.enter_context(closing(controller.inventory))
        stack.callback(controller.deltas.close)
        if remembered.exists() and _fleet_size(controller):
            check_move(parse_brokers(last.broker), brokers)
        _start(stack, controller, listeners, endpoints, brokers)
        write_durably(remembered, encode(bound))
        yield endpoints


def _start(
    stack: ExitStack, controller: Controller, listeners: Listeners, endpoints: Endpoints, brokers: list[Choice]
) -> None:
    files = raise_file_limit()
    controller.blobs.clear_incoming()
    hosts = [split_address(one)[0] for one in (*endpoints.api, *endpoints.mqtt)]
    identities = Identities(controller, hosts, local_address(*listeners.api.getsockname()[:2]))
    keeper = stack.enter_context(closing(Keeper(controller, identities, brokers, listeners.mqtt)))
    keeper.tend()
    _prepare(controller, endpoints)

    ingest, stop = Ingest(controller), threading.Event()
    peers = [ControllerPeer(controller, ingest, identities, broker.addresses) for broker in keeper.brokers]
    controller.publish = lambda topic, payload: [peer.link.publish(topic, payload) for peer in peers]
    controller.tend_brokers = keeper.tend
    for peer in peers:
        peer.link.start()
        stack.callback(peer.link.stop)
    server = create_server(create_app(controller), identities.api_context)
    if not peers[0].subscribed.wait(BROKER_START_S):
        try:
            peers[0].check()
        except Unreachable as error:
            raise Unreachable(
                f"the broker did not let the controller in within {BROKER_START_S:g} s: {error}"
            ) from None

    jobs: list[Callable[[], None]] = [
        lambda: ingest.run(stop),
        lambda: keeper.run(stop),
        lambda: _tend(controller, _size_limit(brokers[0], files), stop),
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


def _prepare(controller: Controller, endpoints: Endpoints) -> None:
    with controller.inventory.write() as db:
        fleet = db.scalars(select(FleetRow)).one()
        moved, fleet.endpoints = fleet.endpoints != endpoints, endpoints
        devices = all_devices(db)
        for device in devices:
            if device.online:
                wait_s = device.intervals.offline_s + JITTER_S_PER_DEVICE * len(devices)
                controller.expected[device.id] = time.time() + wait_s
            device.online = False
            device.generation += moved


def _tend(controller: Controller, limit: tuple[int, str] | None, stop: threading.Event) -> None:
    """Moves rollouts whenever something happened, and does the rounds once a second."""
    due: dict[Round, float] = {}
    while not stop.is_set():
        controller.rollouts_moved.clear()
        started = time.monotonic()
        with suppress(Unreachable):
            if limit and _fleet_size(controller) > limit[0]:
                log.warning(limit[1])
                with controller.change() as change:
                    change.record("broker", limit[1])
                limit = None
        do_rounds(controller, due, started)
        # However large the fleet, this loop leaves the write lock free for most of the time.
        stop.wait(2 * (time.monotonic() - started))
        controller.rollouts_moved.wait(1)


def _size_limit(broker: Choice, files: int | None) -> tuple[int, str] | None:
    """How many devices are too many, and what to say then."""
    if broker == EMBEDDED:
        return COMFORTABLE_DEVICES, (
            f"the embedded broker slows down beyond {COMFORTABLE_DEVICES} devices: use `--broker mosquitto`"
        )
    if files is None:
        return None
    return files - SPARE_FILES, f"the fleet nears the limit of {files} open files: raise `ulimit -Hn`, or LimitNOFILE"


def _fleet_size(controller: Controller) -> int:
    with controller.inventory.read() as db:
        return db.scalar(select(func.count(DeviceRow.id))) or 0
