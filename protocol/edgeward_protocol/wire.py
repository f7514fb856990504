"""JSON in and out of typed objects. Unknown fields are ignored, so that old programs read new messages."""

from types import UnionType
from typing import Any, TypeVar, overload

import msgspec

from edgeward_protocol.errors import BadInput

T = TypeVar("T")

# Sorted keys, so that equal values have equal bytes and digests.
encode = msgspec.json.Encoder(order="deterministic").encode


@overload
def decode(data: bytes | msgspec.Raw, kind: type[T], what: str) -> T: ...
@overload
def decode(data: bytes | msgspec.Raw, kind: UnionType, what: str) -> Any: ...
def decode(data: bytes | msgspec.Raw, kind: Any, what: str) -> Any:
    """`what` names the file or message in an error."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BadInput(f"{what} is not valid: {error}") from None
    except RecursionError:
        raise BadInput(f"{what} is nested too deeply") from None
