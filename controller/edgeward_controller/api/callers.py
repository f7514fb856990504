"""Who is calling. A route names the least role that it needs; one that names none is for admins."""

import time
from typing import Any

from litestar import Request
from litestar.connection import ASGIConnection
from litestar.handlers import BaseRouteHandler

from edgeward_controller.access.tokens import check_token, find_token
from edgeward_controller.controller import Controller
from edgeward_protocol.api.access import Caller
from edgeward_protocol.errors import BadInput, Forbidden, Unauthenticated
from edgeward_protocol.mqtt.topics import is_device_id
from edgeward_protocol.tokens import parse_token

AnyRequest = Request[Any, Any, Any]

PUBLIC, DEVICE, VIEWER, OPERATOR = ({"role": role} for role in ("public", "device", "viewer", "operator"))
OPENAPI_PATH = "/v1/openapi.json"
PEER = "peer"
"""The key in a request's state for the name in its client certificate."""

_RANKS = ("join", "viewer", "operator", "admin")


def guard(connection: ASGIConnection[Any, Any, Any, Any], handler: BaseRouteHandler) -> None:
    needed = "public" if connection.scope["path"] == OPENAPI_PATH else handler.opt.get("role", "admin")
    if needed == "device":
        if not is_device_id(connection.state.get(PEER) or ""):
            raise Unauthenticated("this route is for devices, which show their certificate")
    elif needed != "public":
        caller = connection.state.caller = _caller(connection)
        if _RANKS.index(caller.role) < _RANKS.index(needed):
            raise Forbidden(
                f"the token's role is {caller.role}, and this needs {needed}: "
                f"ask an admin for `edgeward token create --role {needed}`"
            )


def caller_name(request: AnyRequest) -> str:
    return str(request.state.caller.name)


def calling_device(request: AnyRequest) -> str:
    return str(request.state[PEER])


def _caller(connection: ASGIConnection[Any, Any, Any, Any]) -> Caller:
    scheme, _, text = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise Unauthenticated('send a token in the header "Authorization: Bearer TOKEN"')
    try:
        token = parse_token(text)
    except BadInput as error:
        raise Unauthenticated(str(error)) from None
    controller: Controller = connection.app.state.controller
    with controller.inventory.read() as db:
        row = check_token(find_token(db, token.secret), time.time())
        return Caller(name=row.name, role=row.role, fleet=token.fleet)  # type: ignore[arg-type]
