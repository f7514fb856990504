from types import SimpleNamespace

import pytest

from edgeward_agent.supervision.tenancy import Tenancy, Tenant
from edgeward_protocol.errors import EdgewardError
from tests.overlays.designs import Rig


def test_nothing_is_programmed_under_a_worker_that_outlives_its_kill(tmp_path):
    rig = Rig(tmp_path, "zcu104")
    tenancy = Tenancy(rig.root, rig.state)

    def move_in(bundle, *, afresh=False):
        # No test can put a real process into an uninterruptible sleep.
        worker = SimpleNamespace(is_alive=True, was_stopped=False)
        tenancy.move_in(Tenant("adder", bundle.manifest().variants[0], worker), bundle, rig.capabilities, afresh=afresh)
        return worker

    first, second = rig.bundle("first"), rig.bundle("second")
    stuck = move_in(first)
    stuck.was_stopped = True
    for bundle in (first, second):
        with pytest.raises(EdgewardError, match="reboot the device"):
            move_in(bundle, afresh=True)
    assert (rig.designs, rig.programmings) == (["first"], 1)
    stuck.is_alive = False
    move_in(second)
    assert rig.designs == ["second"]
