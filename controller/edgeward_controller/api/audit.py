"""Middleware that writes every request that may change something, and every refusal, to the audit log."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

import msgspec
from anyio import to_thread
from litestar.types import ASGIApp, Receive, Scope, Send

from edgeward_controller.api.auth import PEER
from edgeward_controller.domain.access.audit import AuditEvent, AuditLog
from edgeward_protocol.api.audit import Outcome
from edgeward_protocol.errors import Failure
from edgeward_protocol.selectors import brief
from edgeward_system.redaction import printable, redact

log = logging.getLogger(__name__)

FLUSH_AFTER_S = 1.0
MAX_READ_BYTES = 1024 * 1024
MAX_TEXT_CHARACTERS = 500

# Only what is named here is copied from a request, so no field that is added later can put a secret into the log.
_SHOWN = {
    *("action", "count", "device", "dry_run", "expires_s", "host_name", "id", "labels", "listed_only", "name", "old"),
    *("pinned", "readmit", "reason", "role", "scope", "selector", "spare", "uses", "version", "workload"),
    *("kit", "passed", "suite", "variant"),
}
_LISTS = ("devices", "sources")
_FREQUENT = ("/calls", "/snapshots", "/renewals", "/farewells", "/tunings/polls")


class AuditMiddleware:
    """ASGI middleware that writes a change to the audit log before its response is sent."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._flush: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = bytearray()
        held: list[Any] = []

        async def receiving() -> Any:
            message: Any = await receive()
            if len(body) <= MAX_READ_BYTES and (body or message.get("body", b"")[:64].lstrip().startswith(b"{")):
                body.extend(message.get("body", b""))
            return message

        async def sending(message: Any) -> None:
            if message["type"] == "http.response.start" and _is_audited(scope, message["status"]):
                held.append(message)
                return
            if held:
                start = held.pop()
                await self._record(scope, _audit_event(scope, bytes(body), start["status"], message.get("body", b"")))
                await send(start)
            await send(message)

        await self._app(scope, receiving, sending)

    async def _record(self, scope: Any, event: AuditEvent) -> None:
        audit: AuditLog = scope["app"].state.audit
        wanted = event.outcome == "done" or (event.outcome == "failed" and event.token)
        if wanted and not scope["path"].endswith(_FREQUENT):
            try:
                return await to_thread.run_sync(audit.write, event)
            except Exception:
                log.exception("could not write the audit log, and will try again")
        audit.count(event, time.time())
        self._flush = self._flush or asyncio.create_task(self._flush_soon(audit))
        return None

    async def _flush_soon(self, audit: AuditLog) -> None:
        await asyncio.sleep(FLUSH_AFTER_S)
        self._flush = None
        try:
            await to_thread.run_sync(audit.flush, time.time())
        except Exception:
            log.exception("could not write the audit log, and will try again")


def _is_audited(scope: Any, status: int) -> bool:
    """Return whether to audit a request. Those open to viewers and devices, and challenges, change nothing."""
    if status in (401, 403):
        return True
    role = scope["route_handler"].opt.get("role")
    return (
        scope["method"] not in ("GET", "HEAD", "OPTIONS")
        and role not in ("viewer", "device")
        and not scope["path"].endswith("/challenges")
    )


def _audit_event(scope: Any, body: bytes, status: int, answer: bytes) -> AuditEvent:
    state, reason = scope["state"], ""
    caller = state.get("caller")
    outcome: Outcome = "refused" if status in (401, 403) else "failed" if status >= 400 else "done"
    if status >= 400:
        with suppress(msgspec.DecodeError):
            reason = msgspec.json.decode(answer, type=Failure).message
    return AuditEvent(
        caller=caller.name if caller else state.get(PEER),
        token=caller.id if caller else None,
        role=caller.role if caller else None,
        address=scope["client"][0] if scope.get("client") else "",
        action=_safe(f"{scope['method']} {scope['path']}"),
        details=_details(scope["query_string"], body),
        outcome=outcome,
        reason=_safe(reason),
    )


def _details(query: bytes, body: bytes) -> str:
    fields: dict[str, Any] = dict(parse_qsl(query.decode("latin-1")))
    with suppress(ValueError, RecursionError):
        fields |= msgspec.json.decode(body, type=dict)
    parts = []
    for key in _LISTS:
        if isinstance(items := fields.get(key), list):
            parts.append(f"{key}={len(items)}")
            fields |= items[0] if len(items) == 1 and isinstance(items[0], dict) else {}
    parts += [
        f"{key}={_value(value)}" for key, value in fields.items() if key in _SHOWN and value not in (None, "", {})
    ]
    return " ".join(part for part in map(_safe, parts) if part != "dry_run=False")[:MAX_TEXT_CHARACTERS]


def _value(value: object) -> str:
    if isinstance(value, dict):
        return ",".join(f"{key}={inner}" if isinstance(inner, str) else f"-{key}" for key, inner in value.items())
    return "..." if isinstance(value, list) else brief(str(value))


def _safe(text: str) -> str:
    """Redact text and then shorten it, since half a secret would no longer be recognized."""
    return printable(redact(text[: 16 * MAX_TEXT_CHARACTERS]))[:MAX_TEXT_CHARACTERS]
