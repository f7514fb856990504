"""All that a test needs for drives, closed loops, LoadGen and scores, from one import."""

from edgeward_bench.drives.drive import Drive, Flawed
from edgeward_bench.drives.reading import read_drive
from edgeward_bench.replay.loadgen import LoadGenResult, loadgen
from edgeward_bench.replay.loop import Loop, Step, closed_loop
from edgeward_bench.replay.results import OutOfPace, Replay, ReplayBroken
from edgeward_bench.replay.running import replay
from edgeward_bench.scoring.labels import Labels, read_labels
from edgeward_bench.scoring.parity import Parity, parity
from edgeward_bench.scoring.score import Score, score, score_results
from edgeward_protocol.serving.replay import Degradation

__all__ = [
    "Degradation",
    "Drive",
    "Flawed",
    "Labels",
    "LoadGenResult",
    "Loop",
    "OutOfPace",
    "Parity",
    "Replay",
    "ReplayBroken",
    "Score",
    "Step",
    "closed_loop",
    "loadgen",
    "parity",
    "read_drive",
    "read_labels",
    "replay",
    "score",
    "score_results",
]
