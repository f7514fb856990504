"""Read-only queries with which a fleet file is checked and compared with the fleet."""

from typing import Annotated

from msgspec import Meta, Struct

from edgeward_protocol.api.alerts import RuleChange, WebhookRequest
from edgeward_protocol.api.sources import SourceAddition
from edgeward_protocol.mqtt.sources import MAX_URL_CHARACTERS, Source
from edgeward_protocol.names import Word

MAX_AT_ONCE = 500


class SourceRule(Struct, frozen=True, kw_only=True):
    """All that was said for one selector about one source. It also holds for devices that come to match later."""

    selector: str
    workload: str
    name: str
    source: Source | None
    """Without its password. None if the selector only changes or removes what another one gives."""


class Draft(Struct, frozen=True, kw_only=True):
    """Parts of a file, to be checked as if they were sent."""

    rules: Annotated[tuple[RuleChange, ...], Meta(max_length=MAX_AT_ONCE)] = ()
    sources: Annotated[tuple[SourceAddition, ...], Meta(max_length=MAX_AT_ONCE)] = ()
    webhooks: Annotated[tuple[WebhookRequest, ...], Meta(max_length=MAX_AT_ONCE)] = ()


class HeldUrl(Struct, frozen=True, kw_only=True):
    """The question whether a source or a webhook has just this URL, whose secret is never shown."""

    name: Word
    url: Annotated[str, Meta(max_length=MAX_URL_CHARACTERS)]
    """Or the path of a source's sub-stream."""
    workload: Word | None = None
    """None for a webhook."""
    device: str | None = None
    """The id of the device that has the source."""
    selector: str | None = None
    """Or else the selector of its rule."""


class HeldUrls(Struct, frozen=True):
    """Several such questions in one request."""

    urls: Annotated[tuple[HeldUrl, ...], Meta(max_length=MAX_AT_ONCE)]
