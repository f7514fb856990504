"""The chain of trust documents. The controller stores and serves it, but only a root key extends it."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from edgeward_bundles.trust.chain import advance, read_document
from edgeward_controller.inventory.change import Change
from edgeward_controller.inventory.devices import all_devices
from edgeward_controller.inventory.tables import TrustRow
from edgeward_protocol.errors import BadInput
from edgeward_protocol.trust import Envelope, TrustChain, TrustDocument


def trust_chain(db: Session) -> TrustChain:
    return TrustChain(tuple(db.scalars(select(TrustRow.envelope).order_by(TrustRow.version))))


def current_trust(db: Session) -> TrustDocument:
    return read_document(db.scalars(select(TrustRow.envelope).order_by(TrustRow.version.desc()).limit(1)).one())


def extend_trust(change: Change, envelope: Envelope, own_ca: str, by: str) -> None:
    document = advance(current_trust(change.db), [envelope])
    if own_ca not in document.cas or not document.root_keys:
        raise BadInput("the trust document must keep a root key and this controller's CA, or the fleet would be lost")
    change.db.add(TrustRow(version=document.version, envelope=envelope))
    change.fleet.trust_version = document.version
    for device in all_devices(change.db):
        change.new_generation(device)
    change.record("trust", f"{by}: added trust document {document.version}")
