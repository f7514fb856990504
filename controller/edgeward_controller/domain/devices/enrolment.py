"""Enrols devices and renews their certificates. A joining device cannot choose a name or label that would get it a
camera or a model.
"""

import hmac
import secrets
from collections.abc import Iterator, Mapping

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from sqlalchemy import select
from sqlalchemy.orm import Session

from edgeward.home import ControllerFolder
from edgeward_controller.domain.access.certificates import (
    DEVICE_LIFE,
    certificate_pem,
    requested_key,
    require_p256,
    stored_key,
)
from edgeward_controller.domain.access.revocation import refuse_revoked
from edgeward_controller.domain.access.tables import TokenRow
from edgeward_controller.domain.access.tokens import check_token, find_token
from edgeward_controller.domain.access.trust import current_trust, held_authorities
from edgeward_controller.domain.sources.tables import SourceAction, SourceRuleRow
from edgeward_controller.store.devices import adopt_device, free_name, name_is_taken
from edgeward_controller.store.locks import Lock, lock
from edgeward_controller.store.scopes import parse_stored
from edgeward_controller.store.tables import AwaitedRow, DeploymentRow, DeviceRow, FleetRow
from edgeward_controller.store.unit_of_work import UnitOfWork
from edgeward_protocol.api.access import Enrolled, Enrolment, Renewal, renewal_message
from edgeward_protocol.api.deployments import Action
from edgeward_protocol.errors import Conflict, Forbidden, Unauthenticated
from edgeward_protocol.mqtt.topics import DEVICE_ID_DIGITS, is_device_id
from edgeward_protocol.names import check_device_name, check_labels, normalized
from edgeward_protocol.selectors import Selector
from edgeward_protocol.source_urls import redact_sub_stream, redact_url


def decisive_claim(selector: Selector, granted: Mapping[str, str], claimed: Mapping[str, str]) -> str | None:
    """Return the key of a claimed label, or `name`, without which the selector would not match.

    A term on any other key, such as a capability, may come to hold once the device reports, and so counts as holding.
    """
    before = {key: [value] for key, value in granted.items()}
    after = {key: [value] for key, value in claimed.items()} | before
    known = Selector(selector.names, tuple(term for term in selector.terms if term.key in after))
    if not known.matches(after):
        return None
    by_name = "name" if selector.names and "name" not in granted else None
    return next((term.key for term in known.terms if not term.holds(before)), by_name)


def check_claims(db: Session, granted: Mapping[str, str], claimed: Mapping[str, str]) -> None:
    """Check the labels, and the name under the key `name`, that a device asks for beyond what it is granted.

    Raises:
        Forbidden: One of them draws a source or a deployment.
    """
    for key in claimed.keys() & granted.keys():
        if claimed[key] != granted[key]:
            raise Forbidden(f'the token fixes {key} as "{granted[key]}": leave out {_flag(key, claimed[key])}')
    if claimed.keys() <= granted.keys():
        return
    for text, has_password in _grants(db, {**claimed, **granted}["name"]):
        selector = parse_stored(text)
        facts = granted if has_password else {"name": claimed.get("name", ""), **granted}
        if decisive := decisive_claim(selector, facts, claimed):
            flag = _flag(decisive, claimed[decisive]).replace("--name", "--device")
            raise Forbidden(
                f'{decisive} "{claimed[decisive]}" draws cameras or models, so a device cannot choose it: '
                f"ask an admin for `edgeward token create {flag}`"
            )


def _grants(db: Session, name: str) -> Iterator[tuple[str, bool]]:
    """Yield the selector of each source and deployment, and whether it hands out a password."""
    rules = select(SourceRuleRow.selector, SourceRuleRow.url, SourceRuleRow.settings).where(
        SourceRuleRow.action != SourceAction.REMOVE, SourceRuleRow.device.is_(None) | (SourceRuleRow.device == name)
    )
    for selector, url, settings in db.execute(rules):
        if url:
            yield selector, redact_url(url) != url
        if settings.sub_stream:
            yield selector, redact_sub_stream(settings.sub_stream) != settings.sub_stream
    deployments = select(DeploymentRow.selector).where(DeploymentRow.action != Action.REMOVE.value).distinct()
    yield from ((selector, False) for selector in db.scalars(deployments))


def _flag(key: str, value: str) -> str:
    return f"--name {value}" if key == "name" else f"--label {key}={value}"


CHALLENGE_LIFE_S = 300


