"""The call for a support archive, for which the agent needs `features.SUPPORT`."""

from msgspec import Struct


class GatherSupport(Struct, frozen=True, tag="support"):
    pass


class Gathered(Struct, frozen=True, tag="gathered"):
    """The payload is a zip file."""
