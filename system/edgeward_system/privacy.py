"""Keeps libraries from calling home."""

import os
import sys

_SWITCHES = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def silence_runtimes() -> None:
    """The libraries read these as they are imported, so this must come first. Child processes inherit them."""
    os.environ.update(_SWITCHES)
    # OpenVINO reports each import and has no switch. Without this package it takes a stub (ovc/telemetry_utils.py).
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
