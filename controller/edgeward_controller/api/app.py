"""Puts the routes together, and gives every error one shape."""

import logging
from importlib import import_module
from pkgutil import walk_packages

from litestar import Litestar, Response, Router
from litestar.datastructures import State
from litestar.di import Provide
from litestar.exceptions import HTTPException
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.openapi.spec import Components, SecurityScheme

from edgeward_controller.access.audit import AuditLog
from edgeward_controller.api import routes
from edgeward_controller.api.auditing import Auditing
from edgeward_controller.api.callers import AnyRequest, guard
from edgeward_controller.controller import Controller
from edgeward_controller.fleet.calls import Calls
from edgeward_controller.leases.checking import note_lease
from edgeward_protocol import __version__
from edgeward_protocol.errors import BadInput, EdgewardError, Failure, NotFound, TooLarge, Unreachable
from edgeward_system.redaction import redact

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 8 * 1024 * 1024


def create_app(controller: Controller) -> Litestar:
    calls = Calls(controller.publish, lambda: controller.membership.slot)
    modules = (found.name for found in walk_packages(routes.__path__, f"{routes.__name__}.") if not found.ispkg)
    handlers = [route for module in modules for route in import_module(module).ROUTES]
    return Litestar(
        route_handlers=[Router("/v1", route_handlers=handlers)],
        guards=[note_lease, guard],
        middleware=[Auditing],
        state=State({"controller": controller, "audit": AuditLog(controller.inventory)}),
        dependencies={
            "controller": Provide(lambda: controller, sync_to_thread=False),
            "calls": Provide(lambda: calls, sync_to_thread=False),
        },
        exception_handlers={Exception: _answer_error},
        request_max_body_size=MAX_BODY_BYTES,
        logging_config=None,
        # Only JSON: the pages that render it load their scripts from other hosts.
        openapi_config=OpenAPIConfig(
            title="Edgeward",
            version=__version__,
            path="/v1",
            render_plugins=[JsonRenderPlugin()],
            use_handler_docstrings=True,
            components=Components(security_schemes={"token": SecurityScheme(type="http", scheme="bearer")}),
            security=[{"token": []}],
        ),
    )


def _answer_error(request: AnyRequest, error: Exception) -> Response[Failure]:
    if isinstance(error, EdgewardError):
        return Response(Failure(error.code, redact(str(error))), status_code=error.http_status)
    if isinstance(error, RecursionError | UnicodeError):
        return Response(Failure(BadInput.code, "the request is nested too deeply, or is not UTF-8"), status_code=400)
    if isinstance(error, HTTPException) and error.status_code < 500:
        family = {404: NotFound, 413: TooLarge}.get(error.status_code, BadInput)
        details = [f"{item.get('key')}: {item.get('message')}" for item in error.extra or () if isinstance(item, dict)]
        message = "; ".join(details) or f"{request.method} {request.url.path}: {error.detail}"
        return Response(Failure(family.code, message), status_code=error.status_code)
    log.error("%s %s failed", request.method, request.url.path, exc_info=error)
    return Response(Failure(Unreachable.code, "the controller failed inside: its log has the cause"), status_code=500)
