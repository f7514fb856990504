"""The controller's commands. Each imports what is heavy only when it runs."""

from edgeward_controller.commands.broker import broker
from edgeward_controller.commands.replica import replica
from edgeward_controller.commands.serving import serve
from edgeward_controller.commands.upkeep import backup, gc, migrate, restore

__all__ = ["backup", "broker", "gc", "migrate", "replica", "restore", "serve"]
