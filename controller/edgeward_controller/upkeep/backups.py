"""A controller in one zip file, and back. Whatever its back ends, the file holds SQLite and plain blobs."""

import shutil
import sqlite3
import time
import zipfile
import zlib
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct
from sqlalchemy import select
from sqlalchemy.orm import Session

from edgeward.home import ControllerFolder
from edgeward_bundles.manifest import check_path
from edgeward_controller.back_ends import BackEnds, require_founded
from edgeward_controller.blobs.holdings import kit_blobs, referenced_blobs
from edgeward_controller.blobs.store import BlobStore, blob_key
from edgeward_controller.founding import new_folder
from edgeward_controller.inventory.change import Change
from edgeward_controller.inventory.copying import copy_inventory, fleet_in, require_empty, snapshot
from edgeward_controller.inventory.database import Inventory
from edgeward_controller.inventory.devices import all_devices
from edgeward_controller.inventory.tables import BundleBlobRow, BundleRow
from edgeward_protocol.errors import BadInput, Conflict, EdgewardError
from edgeward_system.archives import check_replaceable
from edgeward_system.digests import Hasher, digest_of_file
from edgeward_system.durable import durable_file

_BLOBS = "blobs/"


class Outcome(Struct, kw_only=True):
    file: str
    database: str
    store: str
    missing: list[str]
    """The blobs that the inventory names, but that are lost or damaged."""
    bundles: list[str]
    """Those that need one of them."""
    agent_kits: bool
    """Whether a kit does."""


def back_up(folder: ControllerFolder, target: Path) -> Outcome:
    """The controller may be running. An earlier backup at `target` stays if the inventory is not sound."""
    require_founded(folder)
    _check_target(folder, target)
    back_ends = BackEnds.of(folder)
    blobs = back_ends.blobs(folder)
    with (
        TemporaryDirectory(dir=folder.path) as scratch,
        closing(back_ends.inventory(folder)) as inventory,
        closing(Inventory(copy := Path(scratch) / folder.inventory.name)) as copied,
        durable_file(target.resolve(), private=True) as file,
        zipfile.ZipFile(file, "w", strict_timestamps=False) as archive,
    ):
        _take_snapshot(inventory, copy)
        # Packed as it is, so that the release which wrote it can restore it. Only the copy is migrated, to be read.
        archive.write(copy, copy.name, zipfile.ZIP_DEFLATED)
        _migrate(copied, shown_as=inventory.name)
        for path in (*folder.path.glob("*.json"), *folder.path.glob("keys/*.pem")):
            if path != folder.back_ends:
                archive.write(path, path.relative_to(folder.path).as_posix())
        if lacking := _lacking(archive, folder):
            raise EdgewardError(f"{lacking[0]} is gone, and no backup can be restored without it: nothing was saved")
        with copied.read() as db:
            whole = [digest for digest in sorted(referenced_blobs(db)) if _add_blob(archive, blobs, digest)]
            return _outcome(db, whole, target, inventory.name, blobs.objects.name)


def restore(source: Path, folder: ControllerFolder, back_ends: BackEnds) -> Outcome:
    if folder.path.exists() and any(folder.path.iterdir()):
        raise Conflict(f"{folder.path} holds a controller already: restore into an empty EDGEWARD_HOME")
    database = str(folder.inventory)
    try:
        with zipfile.ZipFile(source) as archive, new_folder(folder) as draft:
            if back_ends.database:
                with closing(Inventory(back_ends.database)) as shared:
                    require_empty(shared)
                    database = shared.name
            blobs = back_ends.blobs(draft)
            _unpack(archive, draft, blobs)
            with closing(Inventory(draft.inventory)) as inventory:
                _migrate(inventory, shown_as=f"the inventory in {source}")
                with inventory.write() as db:
                    _start_epoch(Change(db, time.time()))
                    whole = list(filter(blobs.has, referenced_blobs(db)))
                    outcome = _outcome(db, whole, source, database, back_ends.blobs(folder).objects.name)
            if back_ends.database:
                with closing(Inventory(draft.inventory)) as inventory, closing(Inventory(back_ends.database)) as shared:
                    copy_inventory(inventory, shared)
                draft.inventory.unlink()
            back_ends.remember(draft)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise BadInput(f"{source} is not a whole Edgeward backup ({error}): make one with `edgeward backup`") from None
    return outcome


