"""Empties the outboxes: in order, at least once, and each in a thread of its own that holds no lock while it waits."""

import logging
import threading
import time

from sqlalchemy import func, select

from edgeward_controller.alerts.posting import POST_S, post
from edgeward_controller.alerts.tables import DeliveryRow, WebhookRow
from edgeward_controller.controller import Controller
from edgeward_controller.inventory.change import Change
from edgeward_system.backoff import backoff_s

log = logging.getLogger(__name__)

CLAIM_S = 4 * POST_S
"""If its sender dies, a request is tried again after this."""
FIRST_RETRY_S = 5.0
LONGEST_RETRY_S = 600.0
GIVE_UP_S = 86400.0


def start_deliveries(controller: Controller) -> list[threading.Thread]:
    heads = select(func.min(DeliveryRow.id)).group_by(DeliveryRow.webhook)
    with controller.inventory.read() as db:
        due = db.scalars(select(DeliveryRow.id).where(DeliveryRow.id.in_(heads), DeliveryRow.due <= time.time())).all()
    threads = [threading.Thread(target=_deliver, args=(controller, one), name="webhook", daemon=True) for one in due]
    for thread in threads:
        thread.start()
    return threads


def _deliver(controller: Controller, delivery_id: int) -> None:
    try:
        with controller.change() as change:
            row = change.db.get(DeliveryRow, delivery_id)
            if row is None or row.due > change.now:
                return
            row.due, row.attempts = change.now + CLAIM_S, row.attempts + 1
            webhook = change.db.get_one(WebhookRow, row.webhook)
        error = post(webhook.url, webhook.secret, row.message_id, row.body)
        with controller.change() as change:
            _settle(change, row.message_id, error)
    except Exception:
        log.exception("could not deliver to a webhook, and will try again")


def _settle(change: Change, message_id: str, error: str) -> None:
    """The webhook may have been removed meanwhile."""
    if (row := change.db.scalar(select(DeliveryRow).filter_by(message_id=message_id))) is None:
        return
    webhook = change.db.get_one(WebhookRow, row.webhook)
    if bool(error) != bool(webhook.last_error):
        change.record("webhook", f'"{webhook.name}" fails: {error}' if error else f'"{webhook.name}" works again')
    webhook.last_error = error
    if not error:
        webhook.last_delivered = change.now
        change.db.delete(row)
    elif change.now - row.created > GIVE_UP_S:
        webhook.dropped += 1
        change.db.delete(row)
    else:
        row.due = change.now + backoff_s(row.attempts, first_s=FIRST_RETRY_S, longest_s=LONGEST_RETRY_S)
