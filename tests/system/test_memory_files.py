import os
import sys
from pathlib import Path

import pytest

from edgeward_system.memory_files import memory_file


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has them")
def test_python_without_memfd_create_still_gets_a_memory_file(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with os.fdopen(memory_file("frames"), "wb", buffering=0) as file:
        file.write(b"pixels")
        assert Path(f"/proc/self/fd/{file.fileno()}").read_bytes() == b"pixels"
        assert not os.get_inheritable(file.fileno())
