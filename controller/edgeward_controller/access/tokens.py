"""Tokens for people, CI jobs and joining devices. The inventory keeps only their digests."""

import secrets

from sqlalchemy.orm import Session

from edgeward_bundles.trust.chain import read_document
from edgeward_bundles.trust.keys import key_id
from edgeward_controller.inventory.change import Change
from edgeward_controller.inventory.database import moment
from edgeward_controller.inventory.tables import TokenRow, TrustRow
from edgeward_protocol.api.access import IssuedToken, TokenRequest
from edgeward_protocol.errors import BadInput, Unauthenticated
from edgeward_protocol.tokens import Token
from edgeward_system.digests import digest_of

JOIN_LIFE_S = 24 * 3600
_FIX = "make a new one with `edgeward token create`"


def create_token(change: Change, request: TokenRequest, by: str) -> IssuedToken:
    joins = request.role == "join"
    if request.uses is not None and not joins:
        raise BadInput("only a join token has a number of uses: leave out --uses, or --role")
    secret = secrets.token_urlsafe(24)
    life_s = request.expires_s or (JOIN_LIFE_S if joins else None)
    row = TokenRow(
        digest=digest_of(secret.encode()),
        name=request.name or f"{request.role}-{secrets.token_hex(3)}",
        role=request.role,
        uses_left=(request.uses or 1) if joins else None,
        expires=change.now + life_s if life_s else None,
    )
    change.db.add(row)
    change.record("token", f"{by}: made the {row.role} token {row.name}")
    token = Token(
        role=request.role,
        fleet=change.fleet.name,
        api=change.fleet.endpoints.api,
        mqtt=change.fleet.endpoints.mqtt if joins else (),
        root=key_id(read_document(change.db.get_one(TrustRow, 1).envelope).root_keys[0]),
        trust_version=change.fleet.trust_version,
        secret=secret,
    )
    expires = moment(row.expires) if row.expires else None
    return IssuedToken(token=token.text(), name=row.name, role=request.role, uses=row.uses_left, expires=expires)


def find_token(db: Session, secret: str) -> TokenRow:
    if row := db.get(TokenRow, digest_of(secret.encode())):
        return row
    raise Unauthenticated(f"this controller does not know the token: {_FIX}")


def check_token(row: TokenRow, now: float) -> TokenRow:
    if row.expires is not None and row.expires <= now:
        raise Unauthenticated(f"the token expired on {moment(row.expires):%Y-%m-%d at %H:%M:%S} UTC: {_FIX}")
    if row.uses_left == 0:
        raise Unauthenticated(f"the join token is used up: {_FIX}, and --uses N for several devices")
    return row
