import os
from unittest.mock import patch

import pytest

from tests.backends.servers import program
from tests.fleet.site import Site


def site_on(folder, **back_ends):
    with patch.dict(os.environ, {f"EDGEWARD_{key.upper()}": value for key, value in back_ends.items()}):
        return Site(folder)


@pytest.fixture(scope="module", params=["embedded", "mosquitto"])
def stack(request, tmp_path_factory):
    if request.param == "mosquitto":
        program("mosquitto")
    with site_on(tmp_path_factory.mktemp("a stack"), broker=request.param) as site:
        site.kind = request.param
        yield site
