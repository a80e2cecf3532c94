"""How a launch is given its accessors' memory, and the integers that it takes with that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from krn.compiler import arguments
from krn.compiler.formula import Formula, names_in
from krn.compiler.program.launches import Address, dense_address, sliced_address
from krn.compiler.signature import AccessorParameter, Addressing, Signature
from krn.compiler.slices import Pattern, slice_address

Integers: TypeAlias = tuple[int, ...]  # a launch's, as `Names.all` lists them


class Slot(NamedTuple):
    """An accessor's operand is a `Store`, the handle of memory on the device, or a `Stack` that is pushed to."""

    kind: Literal["store", "pointer", "stack"]
    first: int  # the number of the first accessor that has the same store, or the same written array
    addressing: Addressing = "dense"  # of the array at a pointer
    pattern: Pattern | None = None  # if it is a slice of the store, or of a dense array


class SliceNames(NamedTuple):
    """Each has a name for each axis of the buffer that is sliced."""

    begins: tuple[str, ...]
    steps: tuple[str, ...]
    shape: tuple[str, ...]

    @staticmethod
    def of(accessor: str, pattern: Pattern) -> SliceNames:
        kinds = (tuple(f"{accessor}.{kind}{axis}" for axis in range(len(pattern))) for kind in SliceNames._fields)
        return SliceNames(*kinds)


def stride_names(accessor: AccessorParameter) -> tuple[str, ...]:
    return tuple(arguments.stride(accessor.name, axis) for axis in range(len(accessor.dims)))


class Names(NamedTuple):
    fixed: tuple[str, ...]  # that give the shapes
    free: tuple[str, ...]  # that may change from step to step with the same buffers
    local: tuple[str, ...]  # that may differ between ranks

    @staticmethod
    def of(signature: Signature, slots: Sequence[Slot]) -> Names:
        dims = names_in(*(dim for accessor in signature.accessors for dim in accessor.dims))
        fixed = sorted({*signature.symbols, *dims})
        free, local = sorted(signature.shaping - set(fixed)), list[str]()
        for accessor, slot in zip(signature.accessors, slots, strict=True):
            if slot.pattern is not None:
                names = SliceNames.of(accessor.name, slot.pattern)
                fixed += names.steps + names.shape
                free += names.begins
            elif slot.addressing != "dense":
                local += stride_names(accessor)
        return Names(tuple(fixed), tuple(free), tuple(local))

    @property
    def all(self) -> tuple[str, ...]:
        return self.fixed + self.free + self.local


def address_in(
    accessor: AccessorParameter,
    slot: Slot,
    block: tuple[tuple[Formula, ...], tuple[Formula, ...]] | None = None,
) -> Address:
    """Within the origins and extents of a block of the operand, or else within all of it."""
    if slot.pattern is not None:
        names = SliceNames.of(accessor.name, slot.pattern)
        axes = block and list(zip(*block, strict=True))
        found = slice_address(accessor, slot.pattern, names.begins, names.steps, accessor.dims, names.shape, axes)
        return sliced_address(found, block[1] if block else names.shape)
    if block is not None:
        origins, extents = block
        packed = tuple(("mul", 1, *extents[axis + 1 :]) for axis in range(len(extents)))
        return Address("part", ("mul", 1, *extents), origins, extents, packed)
    if slot.addressing == "dense":
        return dense_address(accessor)
    strides = stride_names(accessor)
    reaches = (("mul", ("sub", dim, 1), stride) for dim, stride in zip(accessor.dims, strides, strict=True))
    return Address(slot.addressing, ("add", 1, *reaches), (0,) * len(strides), accessor.dims, strides)
