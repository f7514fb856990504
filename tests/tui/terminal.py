"""The app under Textual's pilot, and a command on a pseudo-terminal."""

import asyncio
import os
import re
import select
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager, contextmanager

import pytest
from textual import events

from edgeward_tui.app import Top

PATIENCE_S = 180


class Operator:
    def __init__(self, pilot):
        self.pilot, self.app, self.told = pilot, pilot.app, []
        # A notification leaves the screen after a few seconds, which a key press can take on a busy machine.
        add = self.app._notifications.add
        self.app._notifications.add = lambda one: self.told.append(one.message) or add(one)

    def strips(self):
        return self.app.screen._compositor.render_strips()

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.strips())

    async def until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not (found := condition()):
            assert time.monotonic() < deadline, self.screen
            await asyncio.sleep(0.1)
        return found

    async def sees(self, *patterns):
        """Text, in which `…` stands for anything on the same line."""
        wanted = [".*".join(map(re.escape, pattern.split("…"))) for pattern in patterns]
        await self.until(lambda: all(re.search(one, screen) for screen in [self.screen] for one in wanted))
        assert "\x1b" not in self.screen

    async def loses(self, text):
        await self.until(lambda: text not in self.screen)

    async def presses(self, *keys):
        await self.pilot.press(*keys)

    async def pastes(self, text):
        self.app.post_message(events.Paste(text))
        await self.pilot.pause()

    async def filters(self, text):
        await self.presses("slash")
        await self.pastes(text)
        await self.presses("enter")

    async def clicks(self, text, *, left=0, times=1):
        y, line = next((y, line) for y, line in enumerate(self.screen.splitlines()) if text in line)
        await self.pilot.click(offset=(line.index(text) - left, y), times=times)

    async def is_told(self, text):
        await self.until(lambda: any(text in one for one in self.told))
        self.told.clear()
        self.app.clear_notifications()
        await self.until(lambda: not self.app.is_acting)


@asynccontextmanager
async def top(client, selector="", size=(80, 24)):
    """Fails if the SDK is called on the thread that draws."""
    app, stream, callers = Top(client, client.whoami(), selector=selector), client.api.connection.stream, set()

    def watched(*arguments, **options):
        callers.add(threading.current_thread())
        return stream(*arguments, **options)

    # The test's own calls go through another client.
    client.api.connection.stream = watched
    try:
        async with app.run_test(size=size, notifications=True) as pilot:
            operator = Operator(pilot)
            await operator.until(lambda: app.fleet.complete)
            await operator.loses("loading…")
            yield operator
    finally:
        del client.api.connection.stream
    assert callers
    assert threading.current_thread() not in callers


class Terminal:
    def __init__(self, process, line):
        self.process, self._line, self.received = process, line, b""

    def sees(self, text):
        deadline = time.monotonic() + 2 * PATIENCE_S
        while text not in re.sub(r"\x1b\[[0-9;?<>=]*[ -/]*[@-~]", "", self.received.decode(errors="replace")):
            assert select.select([self._line], [], [], max(0, deadline - time.monotonic()))[0], self.received[-3000:]
            self.received += os.read(self._line, 1 << 16)

    def types(self, keys):
        os.write(self._line, keys.encode())

    def exit_status(self, seconds=PATIENCE_S):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            if select.select([self._line], [], [], 0.05)[0]:
                self.received += os.read(self._line, 1 << 16)
        return self.process.poll()


@contextmanager
def on_a_terminal(*arguments, home, **variables):
    line, other = pytest.importorskip("pty").openpty()
    environment = {key: value for key, value in os.environ.items() if not key.startswith("EDGEWARD_")}
    environment |= {"EDGEWARD_HOME": str(home), "TERM": "xterm-256color", "COLUMNS": "100", "LINES": "30", **variables}
    command = [sys.executable, "-m", "edgeward", *map(str, arguments)]
    with subprocess.Popen(command, stdin=other, stdout=other, stderr=other, env=environment) as process:
        try:
            yield Terminal(process, line)
        finally:
            process.kill()
            os.close(line)
            os.close(other)
