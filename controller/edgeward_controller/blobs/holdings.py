"""Which bundles still have their files. One that was deleted keeps its row, which histories refer to."""

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from edgeward_controller.agents.tables import KitBlobRow
from edgeward_controller.inventory.tables import BundleBlobRow, BundleRow
from edgeward_protocol.errors import NotFound

HAS_FILES = exists().where(BundleBlobRow.bundle == BundleRow.digest)


def has_files(db: Session, manifest: str) -> bool:
    return db.scalar(select(BundleBlobRow.blob).filter_by(bundle=manifest).limit(1)) is not None


def require_files(db: Session, manifest: str) -> None:
    if not has_files(db, manifest):
        bundle = db.get_one(BundleRow, manifest)
        raise NotFound(f"{bundle.name}:{bundle.version} was deleted by `edgeward gc`: push it again")


def referenced_blobs(db: Session) -> set[str]:
    return set(db.scalars(select(BundleBlobRow.blob).distinct())) | kit_blobs(db)


def kit_blobs(db: Session) -> set[str]:
    return set(db.scalars(select(KitBlobRow.blob).distinct()))
