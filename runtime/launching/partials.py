"""What the ranks' private copies of a `reduce` buffer hold, and how the host combines them.

| A copy's element | For | Combined |
|---|---|---|
| The buffer's own | Exact operators, and indices from data | By the operator |
| The words of a binned sum | See `compiler.binning` | Exactly, and then rounded once |
| A slot for each of the rank's runs | See `compiler.nest.reduce_stages` | In the order of the fold |
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from math import copysign, inf, ldexp, nan
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from krn.compiler.binning import INFINITE, TAG_ROUNDING, TAG_SHIFT, Binning
from krn.compiler.boxes import extents, with_axis
from krn.compiler.signature import AccessorParameter, Box
from krn.dsl import arithmetic
from krn.dsl.layout import dtype_of, pack, scalars_in
from krn.dsl.types import F32, F64, Complex, ElementType, Number, Scalar, is_half
from krn.runtime.arrays.halves import widened
from krn.runtime.arrays.host import Array, converted, copy_into, view_of
from krn.runtime.planning.placement import Layout

if TYPE_CHECKING:
    from krn.backends.device import Device
    from krn.runtime.compiled.launch_shape import LaunchShape

Fold: TypeAlias = Callable[[Array, Sequence[Array]], None]  # folds some arrays, in order, into one of their shape
_OPERATORS: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add, "mul": np.multiply, "min": arithmetic.least, "max": arithmetic.greatest,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip
_NEUTRAL = {"add": -0.0, "mul": 1.0, "min": nan, "max": nan}  # these change no float's bits


def neutral_of(op: str, type_: ElementType) -> Number:
    assert isinstance(type_, Scalar)
    return _NEUTRAL[op] if type_.is_float else arithmetic.identity(op, type_)


class Partials:
    """Copies with the buffer's own elements, which are merged straight into it."""

    is_wide = False

    def __init__(self, accessor: AccessorParameter, with_function: Fold) -> None:
        element, op = accessor.element, str(accessor.reduce_op)
        self.stored, self.element, self.op = dtype_of(element), dtype_of(element), op  # the buffer's, and a copy's
        self.fold = with_function if op == "function" else partial(fold_into, op)
        is_float = isinstance(element, Scalar) and element.is_float and op in _NEUTRAL
        neutral = (-0.0, -0.0) if isinstance(element, Complex) and op == "add" else accessor.identity
        self.neutral = pack(_NEUTRAL[op] if is_float else neutral, element)

    def count(self, rank: int | None) -> int:
        """How many values of `element` stand for one of the buffer's, in a rank's copy or in all of them merged."""
        return 1

    def dtype(self, rank: int | None) -> np.dtype[Any]:
        return self.element

    def start(self, shape: Sequence[int]) -> Array | None:
        """What to merge into, if not the buffer."""
        return None

    def merge(self, merged: Array, copies: Mapping[int, Array]) -> None:
        self.fold(merged, list(copies.values()))

    def commit(self, merged: Array, buffer: Array) -> None:
        """Adds what `start` gave to the buffer."""

    def combine(self, total: Array, around: Box, boxes: Layout, copies: Sequence[bytes]) -> None:
        """Adds all ranks' copies of their `boxes` to a box of the buffer."""
        by_box: dict[Box, dict[int, Array]] = {}
        for rank, (box, copy) in enumerate(zip(boxes, copies, strict=True)):
            if box is not None:
                by_box.setdefault(box, {})[rank] = np.frombuffer(copy, self.dtype(rank)).reshape(extents(box))
        merged = self.start(total.shape)
        for box, parts in by_box.items():
            self.merge(view_of(total if merged is None else merged, box, around), parts)
        if merged is not None:
            self.commit(merged, total)

    def combined_scalar(self, old: bytes, boxes: Layout, copies: Sequence[bytes]) -> bytes:
        total = np.frombuffer(old, self.stored).reshape(()).copy()
        self.combine(total, (), boxes, copies)
        return total.tobytes()


class _Wide(Partials):
    is_wide = True

    def dtype(self, rank: int | None) -> np.dtype[Any]:
        return np.dtype([("all", self.element, (self.count(rank),))])

    def start(self, shape: Sequence[int]) -> Array:
        merged = np.empty(shape, self.dtype(None))
        merged["all"] = np.frombuffer(self.neutral, self.element)[0]
        return merged


