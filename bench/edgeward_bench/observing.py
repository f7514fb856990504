"""Lets `edgeward bench` hear of each replay, score and figure, however a test came to make it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
Observation = tuple[object, ...]
"""A result, and then what it was made from."""

_listening: list[list[Observation]] = []


def observed(result: T, *sources: object) -> T:
    for heard in _listening:
        heard.append((result, *sources))
    return result


@contextmanager
def observations() -> Iterator[list[Observation]]:
    """Of all threads: a process runs one test at a time."""
    _listening.append([])
    try:
        yield _listening[-1]
    finally:
        _listening.pop()
