"""A controller in one zip file, and back. Whatever its back ends, the file holds SQLite and plain blobs."""

import shutil
import time
import zipfile
import zlib
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from edgeward.home import ControllerFolder
from edgeward_bundles.manifest import check_path
from edgeward_controller.back_ends import BackEnds, require_founded
from edgeward_controller.blobs.holdings import referenced_blobs
from edgeward_controller.blobs.store import BlobStore, blob_key
from edgeward_controller.founding import new_folder
from edgeward_controller.inventory.change import Change
from edgeward_controller.inventory.copying import copy_inventory, require_empty, snapshot
from edgeward_controller.inventory.database import Inventory
from edgeward_controller.inventory.devices import all_devices
from edgeward_protocol.errors import BadInput, Conflict
from edgeward_system.durable import durable_file

_BLOBS = "blobs/"


def back_up(folder: ControllerFolder, target: Path) -> list[str]:
    """The controller may be running. Returns the blobs that the inventory names, but that the store has lost."""
    require_founded(folder)
    if target.suffix != ".zip" and target.resolve().is_relative_to(folder.path.resolve()):
        raise BadInput(f"{target} is among the controller's own files: save the backup elsewhere, best on another disk")
    back_ends = BackEnds.of(folder)
    blobs = back_ends.blobs(folder)
    with (
        TemporaryDirectory(dir=folder.path) as scratch,
        closing(back_ends.inventory(folder)) as inventory,
        durable_file(target, private=True) as file,
        zipfile.ZipFile(file, "w", strict_timestamps=False) as archive,
    ):
        copy = Path(scratch) / folder.inventory.name
        snapshot(inventory, copy)
        with closing(Inventory(copy)) as copied, copied.read() as db:
            digests = sorted(referenced_blobs(db))
        archive.write(copy, copy.name, zipfile.ZIP_DEFLATED)
        for path in (*folder.path.glob("*.json"), *folder.path.glob("keys/*.pem")):
            if path != folder.back_ends:
                archive.write(path, path.relative_to(folder.path).as_posix())
        return [digest for digest in digests if not _add_blob(archive, blobs, digest)]


def restore(source: Path, folder: ControllerFolder, back_ends: BackEnds) -> None:
    if folder.path.exists() and any(folder.path.iterdir()):
        raise Conflict(f"{folder.path} holds a controller already: restore into an empty EDGEWARD_HOME")
    try:
        with zipfile.ZipFile(source) as archive, new_folder(folder) as draft:
            if back_ends.database:
                with closing(Inventory(back_ends.database)) as shared:
                    require_empty(shared)
            _unpack(archive, draft, back_ends.blobs(draft))
            with closing(Inventory(draft.inventory)) as inventory:
                inventory.migrate()
                with inventory.write() as db:
                    _start_epoch(Change(db, time.time()))
            if back_ends.database:
                with closing(Inventory(draft.inventory)) as inventory, closing(Inventory(back_ends.database)) as shared:
                    copy_inventory(inventory, shared)
                draft.inventory.unlink()
            back_ends.remember(draft)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise BadInput(f"{source} is not a whole Edgeward backup ({error}): make one with `edgeward backup`") from None


def _add_blob(archive: zipfile.ZipFile, blobs: BlobStore, digest: str) -> bool:
    if not blobs.has(digest):
        return False
    with archive.open(_BLOBS + blob_key(digest), "w", force_zip64=True) as packed:
        packed.writelines(blobs.read(digest, range(blobs.size(digest))))
    return True


def _unpack(archive: zipfile.ZipFile, draft: ControllerFolder, blobs: BlobStore) -> None:
    names = archive.namelist()
    if not {draft.inventory, draft.key("ca"), draft.operator} <= {draft.path / name for name in names}:
        raise zipfile.BadZipFile("it holds no controller")
    blobs.objects.check()
    for name in names:
        is_blob = check_path(name).startswith(_BLOBS)
        path = blobs.incoming / "blob" if is_blob else draft.path / name
        with archive.open(name) as packed, durable_file(path, private=True) as file:
            shutil.copyfileobj(packed, file)
        if is_blob:
            blobs.objects.put(name.removeprefix(_BLOBS), path)
    blobs.clear_incoming()


def _start_epoch(change: Change) -> None:
    # With the time in it, two restores of one backup start different epochs.
    change.fleet.epoch = max(change.fleet.epoch + 1, int(change.now * 1000))
    change.fleet.restored_deployment = change.newest_deployment
    for device in all_devices(change.db):
        if device.restored_generation is None:
            device.restored_generation = device.generation
    change.record("restore", "the inventory was restored from a backup")