class _Words(_Wide):
    def __init__(self, form: Binning, element: ElementType) -> None:
        self._form, self._scalars, self.stored = form, scalars_in(element), dtype_of(element)
        self.element, self.neutral = np.dtype(np.uint64), bytes(8)
        self._words = struct.Struct(f"={form.words}Q")
        self._real = struct.Struct("=d" if form.type == F64 else "=f") if element == form.type else None

    def count(self, rank: int | None) -> int:
        return self._form.words * self._scalars

    def merge(self, merged: Array, copies: Mapping[int, Array]) -> None:
        merged["all"] = _merged(np.array([merged["all"], *(copy["all"] for copy in copies.values())]))

    def commit(self, merged: Array, buffer: Array) -> None:
        for words, part in zip(np.split(merged["all"], self._scalars, axis=-1), _parts(buffer), strict=True):
            _add_bins(self._form, words, part)

    def combined_scalar(self, old: bytes, boxes: Layout, copies: Sequence[bytes]) -> bytes:
        """To the bit as `combine`. The f64 sum of two f32s rounds to their f32 sum."""
        if (real := self._real) is None:
            return super().combined_scalar(old, boxes, copies)
        value = _value_of(self._form, zip(*self._words.iter_unpack(b"".join(copies)), strict=True))
        if not (value := _narrowed(real, value)):
            return old
        value += real.unpack(old)[0]
        return real.pack(_narrowed(real, value) if value == value else nan)


class _Slots(_Wide):
    def __init__(
        self, accessor: AccessorParameter, with_function: Fold, launch_shape: LaunchShape, parts: Layout, device: Device
    ) -> None:
        super().__init__(accessor, with_function)
        if self.op != "function" and is_half(accessor.element):
            self.element, self.neutral = dtype_of(F32), pack(_NEUTRAL[self.op], F32)
        domain, split = launch_shape.domain, launch_shape.split_axes(*filter(None, parts))

        def runs(fold: int, part: Box) -> int:
            if accessor.cuts[fold] not in split:
                return 1
            return launch_shape.instance.slots(accessor.name, launch_shape.values, part, device.fold_order)[fold]

        def slots(fold: int, part: Box) -> range:
            first, axis = sum(self._runs[:fold]), accessor.cuts[fold]
            if axis is not None and axis in split and part[axis][0] > domain[axis][0]:
                first += runs(fold, with_axis(domain, axis, domain[axis][0], part[axis][0]))
            return range(first, first + runs(fold, part))

        folds = range(len(accessor.cuts))
        self._runs = [runs(fold, domain) for fold in folds]
        self._slots = [[slot for fold in folds for slot in slots(fold, part)] if part else [] for part in parts]

    def count(self, rank: int | None) -> int:
        return sum(self._runs) if rank is None else len(self._slots[rank])

    def merge(self, merged: Array, copies: Mapping[int, Array]) -> None:
        """At most one rank has filled each slot. With a function, no other even has it."""
        for rank, copy in copies.items():
            slots = (..., self._slots[rank])
            is_plain = self.op == "function"
            merged["all"][slots] = copy["all"] if is_plain else _OPERATORS[self.op](merged["all"][slots], copy["all"])

    def commit(self, merged: Array, buffer: Array) -> None:
        from krn.compiler.nest.order import GROUP

        # Halves are rounded once, after all the folds.
        has_workspace = self.op == "add" and len(self._runs) > 1 and buffer.dtype != self.element
        target = np.zeros(buffer.shape, self.element) if has_workspace else buffer
        for runs in np.split(np.moveaxis(merged["all"], -1, 0), np.cumsum(self._runs)[:-1]):
            total = self._in_order(
                np.array([self._in_order(runs[at : at + GROUP]) for at in range(0, len(runs), GROUP)])
            )
            if self.op == "function":
                self.fold(buffer, [total])
            else:
                for own, part in zip(_parts(total), _parts(target), strict=True):
                    _commit(self.op, own, part)
        if has_workspace:
            _commit(self.op, target, buffer)

    def _in_order(self, values: Array) -> Array:
        total = values[0, ...].copy()
        if len(values) > 1:
            self.fold(total, values[1:])  # type: ignore[arg-type]
        return total


def partials_of(
    accessor: AccessorParameter,
    with_function: Fold,
    launch_shape: LaunchShape,
    aliased: bool,
    parts: Layout,
    device: Device,
) -> Partials:
    if accessor.cuts and (not aliased or launch_shape.signature.folds_survive_aliasing):
        return _Slots(accessor, with_function, launch_shape, parts, device)
    return _Words(accessor.binning, accessor.element) if accessor.binning else Partials(accessor, with_function)


