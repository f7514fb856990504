import socket
from itertools import count

import pytest

from tests.fleet.site import Site

_numbers = count(1)


@pytest.fixture
def site(tmp_path):
    """A controller of the test's own, with no devices yet."""
    with Site(tmp_path) as site:
        yield site


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """ryzen-1 and ryzen-2 in Berlin and epyc-1 in Paris, for tests that harm neither them nor the controller."""
    with Site(tmp_path_factory.mktemp("shared"), {"ryzen": 2, "epyc": 1}, {"site": "berlin"}) as site:
        site.client.label("epyc-1", {"site": "paris"})
        yield site


@pytest.fixture
def name(shared):
    """A workload name that is new on the shared fleet, and is taken off it afterwards."""
    name = f"workload-{next(_numbers)}"
    yield name
    if name in shared.client.workloads():
        shared.client.remove(name)


@pytest.fixture
def closed_port():
    """Bound and never listened on, so that nothing else can take it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]
