"""Follows the controller's live feed, across outages."""

import asyncio
import random
from collections.abc import Callable

from edgeward import Client, EdgewardError, NotFound, Unreachable
from edgeward_protocol.api.live import LiveUpdate
from edgeward_tui.calls import call

RETRY_S = 1.0


async def follow(client: Client, heard: Callable[[LiveUpdate], None], lost: Callable[[str], None]) -> None:
    """Asks for an update only when the one before is applied, so a slow terminal never falls behind."""
    cursor = None
    while True:
        updates = client.telemetry.live(cursor)
        try:
            while True:
                update = await call(updates.__next__)
                cursor = update.cursor
                heard(update)
        except Unreachable as error:
            lost(f"The controller is lost; reconnecting. What you see is old. {error}")
        except NotFound:
            lost("This controller has no live feed: update it to this release of Edgeward.")
        except EdgewardError as error:
            lost(f"The controller refuses: {error}")
        await asyncio.sleep(RETRY_S * random.uniform(0.5, 1.5))
