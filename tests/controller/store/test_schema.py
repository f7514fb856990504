import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, select

from edgeward_controller.api.routes.bundles import requested_span
from edgeward_controller.domain.devices.serializers import describe_devices
from edgeward_controller.domain.sources.tables import SourceRuleRow
from edgeward_controller.scheduler.retention import EVENTS_KEPT_S, delete_expired
from edgeward_controller.store.database import Inventory
from edgeward_controller.store.schema import all_tables, revision_of, upgrade
from edgeward_controller.store.tables import DeviceRow, EventRow
from edgeward_controller.store.unit_of_work import UnitOfWork
from edgeward_protocol.api.sources import SettingsChange
from edgeward_protocol.errors import BadInput


def test_new_inventory_has_exactly_the_tables_of_this_release(tmp_path):
    with closing(Inventory(tmp_path / "a ?#% b.sqlite")) as inventory:
        inventory.migrate()
        inventory.migrate()
        with inventory.engine.connect() as connection:
            assert compare_metadata(MigrationContext.configure(connection), all_tables()) == []
            assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


def test_inventory_of_the_first_release_opens_with_every_row_whole(tmp_path):
    texts = {"labels": '{"site":"berlin"}', "former_names": "[]", "sessions": "[]", "identity": None}
    texts |= dict.fromkeys(("desired", "report", "failure"))
    with closing(Inventory(tmp_path / "inventory.sqlite")) as inventory:
        with inventory.engine.begin() as connection:
            upgrade(connection, "1")
            first = MetaData()
            first.reflect(connection)
            tables = [table for table in first.sorted_tables if table.name != "alembic_version"]
            for table in tables:
                values = {str: "{}", bytes: b"key", int: 1, float: 1.5, bool: True}
                row = {one.name: texts.get(one.name, values[one.type.python_type]) for one in table.columns}
                connection.execute(table.insert(), row)
            queries = {one.name: select(*(c for c in one.columns if c.name != "readings")) for one in tables}
            before = {name: connection.execute(query).one() for name, query in queries.items()}
        inventory.migrate()
        with inventory.read() as db, inventory.data.read() as data:
            assert len(tables) == 11
            assert {
                name: (data if name == "samples" else db).execute(one).one() for name, one in queries.items()
            } == before
            assert compare_metadata(MigrationContext.configure(db.connection()), all_tables()) == []
            (device,) = describe_devices(db, db.scalars(select(DeviceRow)).all(), 2)
            assert (device.labels, device.sources) == ({"site": "berlin"}, ())


def test_source_settings_that_schema_17_stored_in_the_clear_are_read_and_then_stored_encrypted(tmp_path):
    with closing(Inventory(tmp_path / "inventory.sqlite")) as inventory:
        # Schema 17 has the tables of 18.
        inventory.migrate()
        with inventory.engine.begin() as connection:
            connection.exec_driver_sql("UPDATE alembic_version SET version_num = '17'")
            connection.exec_driver_sql(
                "INSERT INTO source_rules (action, selector, workload, name, settings) VALUES (?, ?, ?, ?, ?)",
                ("add", "all", "w", "c", '{"max_fps":5.0}'),
            )
        inventory.migrate()
        with inventory.write() as db:
            rule = db.scalars(select(SourceRuleRow)).one()
            assert (revision_of(db.connection()), rule.settings) == ("18", SettingsChange(max_fps=5))
            rule.settings = SettingsChange(max_fps=5, sub_stream="/2?token=hush")
        with inventory.read() as db:
            assert db.scalar(select(SourceRuleRow.settings)).sub_stream == "/2?token=hush"
            assert "hush" not in db.connection().exec_driver_sql("SELECT settings FROM source_rules").scalar()


def test_inventory_of_a_newer_release_or_a_damaged_one_is_refused(tmp_path):
    path = tmp_path / "inventory.sqlite"
    with closing(Inventory(path)) as inventory:
        inventory.migrate()
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE alembic_version SET version_num = 'future'")
    with closing(Inventory(path)) as inventory, pytest.raises(BadInput, match="newer Edgeward"):
        inventory.migrate()
    path.write_bytes(b"not a database" * 100)
    with closing(Inventory(path)) as inventory, pytest.raises(BadInput, match="restore it from a backup"):
        inventory.migrate()


@pytest.mark.parametrize(
    ("header", "span"),
    [
        (None, None),
        ("bytes=0-", range(10)),
        ("bytes=2-4", range(2, 5)),
        ("bytes=2-400", range(2, 10)),
        ("bytes=-3", range(7, 10)),
        ("bytes=-30", range(10)),
        ("bytes=10-", range(0)),
        ("bytes=4-2", None),
        ("bytes=0-1,4-5", None),
        ("bytes=" + "9" * 5000 + "-", None),
    ],
)
def test_range_header(header, span):
    assert requested_span(header, 10) == span


def test_only_old_telemetry_is_forgotten(tmp_path):
    with closing(Inventory(tmp_path / "inventory.sqlite")) as inventory:
        inventory.migrate()
        with inventory.write() as db:
            change = UnitOfWork(db, 2 * EVENTS_KEPT_S)
            for age in (EVENTS_KEPT_S + 2, EVENTS_KEPT_S + 1, EVENTS_KEPT_S - 1):
                change.record("note", str(age), time=change.now - age)
        with inventory.write() as db:
            for _ in range(2):
                delete_expired(UnitOfWork(db, change.now))
            assert [event.message for event in db.query(EventRow)] == [str(EVENTS_KEPT_S - 1)]


def test_lost_data_plane_is_not_silently_replaced_by_an_empty_one(tmp_path):
    def migrate():
        with closing(Inventory(tmp_path / "inventory.sqlite")) as inventory:
            inventory.migrate()

    migrate()
    (tmp_path / "data.sqlite").unlink()
    with pytest.raises(BadInput, match=r"data\.sqlite is missing.*restore a backup"):
        migrate()
    (tmp_path / "data.sqlite").touch()
    migrate()
