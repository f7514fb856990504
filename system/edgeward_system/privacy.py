"""Keeps libraries from calling home."""

import os

_SWITCHES = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def silence_runtimes() -> None:
    """The libraries read these as they are imported, so this must come first. Child processes inherit them."""
    os.environ.update(_SWITCHES)
