"""`edgeward trust`."""

from collections.abc import Callable
from pathlib import Path

import click
from msgspec.structs import replace

from edgeward.bundles import split_reference
from edgeward.client import Client
from edgeward.commands.options import PATH, F
from edgeward.home import Home
from edgeward.releases import BuildOptions
from edgeward.trust import current_trust, extend_trust
from edgeward_bundles.trust.keys import create_signing_key, key_id, public_bytes, read_signing_key
from edgeward_protocol.errors import BadInput, NotFound
from edgeward_protocol.names import check_digest
from edgeward_protocol.trust import TrustDocument
from edgeward_system.commandline import json_option, print_json, say

SHORTEST_KEY_ID = 8


def _root_option(command: F) -> F:
    return click.option("--root-key", type=PATH, metavar="FILE", help="If it has been moved off the controller.")(
        command
    )


@click.group()
def trust() -> None:
    """Change signing keys, and withdraw releases. Each change is signed by the root key."""


@trust.command()
@json_option
def show(as_json: bool) -> None:
    """Show whom the fleet trusts."""
    _show(current_trust(Client().api), as_json)


@trust.command("add-key")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@_root_option
@json_option
def add_key(file: Path, root_key: Path | None, as_json: bool) -> None:
    """Let the key in FILE sign bundles. If there is no such file, a new key is made there."""

    def add(document: TrustDocument) -> TrustDocument:
        key = public_bytes(read_signing_key(file) if file.exists() else create_signing_key(file))
        return replace(document, bundle_keys=tuple(dict.fromkeys((*document.bundle_keys, key))))

    _extend(root_key, add, as_json)


@trust.command("remove-key")
@click.argument("identifier", metavar="ID")
@_root_option
@json_option
def remove_key(identifier: str, root_key: Path | None, as_json: bool) -> None:
    """Stop trusting a bundle key. What it signed keeps serving, and is taken by no further device."""

    def remove(document: TrustDocument) -> TrustDocument:
        kept = tuple(key for key in document.bundle_keys if not key_id(key).startswith(identifier))
        if len(identifier) < SHORTEST_KEY_ID or kept == document.bundle_keys:
            raise NotFound(f'no bundle key has the id "{identifier}": copy one from `edgeward trust show`')
        return replace(document, bundle_keys=kept)

    _extend(root_key, remove, as_json)


@trust.command()
@click.argument("what", metavar="NAME:VERSION|DIGEST")
@_root_option
@json_option
def withdraw(what: str, root_key: Path | None, as_json: bool) -> None:
    """Bar a release or a file for good. Devices that serve it go on until you roll them back."""
    if what.startswith("sha256:") or not split_reference(what):
        digest = check_digest(what)
    else:
        with Client().bundles.open(what, BuildOptions()) as release:
            digest = release.digest
    _extend(
        root_key,
        lambda document: replace(document, withdrawn=tuple(dict.fromkeys((*document.withdrawn, digest)))),
        as_json,
    )


def _extend(root_key: Path | None, change: Callable[[TrustDocument], TrustDocument], as_json: bool) -> None:
    root_key = root_key or Home.from_environment().controller.key("root")
    if not root_key.exists():
        raise BadInput(f"the root key is not at {root_key}: give --root-key")
    _show(extend_trust(Client().api, root_key, change), as_json)


def _show(document: TrustDocument, as_json: bool) -> None:
    keys = {
        kind: [key_id(key) for key in getattr(document, kind)] for kind in ("root_keys", "bundle_keys", "agent_keys")
    }
    if as_json:
        print_json({"fleet": document.fleet, "version": document.version, **keys, "withdrawn": document.withdrawn})
        return
    say(f"{document.fleet}, trust document {document.version}")
    for kind, values in {**keys, "withdrawn": list(document.withdrawn)}.items():
        for value in values:
            say(f"{kind.removesuffix('s').replace('_', ' '):11} {value}")
