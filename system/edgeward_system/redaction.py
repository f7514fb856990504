"""Makes text safe to show: no secrets, and no control codes for a terminal to obey."""

import re

from edgeward_protocol.tokens import TOKEN_PATTERN

_URL_PASSWORD = re.compile(r"(://[^\s:/@]*):\S*@")


def redact(text: str) -> str:
    return _URL_PASSWORD.sub(r"\1:***@", TOKEN_PATTERN.sub("<token>", text))


def printable(text: str) -> str:
    """Control characters become their escapes, such as `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