def enrol(uow: UnitOfWork, folder: ControllerFolder, enrolment: Enrolment) -> Enrolled:
    """Enrol a device. A repeat with the same key, as after a lost answer, spends no second use of the token."""
    lock(uow.db, Lock.TRUST, shared=True)
    lock(uow.db, Lock.NAMES)
    token = find_token(uow.db, enrolment.secret)
    if token.role != "join":
        raise Forbidden(f"the token's role is {token.role}: a device needs one from plain `edgeward token create`")
    key = requested_key(enrolment.request)
    device = uow.db.scalar(select(DeviceRow).filter_by(public_key=_key_bytes(key)))
    refuse_revoked(device)
    if device is None:
        if uses := check_token(token, uow.now).uses_left:
            token.uses_left = uses - 1
        name, labels = _name_and_labels(uow, token, enrolment)
        device = DeviceRow(
            id=secrets.token_hex(DEVICE_ID_DIGITS // 2), name=name, labels=labels, hardware_ids=enrolment.hardware_ids
        )
        uow.db.add(device)
        uow.record("enrol", f"enrolled with the token {token.name}", device=device)
    return _issue_certificate(uow, folder, device, key)


def _name_and_labels(uow: UnitOfWork, token: TokenRow, enrolment: Enrolment) -> tuple[str, dict[str, str]]:
    """Return the name and labels of a new device. The imported list wins over what the device asks for."""
    numbers = enrolment.hardware_ids
    listed = uow.db.scalars(
        select(AwaitedRow).where(AwaitedRow.serial.in_(numbers) | AwaitedRow.mac.in_(numbers))
    ).all()
    if len(listed) > 1:
        raise Conflict(
            f"this board ({', '.join(numbers)}) is listed both as {listed[0].name} and as {listed[1].name}: "
            "correct the list, and import it again"
        )
    granted, claimed = token.labels or {}, {} if token.listed_only else check_labels(enrolment.labels)
    if listed:
        uow.db.delete(listed[0])
        name, granted = listed[0].name, granted | listed[0].labels
        claimed = {key: value for key, value in claimed.items() if key not in listed[0].labels}
        check_claims(uow.db, {**granted, "name": name}, claimed)
        return name, check_labels(claimed | granted)
    if token.listed_only:
        raise Forbidden(
            f"the token is for listed devices, and this board ({', '.join(numbers) or 'no serial number or MAC'}) "
            "is not awaited: add it with `edgeward device import`"
        )
    wanted = token.device_name if enrolment.name is None else check_device_name(enrolment.name)
    if wanted is not None and name_is_taken(uow.db, wanted):
        state, fix = "enrolled already", "take its place afterwards with `edgeward device replace`"
        if uow.db.get(AwaitedRow, wanted):
            state, fix = "awaited as other hardware", "correct the imported list"
        raise Conflict(f'a device called "{wanted}" is {state}: choose another --name, and if need be {fix}')
    name = wanted or check_device_name(free_name(uow.db, normalized(enrolment.host_name)))
    fixed = {"name": token.device_name} if token.device_name else {}
    check_claims(uow.db, granted | fixed, {**claimed, "name": name})
    return name, check_labels(claimed | granted)


def make_challenge(fleet: FleetRow, now: float) -> str:
    """Return a renewal challenge. It needs no storage, so asking for many costs the controller nothing."""
    return _challenge(fleet, str(int(now)))


def renew(uow: UnitOfWork, folder: ControllerFolder, renewal: Renewal) -> Enrolled:
    """Issue a new certificate to a device that has signed a fresh challenge with its enrolled key."""
    made = renewal.challenge.partition(".")[0]
    genuine = hmac.compare_digest(_challenge(uow.fleet, made).encode(), renewal.challenge.encode())
    if not genuine or abs(uow.now - int(made)) > CHALLENGE_LIFE_S:
        raise Unauthenticated("the renewal challenge is not a fresh one of this controller: ask for another")
    lock(uow.db, Lock.TRUST, shared=True)
    device = uow.db.get(DeviceRow, renewal.id)
    try:
        key = _enrolled_key(uow, folder, device, renewal)
        message = renewal_message(uow.fleet.name, renewal.id, renewal.challenge)
        key.verify(renewal.signature, message, ec.ECDSA(hashes.SHA256()))
    except (InvalidSignature, ValueError, TypeError, UnsupportedAlgorithm):
        raise Unauthenticated(f"the renewal is not signed by the enrolled key of device {renewal.id}") from None
    refuse_revoked(device)
    device = device or adopt_device(uow, renewal.id)
    device.hardware_ids = renewal.hardware_ids or device.hardware_ids
    uow.record("renew", "got a new certificate", device=device)
    return _issue_certificate(uow, folder, device, key)


def _issue_certificate(
    uow: UnitOfWork, folder: ControllerFolder, device: DeviceRow, key: ec.EllipticCurvePublicKey
) -> Enrolled:
    trust = current_trust(uow.db)
    authority = held_authorities(folder, trust)[-1]
    certificate = authority.issue(device.id, key, DEVICE_LIFE)
    # A replica that lacks the new CA's key must not count the device as done.
    device.renewal_due = bool(device.renewal_due) and authority.pem != trust.cas[-1]
    device.public_key, device.certificate_expires = _key_bytes(key), certificate.not_valid_after_utc.timestamp()
    return Enrolled(
        id=device.id, name=device.name, certificate=certificate_pem(certificate), endpoints=uow.fleet.endpoints
    )


def _challenge(fleet: FleetRow, made: str) -> str:
    return f"{made}.{hmac.digest(fleet.secret, f'challenge {made}'.encode(), 'sha256').hex()}"


def _enrolled_key(
    uow: UnitOfWork, folder: ControllerFolder, device: DeviceRow | None, renewal: Renewal
) -> ec.EllipticCurvePublicKey:
    if device and device.public_key:
        return stored_key(device.public_key)
    certificate = x509.load_pem_x509_certificate(renewal.certificate.encode())
    held = {one.certificate.subject: one.certificate for one in held_authorities(folder, current_trust(uow.db))}
    if certificate.issuer not in held:
        raise InvalidSignature
    certificate.verify_directly_issued_by(held[certificate.issuer])
    # Consumers hold this CA's certificates too.
    if not is_device_id(renewal.id) or certificate.subject.rfc4514_string() != f"CN={renewal.id}":
        raise InvalidSignature
    return require_p256(certificate.public_key())


def _key_bytes(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
