"""The controller's record of bench runs."""

import os
from pathlib import Path

from edgeward.api import Api
from edgeward_protocol.api.benches import BenchResult, BenchRun
from edgeward_protocol.errors import BadInput, EdgewardError, NotFound
from edgeward_protocol.names import MAX_VERSION_CHARACTERS


def suite_name(suite: str | os.PathLike[str]) -> str:
    """The last part of its path, less `.py`, so that it is the same in every checkout."""
    name = Path(os.path.abspath(suite)).name.removesuffix(".py")  # noqa: PTH100 - a link keeps its own name
    if not (0 < len(name) <= MAX_VERSION_CHARACTERS and name.isprintable()):
        raise BadInput(
            f'suite "{name[:80]}" is not valid: name it in 1 to {MAX_VERSION_CHARACTERS} printable characters'
        )
    return name


class Benches:
    def __init__(self, api: Api) -> None:
        self._api = api

    def __call__(self, name: str | None = None, *, suite: str | None = None, limit: int = 100) -> list[BenchResult]:
        """The newest first. `name` is a bundle's."""
        try:
            return self._api.get(list[BenchResult], "benches", name=name, suite=suite, limit=limit)
        except NotFound:
            raise EdgewardError("this controller is too old to keep bench runs: update it") from None

    def record(self, run: BenchRun) -> list[BenchResult]:
        return self._api.post(list[BenchResult], run, "benches")
