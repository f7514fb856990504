"""Statements on many rows at once, for both databases."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

from sqlalchemy import ClauseElement, Executable, Table
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from edgeward_controller.inventory.tables import Row

T = TypeVar("T")

MAX_LISTED = 10_000
"""In one `IN`: SQLite takes 32,766 parameters, and PostgreSQL 65,535."""


def upsert(db: Session, table: type[Row], rows: Iterable[tuple[object, ...]]) -> None:
    """Each row has a value for every column, in the table's order and as the driver takes it: JSON is text already.

    Straight to the driver, since SQLAlchemy's handling of a row costs more than the database's.
    """
    if given := list(rows):
        connection = db.connection()
        connection.exec_driver_sql(_upsert(connection.dialect.name, table.__table__), given)


def for_each(db: Session, statement: ClauseElement, rows: Iterable[tuple[object, ...]]) -> None:
    """As `upsert`, for a statement that is made once. Each row has its parameters in the order of its text."""
    if given := list(rows):
        connection = db.connection()
        connection.exec_driver_sql(_text(connection.dialect.name, statement), given)


def in_lists(values: Sequence[T]) -> Iterator[Sequence[T]]:
    return (values[start : start + MAX_LISTED] for start in range(0, len(values), MAX_LISTED))


def plain_rows(db: Session, query: Executable, values: Mapping[str, object] | None = None) -> Sequence[Any]:
    """The driver's own tuples, for the same reason. A `Json` column comes as its text."""
    with db.connection().execute(query, values) as result:
        return result.cursor.fetchall()


@cache
def _upsert(dialect: str, table: Table) -> str:
    module = sqlite if dialect == "sqlite" else postgresql
    statement = module.insert(table)
    changed = {column.name: statement.excluded[column.name] for column in table.columns if not column.primary_key}
    statement = statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=changed)
    return _text(dialect, statement)


@cache
def _text(dialect: str, statement: ClauseElement) -> str:
    module = sqlite if dialect == "sqlite" else postgresql
    return str(statement.compile(dialect=module.dialect(paramstyle="qmark" if module is sqlite else "format")))