def _check_target(folder: ControllerFolder, target: Path) -> None:
    if target.suffix != ".zip" and target.resolve().is_relative_to(folder.path.resolve()):
        raise BadInput(f"{target} is among the controller's own files: save the backup elsewhere, best on another disk")
    check_replaceable(target, "a backup", {folder.inventory.name})


def _take_snapshot(inventory: Inventory, copy: Path) -> None:
    """SQLite copies pages without reading them, damaged ones too."""
    try:
        snapshot(inventory, copy)
        with closing(sqlite3.connect(copy)) as connection:
            (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.OperationalError as error:
        raise EdgewardError(
            f"cannot copy {inventory.name} ({error}): check the room and the rights in {copy.parents[1]}"
        ) from None
    except sqlite3.DatabaseError as error:
        verdict = str(error)
    if verdict != "ok":
        raise EdgewardError(
            f"{inventory.name} is damaged ({verdict.splitlines()[-1]}), so nothing was saved: restore an earlier backup"
        )


def _migrate(copy: Inventory, *, shown_as: str) -> None:
    try:
        copy.migrate()
    except BadInput as error:
        raise BadInput(str(error).replace(copy.name, shown_as)) from None
    if not fleet_in(copy):
        raise BadInput(f"{shown_as} holds no fleet: restore an earlier backup")


def _lacking(archive: zipfile.ZipFile, folder: ControllerFolder) -> list[Path]:
    held = {folder.path / name for name in archive.namelist()}
    return [path for path in (folder.inventory, folder.key("ca"), folder.operator) if path not in held]


def _outcome(db: Session, whole: Collection[str], file: Path, database: str, store: str) -> Outcome:
    missing = referenced_blobs(db).difference(whole)
    needs = db.execute(select(BundleRow.name, BundleRow.version, BundleBlobRow.blob).join(BundleBlobRow))
    return Outcome(
        file=str(file),
        database=database,
        store=store,
        missing=sorted(missing),
        bundles=sorted({f"{name}:{version}" for name, version, blob in needs if blob in missing}),
        agent_kits=not missing.isdisjoint(kit_blobs(db)),
    )


def _add_blob(archive: zipfile.ZipFile, blobs: BlobStore, digest: str) -> bool:
    """Whether it is whole. A damaged one shows only when it has been packed, so a restore leaves it out."""
    if not blobs.has(digest):
        return False
    hasher = Hasher()
    with archive.open(_BLOBS + blob_key(digest), "w", force_zip64=True) as packed:
        for chunk in blobs.read(digest, range(blobs.size(digest))):
            hasher.add([chunk])
            packed.write(chunk)
    return hasher.digest == digest


def _unpack(archive: zipfile.ZipFile, draft: ControllerFolder, blobs: BlobStore) -> None:
    if _lacking(archive, draft):
        raise zipfile.BadZipFile("it holds no controller")
    if any(entry.flag_bits & 1 for entry in archive.infolist()):
        raise zipfile.BadZipFile("it has a password")
    blobs.objects.check()
    # Other programs list the folders too, as when a backup was unpacked to take a key out, and packed again.
    for name in (entry.filename for entry in archive.infolist() if not entry.is_dir()):
        is_blob = check_path(name).startswith(_BLOBS)
        path = blobs.incoming / "blob" if is_blob else draft.path / name
        with archive.open(name) as packed, durable_file(path, private=True) as file:
            shutil.copyfileobj(packed, file)
        if is_blob and (key := name.removeprefix(_BLOBS)) == blob_key(digest_of_file(path)):
            blobs.objects.put(key, path)
    blobs.clear_incoming()


def _start_epoch(change: Change) -> None:
    # With the time in it, two restores of one backup start different epochs.
    change.fleet.epoch = max(change.fleet.epoch + 1, int(change.now * 1000))
    change.fleet.restored_deployment = change.newest_deployment
    for device in all_devices(change.db):
        if device.restored_generation is None:
            device.restored_generation = device.generation
    change.record("restore", "the inventory was restored from a backup")
