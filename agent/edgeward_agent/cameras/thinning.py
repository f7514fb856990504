"""Which frames' results go to the controller. Applications on the device get them all."""

from msgspec import Struct

from edgeward_protocol.mqtt.desired import Results
from edgeward_protocol.wire import decode


class _Origin(Struct, frozen=True):
    workload: str
    source: str


class Thinning:
    def __init__(self) -> None:
        self._sent: dict[_Origin, float] = {}

    def passes(self, frame: bytes, wanted: Results, now: float) -> bool:
        """`frame` is a `FrameResults`, as JSON."""
        if isinstance(wanted, str):
            return wanted == "all"
        origin = decode(frame, _Origin, "a frame's results")
        if origin in self._sent and now < self._sent[origin] + wanted:
            return False
        self._sent[origin] = now
        return True
