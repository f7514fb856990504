"""Descriptions of tensors, with no NumPy."""

from msgspec import Struct

from edgeward_protocol.names import Count


class TensorSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An input or output of a model."""

    name: str
    dtype: str
    """As NumPy spells it (`float32`, `int8`, `bool`, `bfloat16`), or `string`."""
    shape: tuple[int | str | None, ...] | None
    """A dynamic dimension is its name, or None. None for the whole shape when even the rank is free."""
    fix_point: int | None = None
    """Of a fixed-point tensor: the stored integer is the real value times 2**fix_point."""

    @property
    def sizes(self) -> tuple[int, ...]:
        """The fixed dimensions, which in a compiled model are all."""
        return tuple(size for size in self.shape or () if isinstance(size, int))

    @property
    def item_sizes(self) -> tuple[int, ...]:
        """The fixed dimensions after the batch."""
        return tuple(size for size in (self.shape or ())[1:] if isinstance(size, int))


class PackedTensor(Struct, frozen=True, kw_only=True):
    """One tensor in a frame's payload, which holds them back to back, little-endian and row-major."""

    name: str
    dtype: str
    shape: tuple[Count, ...]
    size: Count
    """In bytes."""
