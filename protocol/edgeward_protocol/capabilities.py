"""What a device is, as its probe found it. Any fact may be missing: an unreadable file loses that fact alone."""

from msgspec import Struct


class Cpu(Struct, frozen=True, kw_only=True):
    model: str | None = None
    architecture: str | None = None
    cores: int | None = None
    instruction_sets: tuple[str, ...] = ()


class Runtime(Struct, frozen=True, kw_only=True):
    """A runtime that the workers' interpreter can load."""

    name: str
    version: str
    providers: tuple[str, ...] = ()
    max_ir_version: int | None = None
    max_opset: int | None = None


class Capabilities(Struct, frozen=True, kw_only=True):
    kind: str = "unknown"
    simulated: bool = False
    system: str | None = None
    cpu: Cpu = Cpu()
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    disk_free_bytes: int | None = None
    runtimes: tuple[Runtime, ...] = ()


class Readings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A device's sensors at one moment."""

    cpu_percent: float | None = None
    memory_used_bytes: int | None = None
    disk_free_bytes: int | None = None
    temperature_c: float | None = None
    power_w: float | None = None
