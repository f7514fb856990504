import os
from contextlib import ExitStack
from functools import partialmethod
from unittest.mock import patch

import pytest

from edgeward_sim.fleet.local_controller import LocalController
from tests.backends.servers import Postgres, Rabbits, Seaweed, program
from tests.fleet.site import Site


@pytest.fixture(scope="package", autouse=True)
def _no_cloud():
    """The client for S3 is never to look for keys or settings elsewhere."""
    with patch.dict(os.environ, AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull):
        yield


@pytest.fixture(scope="package")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="package")
def seaweed(_no_cloud):
    with Seaweed() as server:
        yield server


@pytest.fixture(scope="module")
def stack(request, tmp_path_factory):
    """A site with one simulated device, ryzen-1, on the back ends that the parameter stands for.

    embedded: as at a first start. mosquitto: with PostgreSQL and S3 from the start. rabbitmq: an embedded home that was
    moved to PostgreSQL and a cluster, after ryzen-1 had enrolled.
    """
    kind, flags = request.param, ()
    if kind != "embedded":
        program("mosquitto" if kind == "mosquitto" else "rabbitmq-server")
        database = request.getfixturevalue("postgres").new_url()
    if kind == "mosquitto":
        store = request.getfixturevalue("seaweed").new_url()
        flags = "--broker", kind, "--database", database, "--store", store
    with ExitStack() as servers:
        with patch.object(LocalController, "start", partialmethod(LocalController.start, *flags)):
            site = Site(tmp_path_factory.mktemp("a stack"))
        with site:
            site.kind = kind
            site.fleet.add({"ryzen": 1})
            if kind == "rabbitmq":
                site.rabbits = servers.enter_context(Rabbits(site, 2))
                site.controller.stop()
                site.edgeward("migrate", "--database", database)
                site.controller.start("--broker", site.rabbits.url, "--broker", "embedded")
            yield site
