"""The table of source rules."""

from enum import StrEnum

from sqlalchemy.orm import Mapped, mapped_column

from edgeward_controller.store.columns import Encrypted, EncryptedString
from edgeward_controller.store.tables import Row
from edgeward_protocol.api.sources import SettingsChange


class SourceAction(StrEnum):
    ADD = "add"
    SET = "set"
    REMOVE = "remove"


class SourceRuleRow(Row):
    __tablename__ = "source_rules"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    action: Mapped[str]
    selector: Mapped[str]
    device: Mapped[str | None] = mapped_column(index=True)
    """The selector again, if it is one plain name."""
    workload: Mapped[str]
    name: Mapped[str]
    url: Mapped[str | None] = mapped_column(EncryptedString())
    settings: Mapped[SettingsChange] = mapped_column(Encrypted(SettingsChange))
