"""The pipeline process, `python -m edgeward_inference.pipeline FOLDER`. It exits when its input closes."""

import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from edgeward_inference.pipeline.manager import PipelineManager
from edgeward_inference.serving.pipes import take_input, take_output
from edgeward_protocol.serving.pipeline import Configure, FetchPictures, PipelineMessage, Stop
from edgeward_system.pipe_rpc import PipeRpc

CHECK_EVERY_S, STEADY_CHECK_EVERY_S = 0.25, 1.0
"""Between two status messages, and between two looks for checkpoints that are due."""
CLOSE_S = 3.0


def main() -> None:
    # Ctrl-C and a service's SIGTERM reach the whole process group; the agent decides when the pipeline stops.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.excepthook = _exit_on_thread_error
    configured, reconfigured, stopping = threading.Event(), threading.Event(), threading.Event()

    def on_message(message: PipelineMessage, payload: bytes) -> None:
        if isinstance(message, Stop):
            stopping.set()
            return
        assert isinstance(message, Configure)
        manager.configure(message, payload)
        configured.set()
        reconfigured.set()

    def answer(message: PipelineMessage) -> tuple[PipelineMessage, bytes]:
        assert isinstance(message, FetchPictures)
        return manager.answer(message)

    def report() -> None:
        configured.wait()
        while True:
            reconfigured.clear()
            agent.notify(manager.status())
            reconfigured.wait(_pause_s(manager))

    def save() -> None:
        while True:
            manager.save()
            time.sleep(_pause_s(manager))

    requests, agent = take_input(), PipeRpc(take_output(), on_message, answer)
    manager = PipelineManager(agent, Path(sys.argv[1]))
    for job in (report, save):
        threading.Thread(target=job, daemon=True).start()
    try:
        agent.listen(requests)
    except Exception:
        traceback.print_exc()
        os._exit(1)
    threading.Timer(CLOSE_S, os._exit, (1,)).start()
    manager.close(is_agent_alive=stopping.is_set())
    if configured.is_set():
        agent.notify(manager.status())
    os._exit(0)


def _pause_s(manager: PipelineManager) -> float:
    return STEADY_CHECK_EVERY_S if manager.is_steady else CHECK_EVERY_S


def _exit_on_thread_error(failure: threading.ExceptHookArgs) -> None:
    """Exit, so that the agent starts a new pipeline. A dead thread would stall its source for ever."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


if __name__ == "__main__":
    main()
