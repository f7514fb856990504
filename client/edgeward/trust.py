"""Extends the fleet's chain of trust, with a root key that need never be on the controller."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from edgeward.api import Api
from edgeward_bundles.trust.chain import advance, read_document
from edgeward_bundles.trust.envelopes import is_signed, sign
from edgeward_bundles.trust.keys import public_bytes, read_signing_key
from edgeward_protocol.errors import BadInput
from edgeward_protocol.trust import TRUST_TYPE, TrustChain, TrustDocument
from edgeward_protocol.wire import encode


def current_trust(api: Api) -> TrustDocument:
    return read_document(api.get(TrustChain, "trust").documents[-1])


def verified_trust(api: Api, root_key: Path) -> TrustDocument:
    key, chain = read_signing_key(root_key), api.get(TrustChain, "trust").documents
    # A stolen controller could offer a document of its own making, hoping to have it countersigned.
    signed_by_us = [n for n, one in enumerate(chain) if is_signed(one, TRUST_TYPE, [public_bytes(key)])]
    if not signed_by_us:
        raise BadInput(f"{root_key} is not a root key of this fleet")
    return advance(read_document(chain[signed_by_us[0]]), chain[signed_by_us[0] + 1 :])


def extend_trust(api: Api, root_key: Path, change: Callable[[TrustDocument], TrustDocument]) -> TrustDocument:
    current = verified_trust(api, root_key)
    document = replace(change(current), version=current.version + 1)
    api.post(TrustChain, sign(TRUST_TYPE, encode(document), read_signing_key(root_key)), "trust")
    return document
