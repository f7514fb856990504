"""Typed JSON requests to the controller's HTTP API."""

import re
from typing import TypeVar
from urllib.parse import quote, urlencode

from edgeward.credentials import Credentials, connect
from edgeward_protocol.errors import BadInput
from edgeward_protocol.wire import decode, encode

T = TypeVar("T")

_RELATIONS = {"<=": "at most", "<": "below", ">=": "at least", ">": "above"}


def route(*parts: str, **query: object) -> str:
    """Build a path under /v1, leaving out query parameters that are None, and repeating those that are lists."""
    given = {key: value for key, value in query.items() if value is not None}
    try:
        return (
            "/v1/"
            + "/".join(quote(part, safe=":") for part in parts)
            + (f"?{urlencode(given, doseq=True)}" if given else "")
        )
    except UnicodeError as error:
        raise BadInput(f"{error.args[1]!r} is not valid text") from None


class Api:
    """Sends requests, and decodes each response as the given type. Request bodies are validated before sending."""

    def __init__(self, credentials: Credentials) -> None:
        self.connection = connect(credentials)

    def get(self, kind: type[T], /, *parts: str, **query: object) -> T:
        return self.connection.call("GET", route(*parts, **query), None, kind)

    def post(self, kind: type[T], body: object, *parts: str, **query: object) -> T:
        try:
            decode(encode(body), type(body), "the request")
        except BadInput as error:
            raise _readable_limit_error(error) from None
        except UnicodeError as error:
            raise BadInput(f"{error.args[1]!r} is not valid text") from None
        return self.connection.call("POST", route(*parts, **query), body, kind)


class SubClient:
    """The base class of a group of related calls, such as `client.leases`."""

    def __init__(self, api: Api) -> None:
        self._api = api


def _readable_limit_error(error: BadInput) -> BadInput:
    """Reword a validation error about a limit so that it names the command-line flag."""
    match = re.search(r"Expected `\w+`( of length)? ([<>]=?) (\S+) - at `\$\.(\S+)`", str(error))
    if match is None:
        return error
    length, relation, limit, path = match.groups()
    flag = (
        re.sub(r"^policy\.|^(sources\[\d+\]\.)?settings\.|_policy|_bytes$|_[sc]$", "", path)
        .replace("_", "-")
        .replace(".", "-")
    )
    if length and "Expected `array`" in match[0]:
        return BadInput(f"the number of {flag.rpartition('-')[2]} must be {_RELATIONS[relation]} {limit}")
    unit = " characters long" if length else " seconds" if path.endswith("_s") else ""
    return BadInput(f"--{flag} must be {_RELATIONS[relation]} {limit.removesuffix('.0')}{unit}")
