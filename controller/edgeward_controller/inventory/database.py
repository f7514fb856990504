"""Opens the inventory, and brings it up to this release's schema."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, create_engine, event
from sqlalchemy.exc import DatabaseError
from sqlalchemy.orm import Session

from edgeward_protocol.errors import BadInput


class Inventory:
    def __init__(self, path: Path) -> None:
        self.path = path
        # An error would otherwise quote its statement's values, and with them cameras' passwords.
        self.engine = create_engine(URL.create("sqlite", database=str(path)), max_overflow=-1, hide_parameters=True)
        # SQLite's own wait for the write lock polls, and can starve a writer.
        self._writing = threading.Lock()
        event.listen(self.engine, "connect", _prepare)
        event.listen(self.engine, "begin", _begin)

    def migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", "edgeward_controller.inventory:migrations")
        try:
            with self.engine.execution_options(writes=True).begin() as connection:
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
        except CommandError:
            raise BadInput(f"{self.path} was written by a newer Edgeward: upgrade this one to open it") from None
        except DatabaseError as error:
            raise BadInput(f"{self.path} cannot be opened ({error.orig}): restore it from a backup") from None

    @contextmanager
    def read(self) -> Iterator[Session]:
        """Sees one moment, whatever is written meanwhile."""
        with Session(self.engine) as db:
            yield db

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Commits when the block ends, and changes nothing if it raises."""
        engine = self.engine.execution_options(writes=True)
        with self._writing, Session(engine, expire_on_commit=False) as db, db.begin():
            yield db

    def copy_to(self, path: Path) -> None:
        with closing(sqlite3.connect(self.path)) as source, closing(sqlite3.connect(path)) as copy:
            source.backup(copy)

    def close(self) -> None:
        self.engine.dispose()


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _prepare(connection: sqlite3.Connection, _record: object) -> None:
    # Left to itself, the driver starts a transaction only at the first write, and never around a schema change.
    connection.isolation_level = None
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "busy_timeout=30000"):
        connection.execute(f"PRAGMA {pragma}")


def _begin(connection: Connection) -> None:
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")
