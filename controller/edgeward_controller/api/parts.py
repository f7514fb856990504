"""The parts that routes are handed, by parameter name."""

from typing import Annotated

from litestar.params import Dependency

from edgeward_controller.controller import Controller
from edgeward_controller.fleet.calls import Calls

TheController = Annotated[Controller, Dependency(skip_validation=True)]
TheCalls = Annotated[Calls, Dependency(skip_validation=True)]
