"""How a launch passes its arguments: one block of bytes, and a list of pointers.

The block has a field for each value parameter and shape symbol, under its own name, and those named below, which no
user's name can equal. Checked and unchecked code share the layout.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from krn.compiler import ghosts
from krn.compiler.formula import Formula
from krn.compiler.signature import AccessorParameter, Addressing, Signature, ValueParameter, Variant
from krn.dsl.types import I64, U64, Struct, Type

LAUNCH_ID = "launch.id"  # a u64 field, not 0, that tells this launch's faults and prints from those of others
FAULTS = "launch.faults"  # a pointer to the fault record; see `records`
GATE = "launch.gate"  # a pointer to a u64; a `gated` launch does nothing unless that is 0
PRINTS = "launch.prints"  # a pointer to the print log, in kernels that print


def part_begin(axis: int) -> str:
    return f"part.begin{axis}"


def part_end(axis: int) -> str:
    return f"part.end{axis}"


def origin(accessor: str, axis: int) -> str:
    return f"{accessor}.origin{axis}"


def extent(accessor: str, axis: int) -> str:
    """Of the box that the pointer reaches."""
    return f"{accessor}.extent{axis}"


def bounds_a_block(name: str) -> bool:
    """Whether a field is an `origin`, or of a near box."""
    return name.rpartition(".")[2].startswith(("origin", "near_")) and "." in name


def stride(accessor: str, axis: int) -> str:
    """In elements."""
    return f"{accessor}.stride{axis}"


def offset(accessor: str) -> str:
    """In elements, and perhaps negative. It stands for a pointer into the memory, which OpenCL does not have."""
    return f"{accessor}.offset"


def capacity(stack: str) -> str:
    return f"{stack}.capacity"


def counters(stack: str) -> str:
    """A pointer to the stack's counters; see `records`."""
    return f"{stack}.counters"


def marks(accessor: str) -> str:
    """A pointer to a byte for each scalar of each element, not 0 once written. It is indexed as the accessor is."""
    return f"{accessor}.marks"


def history(accessor: str) -> str:
    """A pointer to zeroed scratch memory, in which one launch looks for races. It is indexed as the accessor is."""
    return f"{accessor}.history"


@dataclass(frozen=True)
class Arguments:
    block: Struct
    pointers: tuple[str, ...]  # an accessor's is under its own name
    dynamic_local_bytes: Formula = 0  # for each group
    history_bytes: tuple[tuple[str, int], ...] = ()  # the accessors that have a history, and its size for an element


def addressing_fields(accessor: AccessorParameter, addressing: Addressing) -> tuple[list[int], list[int]]:
    """The axes that have an origin and an extent in the block, and those that have a stride."""
    axes = list(range(len(accessor.dims)))
    if addressing == "part":
        axes = axes[: len(axes) - accessor.whole_axes]
        return axes, axes[:-1]
    if addressing in ("rows", "stepped"):
        return axes, axes[:-1] if addressing == "rows" else axes
    return ([], []) if addressing == "dense" else ([], axes[addressing == "columns" :])


def with_parts(signature: Signature, variant: Variant) -> tuple[AccessorParameter, ...]:
    """All that has an address of its own."""
    accessors = {accessor.name: accessor for accessor in signature.accessors}
    return (*signature.accessors, *(replace(accessors[part.accessor], name=part.name) for part in variant.parts))


def block_of(signature: Signature, variant: Variant) -> Struct:
    fields: list[tuple[str, Type]] = [(LAUNCH_ID, U64)]
    for axis in range(len(signature.domain)):
        fields += [(part_begin(axis), I64), (part_end(axis), I64)]
    fields += [(symbol, I64) for symbol in signature.symbols]
    fields += [(name, I64) for own in variant.ghosted for name in ghosts.fields(own.accessor, own.axes)]
    for accessor in with_parts(signature, variant):
        origins, strides = addressing_fields(accessor, dict(variant.addressing).get(accessor.name, "dense"))
        fields += [(origin(accessor.name, axis), I64) for axis in origins]
        fields += [(extent(accessor.name, axis), I64) for axis in origins]
        fields += [(stride(accessor.name, axis), I64) for axis in strides]
        if accessor.name in variant.shifted:
            fields.append((offset(accessor.name), I64))
        if accessor.mode == "push":
            fields.append((capacity(accessor.name), I64))
    fields += [(value.name, value.type) for value in signature.parameters if isinstance(value, ValueParameter)]
    return Struct(f"{signature.name}.arguments", tuple(fields))
