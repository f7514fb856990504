"""Statements on many rows at once, for both databases."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

from sqlalchemy import Insert, Table
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from edgeward_controller.inventory.tables import Row

T = TypeVar("T")

MAX_LISTED = 10_000
"""In one `IN`: SQLite takes 32,766 parameters, and PostgreSQL 65,535."""


def upsert(db: Session, table: type[Row], rows: Iterable[Sequence[Any]]) -> None:
    """Each row has a value for every column, in the table's order."""
    names = table.__table__.columns.keys()
    if given := [dict(zip(names, row, strict=True)) for row in rows]:
        db.connection().execute(_upsert(db.get_bind().dialect.name, table.__table__), given)


def in_lists(values: Sequence[T]) -> Iterator[Sequence[T]]:
    return (values[start : start + MAX_LISTED] for start in range(0, len(values), MAX_LISTED))


@cache
def _upsert(dialect: str, table: Table) -> Insert:
    statement = sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)
    changed = {column.name: statement.excluded[column.name] for column in table.columns if not column.primary_key}
    return statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=changed)
