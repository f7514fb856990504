"""A root folder with the service in it, and what systemd would do with that."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from edgeward_agent.install.layout import Layout
from edgeward_agent.install.switch import read_switch
from tests.fleet.site import until

BARE_PYTHON = Path(sys.executable).resolve()
"""Outside the virtual environment, so it has none of the agent's libraries."""
VERSION = f"3.{sys.version_info.minor}"


def bare_environment():
    return {key: value for key, value in os.environ.items() if not key.startswith(("EDGEWARD_", "PYTHON"))}


def blank_root(path):
    (path / "usr/bin").mkdir(parents=True)
    with BARE_PYTHON.open("rb") as python:
        (path / f"usr/bin/python{VERSION}").write_bytes(python.read(64))
    (path / "usr/bin/python3").symlink_to(f"python{VERSION}")
    return path


class Board(ExitStack):
    def __init__(self, root):
        super().__init__()
        self.layout, self.log = Layout(root), root.with_suffix(".log")
        self.service, self.heard = None, []
        self._socket = self.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self._socket.bind(f"{self.enter_context(tempfile.TemporaryDirectory())}/notify")
        listener = threading.Thread(target=self._listen)
        listener.start()
        self.callback(listener.join)
        self.callback(self._socket.shutdown, socket.SHUT_RD)
        self.callback(self.cut_power)

    @property
    def switch(self):
        return read_switch(self.layout.switch)

    def boot(self, watchdog_s=60):
        self.heard.clear()
        told = {"NOTIFY_SOCKET": self._socket.getsockname(), "WATCHDOG_USEC": str(int(watchdog_s * 1e6))}
        with self.log.open("ab") as log:
            command = [BARE_PYTHON, "-I", self.layout.launcher, "launch"]
            self.service = subprocess.Popen(command, env=bare_environment() | told, stdout=log, stderr=log)
        return self

    def hears(self, text):
        return until(lambda: next((message for message in self.heard if text in message), None))

    def command(self, *arguments):
        command = [BARE_PYTHON, "-I", self.layout.launcher, *arguments]
        return subprocess.run(command, env=bare_environment(), capture_output=True, text=True, timeout=500)

    def cut_power(self):
        """Nothing gets to say a last word."""
        if self.service and self.service.poll() is None:
            self.service.send_signal(signal.SIGSTOP)
            family = psutil.Process(self.service.pid).children(recursive=True)
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.service.kill()
            self.service.wait()
            until(lambda: not any(map(is_alive, family)))

    def _listen(self):
        while message := self._socket.recv(8192):
            self.heard.append(message.decode())


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