def _parts(array: Array) -> tuple[Array, ...]:
    return (array.real, array.imag) if array.dtype.kind == "c" else (array,)


def fold_into(op: str, total: Array, parts: Sequence[Array]) -> None:
    with np.errstate(all="ignore"):
        copy_into(total, reduce(_OPERATORS[op], map(widened, parts), widened(total)))


def _commit(op: str, total: Array, buffer: Array) -> None:
    """To the bit as a kernel does; see `compiler.reductions.commits`."""
    with np.errstate(all="ignore"):
        new = _OPERATORS[op](widened(buffer), total)
        new = converted(np.where(np.isnan(new), nan, new), buffer.dtype)
    np.copyto(buffer, new, where=total != _NEUTRAL[op])


def _tags(words: Array) -> Array:
    return (words + TAG_ROUNDING) >> TAG_SHIFT  # type: ignore[no-any-return]


def _merged(words: Array) -> Array:
    """Along the first axis."""
    tags = _tags(words)
    highest = tags.max(axis=0)
    return (highest << TAG_SHIFT) + (words - (tags << TAG_SHIFT)).sum(axis=0, where=tags == highest)  # type: ignore[no-any-return]


def _add_bins(form: Binning, sums: Array, buffer: Array) -> None:
    """To the bit as `compiler.reductions.bins.value_of`."""
    words = sums.reshape(-1, form.words // form.bins, form.bins)
    tags = _tags(words[:, 0]).astype(np.int64)
    top = (tags * form.bins + np.arange(form.bins)).max(axis=1)
    kept = top[:, None] + np.arange(1 - form.bins, 1)
    rows, positions = np.arange(len(words))[:, None], kept % form.bins
    numbers = words.view(np.int64)[rows, :, positions] << 64 - TAG_SHIFT >> 64 - TAG_SHIFT
    numbers[tags[rows, positions] != kept // form.bins] = 0
    with np.errstate(all="ignore"):
        value = np.ldexp(*_rounded(form, numbers.transpose(1, 2, 0), top, dtype_of(form.type).type))
    has_high, has_low = (tags[:, :2] == INFINITE).T
    value[has_high], value[has_low], value[has_high & has_low] = np.inf, -np.inf, np.nan
    _commit("add", value.reshape(buffer.shape), buffer)


def _narrowed(real: struct.Struct, value: float) -> float:
    try:
        return real.unpack(real.pack(value))[0]  # type: ignore[no-any-return]
    except OverflowError:
        return copysign(inf, value)


def _value_of(form: Binning, columns: Iterable[Sequence[int]]) -> float:
    """Of one sum, from each word of all copies. An f32 is left to be rounded, if it is denormal or too large."""
    tags, numbers = [], []
    for words in columns:
        parts = [divmod((word + TAG_ROUNDING) % (1 << 64), 1 << TAG_SHIFT) for word in words]
        tags.append(highest := max(parts)[0])
        numbers.append(sum([number - TAG_ROUNDING for tag, number in parts if tag == highest]))
    if INFINITE in tags[:2]:
        return nan if tags[0] == tags[1] else inf if tags[0] == INFINITE else -inf
    top = max([tag * form.bins + position for position, tag in enumerate(tags[: form.bins])])
    kept = [divmod(number, form.bins) for number in range(top + 1 - form.bins, top + 1)]
    bins = [numbers[at :: form.bins] if tags[at] == tag else [0] for tag, at in kept]
    value, exponent = _rounded(form, bins, top, float if form.type == F64 else np.float32)
    try:
        return ldexp(value, exponent)
    except OverflowError:
        return copysign(inf, value)


def _rounded(form: Binning, bins: Iterable[Any], top: Any, real: Any) -> tuple[Any, Any]:
    """A value and its exponent, from the numbers of the kept bins, lowest first: integers, or arrays of them."""
    above, value, carry = form.width - form.low_bits, real(0), 0
    for high, *lows in bins:
        low = sum(lows, carry)
        high = high + (low >> form.low_bits)
        carry = (high + (1 << above - 1)) >> above
        digit = ((high - (carry << above)) << form.low_bits) + (low & (1 << form.low_bits) - 1)
        value = real(digit) + value * real(2.0**-form.width)
    return real(carry) * real(2.0**form.width) + value, top * form.width + form.lowest_exponent
