"""Routes for trust, tokens and certificates."""

import time

from litestar import get, post
from sqlalchemy import select

from edgeward_controller.access import enrolment, tokens, trust
from edgeward_controller.api.callers import PUBLIC, VIEWER, AnyRequest, caller_name
from edgeward_controller.api.parts import TheController
from edgeward_controller.inventory.tables import FleetRow
from edgeward_protocol import __version__
from edgeward_protocol.api.access import Caller, Challenge, Enrolled, Enrolment, IssuedToken, Renewal, TokenRequest
from edgeward_protocol.trust import Envelope, TrustChain

PUBLIC_BODY_BYTES = 64 * 1024


@get("/health", opt=PUBLIC)
async def health() -> dict[str, str]:
    return {"status": "ok", "version": __version__}


@get("/trust", opt=PUBLIC, sync_to_thread=True)
def get_trust(controller: TheController) -> TrustChain:
    """The chain of trust documents, which verify themselves from the root key that a token pins."""
    with controller.inventory.read() as db:
        return trust.trust_chain(db)


@post("/trust", sync_to_thread=True)
def extend_trust(controller: TheController, request: AnyRequest, data: Envelope) -> TrustChain:
    with controller.change() as change:
        trust.extend_trust(change, data, controller.authority.pem, caller_name(request))
        return trust.trust_chain(change.db)


@get("/whoami", opt=VIEWER)
async def whoami(request: AnyRequest) -> Caller:
    caller: Caller = request.state.caller
    return caller


@post("/tokens", sync_to_thread=True)
def create_token(controller: TheController, request: AnyRequest, data: TokenRequest) -> IssuedToken:
    with controller.change() as change:
        return tokens.create_token(change, data, caller_name(request))


@post("/enrolments", opt=PUBLIC, sync_to_thread=True, request_max_body_size=PUBLIC_BODY_BYTES)
def enrol(controller: TheController, data: Enrolment) -> Enrolled:
    with controller.change() as change:
        return enrolment.enrol(change, controller.authority, data)


@post("/renewals/challenges", opt=PUBLIC, sync_to_thread=True)
def challenge(controller: TheController) -> Challenge:
    with controller.inventory.read() as db:
        return Challenge(challenge=enrolment.make_challenge(db.scalars(select(FleetRow)).one(), time.time()))


@post("/renewals", opt=PUBLIC, sync_to_thread=True, request_max_body_size=PUBLIC_BODY_BYTES)
def renew(controller: TheController, data: Renewal) -> Enrolled:
    """Needs no client certificate, since the device's may have expired."""
    with controller.change() as change:
        return enrolment.renew(change, controller.authority, data)


ROUTES = [health, get_trust, extend_trust, whoami, create_token, enrol, challenge, renew]
