"""Kernels that copy a strided box or listed rows, and that repeat a pattern, where a driver has no call for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from krn.compiler import arguments, build, ir
from krn.dsl.source import Source, Span
from krn.dsl.types import I64, SCALARS, Array, Struct, Type

_NOWHERE = Span(Source("<krn>", ""), 1, 1, 1, 1)
_ANY_LENGTH = (build.const(1 << 62),)


def _scalars(*names: str) -> list[ir.Var]:
    return [ir.Var(name, I64) for name in names]


def _axis(number: int) -> ir.Axis:
    var, begin, end = _scalars(f"i{number}", arguments.part_begin(number), arguments.part_end(number))
    return ir.Axis(var, build.ZERO, end, begin, end, *_scalars("local", "group"))


def _words(name: str, word_bytes: int) -> ir.Memory:
    return ir.Memory(name, ir.Space.BUFFER, SCALARS[f"u{8 * word_bytes}"], _ANY_LENGTH, (build.ONE,))


def _kernel(
    name: str,
    axes: Sequence[ir.Axis],
    scalars: Sequence[ir.Var],
    load: ir.Place,
    store: ir.Place,
    *fields: tuple[str, Type],
) -> ir.Kernel:
    scalars = (*(bound for axis in axes for bound in (axis.part_begin, axis.part_end)), *scalars)
    block = Struct(f"{name}.arguments", (*((scalar.name, I64) for scalar in scalars), *fields))
    word = ir.Var("word", SCALARS[str(store.memory.element)])
    buffers = tuple(place.memory for place in (load, store) if place.memory.space == ir.Space.BUFFER)
    body = (ir.Load(word, load), ir.Store(store, word))
    return ir.Kernel(name, _NOWHERE, block, scalars, buffers, tuple(axes), None, body, aliased=True)


def copy_kernel(rank: int, word_bytes: int) -> ir.Kernel:
    """Takes each axis's bounds, and for the source and then the target an offset and the strides but the last."""
    axes, scalars, places = list(map(_axis, range(rank))), [], []
    for side in ("source", "target"):
        offset, *strides = _scalars(f"{side}.offset", *(arguments.stride(side, axis) for axis in range(rank - 1)))
        scalars += [offset, *strides]
        steps = map(build.mul, (axis.var for axis in axes), (*strides, build.ONE))
        places.append(ir.Place(_words(side, word_bytes), (build.total([offset, *steps]),)))
    return _kernel("copy", axes, scalars, places[0], places[1])


def rows_kernel(is_gather: int, word_bytes: int) -> ir.Kernel:
    """Between a source and a target, of which one has its rows packed. Takes the bounds of the rows and their words."""
    rows, words, row = _axis(0), _axis(1), ir.Var("row", I64)
    listed, packed = (build.add(build.mul(own, words.end), words.var) for own in (row, rows.var))
    load = ir.Place(_words("source", word_bytes), (listed if is_gather else packed,))
    store = ir.Place(_words("target", word_bytes), (packed if is_gather else listed,))
    kernel = _kernel("gather" if is_gather else "scatter", [rows, words], [], load, store)
    numbers = ir.Memory("rows", ir.Space.BUFFER, I64, _ANY_LENGTH, (build.ONE,), writable=False)
    body = (ir.Load(row, ir.Place(numbers, (rows.var,))), *kernel.body)
    return replace(kernel, buffers=(*kernel.buffers, numbers), body=body)


def fill_kernel(words: int, word_bytes: int) -> ir.Kernel:
    """Takes the bounds, an offset and the pattern."""
    axis, (offset,), target = _axis(0), _scalars("offset"), _words("target", word_bytes)
    pattern = ir.Memory("pattern", ir.Space.ARGUMENT, target.element, (build.const(words),), (build.ONE,), False)
    load = ir.Place(pattern, (build.op("mod", axis.var, words),))
    store = ir.Place(target, (build.add(offset, axis.var),))
    return _kernel("fill", [axis], [offset], load, store, ("pattern", Array(target.element, (words,))))
