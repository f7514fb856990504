"""A controller's folder in one zip file, and back."""

import shutil
import time
import zipfile
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from edgeward.home import ControllerFolder
from edgeward_bundles.manifest import check_path
from edgeward_controller.founding import new_folder
from edgeward_controller.inventory.change import Change
from edgeward_controller.inventory.database import Inventory
from edgeward_controller.inventory.devices import all_devices
from edgeward_protocol.errors import BadInput, Conflict, NotFound
from edgeward_system.durable import durable_file


def back_up(folder: ControllerFolder, target: Path) -> None:
    """The controller may be running. The inventory is copied first, so every blob that it names is there."""
    if not folder.inventory.exists():
        raise NotFound(
            f"{folder.path} holds no controller: run this where `edgeward serve` runs, with its EDGEWARD_HOME"
        )
    with (
        TemporaryDirectory(dir=folder.path) as scratch,
        closing(Inventory(folder.inventory)) as inventory,
        durable_file(target, private=True) as file,
        zipfile.ZipFile(file, "w", strict_timestamps=False) as archive,
    ):
        copy = Path(scratch) / folder.inventory.name
        inventory.copy_to(copy)
        archive.write(copy, copy.name, zipfile.ZIP_DEFLATED)
        for path in (*folder.path.glob("*.json"), *folder.path.glob("keys/*.pem"), *folder.blobs.glob("??/*")):
            archive.write(path, path.relative_to(folder.path).as_posix())


def restore(source: Path, folder: ControllerFolder) -> None:
    if folder.path.exists() and any(folder.path.iterdir()):
        raise Conflict(f"{folder.path} holds a controller already: restore into an empty EDGEWARD_HOME")
    try:
        with zipfile.ZipFile(source) as archive, new_folder(folder) as draft:
            for name in archive.namelist():
                with archive.open(name) as packed, durable_file(draft.path / check_path(name), private=True) as file:
                    shutil.copyfileobj(packed, file)
            if not (draft.inventory.exists() and draft.key("ca").exists() and draft.operator.exists()):
                raise zipfile.BadZipFile("it holds no controller")
            with closing(Inventory(draft.inventory)) as inventory:
                inventory.migrate()
                with inventory.write() as db:
                    _start_epoch(Change(db, time.time()))
    except zipfile.BadZipFile as error:
        raise BadInput(f"{source} is not a whole Edgeward backup ({error}): make one with `edgeward backup`") from None


def _start_epoch(change: Change) -> None:
    # With the time in it, two restores of one backup start different epochs.
    change.fleet.epoch = max(change.fleet.epoch + 1, int(change.now * 1000))
    change.fleet.restored_deployment = change.newest_deployment
    for device in all_devices(change.db):
        if device.restored_generation is None:
            device.restored_generation = device.generation
    change.record("restore", "the inventory was restored from a backup")
