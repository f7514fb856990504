"""A bundle's own preprocessing and postprocessing, as a worker or a build calls them."""

import os
import sys
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from edgeward_bundles.task import CODE_FOLDER, DEFAULT_TIMEOUT_S, Task
from edgeward_inference.sandbox.messages import ImportCode, Message, Postprocess, Preprocess, Reply
from edgeward_inference.sandbox.process import Sandbox
from edgeward_inference.sandbox.user_results import why_invalid
from edgeward_inference.tensors import Array, Tensors
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.serving.calls import Result

_START_S = 60.0
"""For Python and NumPy to load from a cold SD card, on top of the code's own time."""


class CodeFailed(EdgewardError):
    """The bundle's own code raised, crashed, hung or gave an invalid result."""


def memory_limit() -> int | None:
    """Return half of the machine's memory, so that code which leaks fails before it starves the agent."""
    if sys.platform == "linux":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return None


class CustomCode:
    """Calls a custom task's functions in a sandbox, which it starts anew after a crash or a hang."""

    def __init__(self, files: Path, task: Task, *, is_confined: bool = True) -> None:
        """Import the code from the folder of a bundle's files. Raises EdgewardError, with the code's traceback."""
        assert task.code
        self._folder, self._is_confined = files / CODE_FOLDER, is_confined
        self._import = ImportCode(entry=task.code)
        self._timeout_s = task.timeout_s or DEFAULT_TIMEOUT_S
        self._lock = threading.Lock()
        self._start()

    def preprocess(self, given: Mapping[str, Image.Image | Array]) -> Tensors:
        """Return the model's inputs for each camera's picture."""
        pictures = tuple(name for name, value in given.items() if isinstance(value, Image.Image))
        return self._ask(Preprocess(pictures=pictures), {name: np.asarray(value) for name, value in given.items()})[1]

    def postprocess(self, outputs: Tensors, request: Postprocess) -> tuple[Result, ...]:
        """Return the results in a model's outputs, best first."""
        results = self._ask(request, outputs)[0].results[: request.top_k]
        # The sandbox has checked them too, but the code could have got round that.
        if why := next(filter(None, (why_invalid(result, request.size) for result in results)), ""):
            raise CodeFailed(f"{self._import.entry} gave a result whose {why}")
        return results

    def close(self) -> None:
        self._sandbox.close()

    def _start(self) -> None:
        # The model has the other cores.
        environment = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        self._sandbox = Sandbox(
            self._import.entry,
            self._folder,
            environment=environment,
            memory_bytes=memory_limit(),
            is_confined=self._is_confined,
        )
        weakref.finalize(self, self._sandbox.close)
        try:
            self.has_preprocess = self._sandbox.ask(self._import, {}, _START_S + self._timeout_s)[0].has_preprocess
        except EdgewardError:
            self.close()
            raise

    def _ask(self, request: Message, arrays: Tensors) -> tuple[Reply, Tensors]:
        with self._lock:
            try:
                if not self._sandbox.is_alive:
                    self.close()
                    self._start()
                return self._sandbox.ask(request, arrays, self._timeout_s)
            except EdgewardError as error:
                # As BadInput it would not count against the version.
                raise CodeFailed(str(error)) from None
