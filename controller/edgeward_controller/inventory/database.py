"""Opens the inventory, and brings it up to this release's schema."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from sqlalchemy import Connection, Engine, event
from sqlalchemy.exc import DatabaseError, DBAPIError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolExhausted
from sqlalchemy.orm import Session

from edgeward_controller.inventory.mirror import Mirror
from edgeward_controller.inventory.schema import NewerSchema, bring_up_to_date
from edgeward_controller.inventory.sqlite import open_sqlite, open_sqlite_writer
from edgeward_controller.urls import parse_url
from edgeward_protocol.errors import BadInput, Unreachable

# SQLSTATE: a lost connection, a lack of resources, a shutdown, and a standby that is not promoted yet.
_PASSING = ("08", "53", "57P", "25006")


class Inventory:
    def __init__(self, place: Path | str) -> None:
        """A file of SQLite, or a URL of PostgreSQL."""
        self.is_shared = isinstance(place, str)
        if isinstance(place, str):
            form = "postgresql://USER:PASSWORD@HOST[:PORT]/NAME"
            url = parse_url(place, ("postgresql", "postgres", "postgresql+psycopg"), "--database", form)
            from edgeward_controller.inventory.postgresql import open_postgresql

            self.name, self.engine = str(url), open_postgresql(url)
            # A snapshot would date from before the wait for the lock.
            self._unlocked: Engine = self.engine.execution_options(isolation_level="READ COMMITTED")
        else:
            self.name, self.engine = str(place), open_sqlite(place)
            self._unlocked = open_sqlite_writer(place)
        self._writer = self._unlocked.execution_options(writes=True)
        # SQLite's own wait for the write lock polls, and can starve a writer. In PostgreSQL each takes a connection.
        self._writing = threading.Lock()
        self._mirror = Mirror()
        event.listen(self.engine, "invalidate", self._mirror.forget)

    def migrate(self) -> None:
        try:
            with self.write() as db:
                bring_up_to_date(db.connection())
        except NewerSchema:
            raise BadInput(f"{self.name} was written by a newer Edgeward: upgrade this one to open it") from None
        except DatabaseError as error:
            fix = "give Edgeward an empty database that its user owns" if self.is_shared else "restore it from a backup"
            raise BadInput(f"{self.name} cannot be opened ({_cause(error)}): {fix}") from None

    @contextmanager
    def read(self) -> Iterator[Session]:
        """Sees one moment, whatever is written meanwhile."""
        with self._reaching(), Session(self.engine, info={"mirror": self._mirror}) as db:
            yield db

    @contextmanager
    def write(self) -> Iterator[Session]:
        """One at a time, across all replicas. Commits when the block ends, and changes nothing if it raises."""
        session = Session(self._writer, expire_on_commit=False, info={"mirror": self._mirror})
        with self._reaching(), self._writing, session as db:
            with db.begin():
                yield db
            self._mirror.committed(db)

    @contextmanager
    def beside_writers(self) -> Iterator[Connection]:
        """In PostgreSQL, waits for no write lock: for rows that are the caller's alone."""
        with self._reaching(), self._unlocked.begin() as connection:
            yield connection

    def close(self) -> None:
        self.engine.dispose()
        self._unlocked.dispose()

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except PoolExhausted:
            raise Unreachable(f"all connections to the database {self.name} are busy: try again soon") from None
        except DBAPIError as error:
            state = getattr(error.orig, "sqlstate", None)
            passing = state.startswith(_PASSING) if state else isinstance(error, OperationalError)
            # During a move, the failure may be the other inventory's.
            if self.is_shared and hasattr(error.orig, "sqlstate") and (passing or error.connection_invalidated):
                raise Unreachable(f"cannot use the database {self.name}: {_cause(error)}") from None
            raise


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _cause(error: DBAPIError) -> str:
    return str(error.orig).partition("\n")[0]
