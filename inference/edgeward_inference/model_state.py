"""The state of a temporal model: outputs that are fed back as inputs, kept apart for each stream of inputs."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from edgeward_inference.tensors import Tensors, dtype_named
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.serving.tensors import TensorSpec

MAX_STREAMS = 256
"""The stream that has been silent longest is forgotten first."""


def initial_state(links: Mapping[str, str], inputs: Sequence[TensorSpec]) -> Tensors:
    """Return zeros for each input that carries state. A dynamic dimension is 1."""
    return {
        spec.name: np.zeros(
            [size if isinstance(size, int) else 1 for size in spec.shape or ()], dtype_named(spec.dtype)
        )
        for spec in inputs
        if spec.name in links
    }


class ModelState:
    """The states of one loaded model. They end with it, so no version ever gets another's."""

    def __init__(self) -> None:
        self._states: OrderedDict[str, Tensors] = OrderedDict()
        self._lock = threading.Lock()

    def forget(self, stream: str) -> None:
        with self._lock:
            self._states.pop(stream, None)

    def step(self, run: Callable[[Tensors], Tensors], links: Mapping[str, str], zeros: Tensors, stream: str) -> Tensors:
        """Run the model on a stream's state, and keep the next one. The empty stream always starts from zeros.

        Args:
            run: Takes the state by input name, and returns all outputs.
            links: For each input that carries state, the output that feeds it.
            zeros: The state of a stream that has none yet.
            stream: Whose state it is.
        """
        if not stream:
            return run(zeros)
        with self._lock:
            state = self._states.get(stream, zeros)
        # A stream's steps come one at a time, and other streams need not wait for this one.
        outputs = run(state)
        with self._lock:
            if missing := [name for name in links.values() if name not in outputs]:
                raise EdgewardError(f'the state needs the output "{missing[0]}": the model gives {", ".join(outputs)}')
            self._states.pop(stream, None)
            # One NaN would spoil every later answer.
            if spoilt := [name for name in links.values() if np.isnan(outputs[name]).any()]:
                raise EdgewardError(f'the state "{spoilt[0]}" holds NaN, so it starts again from zeros')
            self._states[stream] = {name: outputs[output] for name, output in links.items()}
            while len(self._states) > MAX_STREAMS:
                self._states.popitem(last=False)
            return outputs
