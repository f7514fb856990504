"""The 64 bits that say which machine code a DPU runs. Two DPUs with one name, such as B4096, can differ in them."""

import re
from typing import NamedTuple

from msgspec import Struct

from edgeward_protocol.errors import BadInput

# Vitis-AI, src/vai_runtime/target_factory: the type is bits 63-56, the ISA 55-48, and features 47-0.
DPU_TYPES = {1: "DPUCZDX8G", 2: "DPUCAHX8H", 3: "DPUCAHX8L", 6: "DPUCVDX8G", 7: "DPUCVDX8H", 8: "IPU", 9: "DPUCV2DX8G"}
DPU_SIZES = (512, 800, 1024, 1152, 1600, 2304, 3136, 4096)


class Bits(NamedTuple):
    lowest: int
    width: int

    @property
    def mask(self) -> int:
        return ((1 << self.width) - 1) << self.lowest

    def of(self, value: int) -> int:
        return (value & self.mask) >> self.lowest


_TYPE, _ISA, _FEATURES = Bits(56, 8), Bits(48, 8), Bits(0, 48)

SIZE_BITS = Bits(0, 4)
ZYNQ_FEATURES = {
    "ALU_PARALLEL": Bits(8, 4),
    "ARCH_IMG_BKGRP": Bits(24, 2),
    "LOAD_AUGM": Bits(26, 1),
    "CONV_LEAKYRELU": Bits(28, 1),
    "ALU_LEAKYRELU": Bits(29, 1),
    "SAVE_ARGMAX_ENA": Bits(30, 1),
}
"""The features of a DPUCZDX8G of ISA 1, by the names of their parameters in an .hwh."""


class Difference(Struct, frozen=True):
    field: str
    needed: str
    found: str

    def __str__(self) -> str:
        return f"{self.field}: needs {self.needed}, found {self.found}"


class Fingerprint(Struct, frozen=True):
    value: int

    @classmethod
    def parse(cls, text: str) -> "Fingerprint":
        if not re.fullmatch(r"0[xX][0-9a-fA-F]{1,16}", text.strip()):
            raise BadInput(f'"{text[:40]}" is not a DPU fingerprint; write one like 0x101000016010407')
        return cls(int(text, 16))

    def __str__(self) -> str:
        return f"{self.value:#x}"

    @property
    def dpu_type(self) -> str:
        return DPU_TYPES.get(_TYPE.of(self.value), f"type {_TYPE.of(self.value)}")

    @property
    def isa(self) -> int:
        return _ISA.of(self.value)

    def fields(self) -> dict[str, str]:
        """Every bit is in exactly one field, so fingerprints that differ always differ in one."""
        fields = {"type": self.dpu_type, "isa": str(self.isa)}
        rest = _FEATURES.of(self.value)
        if (self.dpu_type, self.isa) != ("DPUCZDX8G", 1):
            return fields | {"features": f"{rest:#x}"}
        size = SIZE_BITS.of(rest)
        fields["size"] = f"B{DPU_SIZES[size]}" if size < len(DPU_SIZES) else f"size {size}"
        rest &= ~SIZE_BITS.mask
        for name, bits in ZYNQ_FEATURES.items():
            fields[name] = str(bits.of(rest))
            rest &= ~bits.mask
        return fields | {"other features": f"{rest:#x}"}

    def differences(self, found: "Fingerprint") -> tuple[Difference, ...]:
        """The fields in which the DPU `found` is not this one. Features compare only within one type and ISA."""
        ours, theirs = self.fields(), found.fields()
        alike = (self.dpu_type, self.isa) == (found.dpu_type, found.isa)
        names = ours if alike else ("type", "isa")
        return tuple(Difference(name, ours[name], theirs[name]) for name in names if ours[name] != theirs[name])
