"""Real servers on loopback. A test that needs one skips if its program is not installed."""

import os
import shutil
from pathlib import Path

import pytest


def program(name):
    places = [os.environ["PATH"], "/usr/sbin", *sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")))[-1:]]
    return shutil.which(name, path=os.pathsep.join(places)) or pytest.skip(f"{name} is not installed")
