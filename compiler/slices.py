"""How a kernel addresses a slice of a row-major block of a buffer.

The code depends only on the slice's pattern. The numbers are formulas, and are plain integers where all that is given
is.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from krn.compiler.formula import Formula
from krn.compiler.signature import AccessorParameter, Addressing

# For each axis of the buffer: one index, all of it, a range with step 1, or a range with any step but 0.
Pattern: TypeAlias = tuple[Literal["index", "whole", "range", "stepped"], ...]

_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.floordiv,
    "min": min, "max": max, "gt": operator.gt,
}  # fmt: skip
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


class SliceAddress(NamedTuple):
    """The pointer is the block's, and the accessor is in `Variant.shifted`. The tuples follow the slice's axes."""

    addressing: Addressing
    offset: Formula
    origins: tuple[Formula, ...]
    extents: tuple[Formula, ...]
    strides: tuple[Formula, ...]


def _op(name: str, a: Formula, b: Formula) -> Formula:
    if isinstance(a, int) and isinstance(b, int):
        return int(_FOLDS[name](a, b))
    if name in ("add", "mul") and a == _NEUTRAL[name]:
        return b
    return a if b == _NEUTRAL.get(name) else (name, a, b)


def _select(condition: Formula, a: Formula, b: Formula) -> Formula:
    return (a if condition else b) if isinstance(condition, int) else ("select", condition, a, b)


def addressing_of(accessor: AccessorParameter, pattern: Pattern, in_whole_buffer: bool) -> Addressing:
    kept = [kind for kind in pattern if kind != "index"]
    if not kept:
        return "dense"
    if pattern[-1] in ("index", "stepped"):
        return "strided" if in_whole_buffer else "stepped"

    def is_packed(axes: int) -> bool:
        """Whether so many last axes have the strides that they would have in an array of their own."""
        return pattern[-axes] != "index" and all(kind == "whole" for kind in pattern[len(pattern) - axes + 1 :])

    if "stepped" in kept or not is_packed(accessor.whole_axes + 1):
        return "rows"
    return "dense" if in_whole_buffer and is_packed(len(kept)) else "part"


def slice_address(
    accessor: AccessorParameter,
    pattern: Pattern,
    begins: Sequence[Formula],
    steps: Sequence[Formula],
    shape: Sequence[Formula],
    buffer_shape: Sequence[Formula],
    block: Sequence[tuple[Formula, Formula]] | None = None,
) -> SliceAddress:
    """`shape` is the slice's. `block` has an origin and an extent for each axis, unless it is the whole buffer."""
    offset: Formula = 0
    is_held: Formula = 1
    stride: Formula = 1
    axes: list[tuple[Formula, Formula, Formula]] = []
    lengths = list(shape)
    for axis in reversed(range(len(pattern))):
        kind, (origin, held) = pattern[axis], (0, buffer_shape[axis]) if block is None else block[axis]
        step = steps[axis] if kind == "stepped" else 1
        start = _op("sub", begins[axis], origin)  # in the block
        if kind == "whole":
            lengths.pop()
            axes.append((origin, held, stride))
        else:
            length = 1 if kind == "index" else lengths.pop()
            first, count = (0, length) if block is None else _held_of(start, step, length, held)
            if kind == "range" and block is not None:  # it may turn out whole, and its block may then be circular
                is_less = _op("gt", buffer_shape[axis], length)
                first, count = _select(is_less, first, origin), _select(is_less, count, held)
            if kind == "index":
                is_held = _op("mul", is_held, count)
            else:
                axes.append((first, count, _op("mul", stride, step)))
                start = _op("add", start, _op("mul", first, step))
            offset = _op("add", offset, _op("mul", start, stride))
        stride = _op("mul", stride, held)
    origins, extents, strides = (tuple(own[at] for own in reversed(axes)) for at in range(3))
    # A kernel may load ahead anywhere inside the extents.
    extents = (*(_op("mul", own, is_held) for own in extents[:1]), *extents[1:])
    addressing = addressing_of(accessor, pattern, block is None)
    return SliceAddress(addressing, _op("mul", offset, is_held), origins, extents, strides)


def _held_of(start: Formula, step: Formula, length: Formula, held: Formula) -> tuple[Formula, Formula]:
    """The first `i` below `length` for which `0 <= start + i * step < held`, and how many there are."""
    ends = start, _op("sub", _op("sub", held, 1), start)  # how far it is to each end of the block
    rises = _op("gt", step, 0)
    behind, ahead = _select(rises, *ends), _select(rises, *reversed(ends))
    pace = _select(rises, step, _op("sub", 0, step))
    first = _op("min", _op("max", _op("sub", 0, _op("div", behind, pace)), 0), length)
    end = _op("min", _op("add", _op("div", ahead, pace), 1), length)
    return first, _op("max", _op("sub", end, first), 0)
