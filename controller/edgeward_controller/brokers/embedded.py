"""Keeps the embedded broker running, in a process of its own so that it has a core of its own."""

import logging
import multiprocessing
import socket
from multiprocessing.process import BaseProcess
from pathlib import Path

log = logging.getLogger(__name__)

COMFORTABLE_DEVICES = 300
"""aMQTT scans every subscription for every message, so its cost grows with the square of the fleet."""


class EmbeddedBroker:
    def __init__(self, listener: socket.socket, identity: Path, cas: tuple[str, ...], grants: Path) -> None:
        self._arguments = listener, identity, cas, grants
        self._process: BaseProcess | None = None

    def keep_running(self) -> None:
        if self._process and self._process.is_alive():
            return
        if self._process:
            log.warning("the broker ended with status %s, and starts again", self._process.exitcode)
        self._process = multiprocessing.get_context("spawn").Process(target=_run, args=self._arguments, daemon=True)
        self._process.start()

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()


def _run(listener: socket.socket, identity: Path, cas: tuple[str, ...], grants: Path) -> None:
    from edgeward_controller.brokers.amqtt_process import run_broker

    run_broker(listener, identity, cas, grants)
