"""The arithmetic of binned sums, as IR; `binning` has their format. `runtime.launching.partials` repeats `value_of`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from math import inf, nan

from krn.compiler import build, ir
from krn.compiler.binning import INFINITE, TAG_SHIFT, Binning
from krn.compiler.writer import Writer
from krn.dsl.types import I32, I64, SCALARS, U32, U64, Scalar

MARK = build.const(INFINITE << TAG_SHIFT, U64)


def whole_type(form: Binning) -> Scalar:
    return SCALARS[f"i{form.type.bits}"]


def top_bin(form: Binning, term: ir.Expr) -> ir.Expr:
    """The lowest bin of which a finite term is less than half the range, as a u32."""
    bits = build.bitcast(build.op("abs", term), SCALARS[f"u{form.type.bits}"])
    exponent = build.cast(build.op("shr", bits, form.mantissa_bits), U32)
    return build.op("max", build.op("div", build.add(exponent, form.mantissa_bits), form.width), form.bins - 1)


def unit(form: Binning, number: ir.Expr, inverse: bool = False) -> ir.Expr:
    exponent = build.add(build.mul(build.cast(number, I32), form.width), form.lowest_exponent)
    biased = build.op("sub", form.bias, exponent) if inverse else build.add(exponent, form.bias)
    return build.bitcast(build.op("shl", build.cast(biased, whole_type(form)), form.mantissa_bits), form.type)


def anchors(form: Binning) -> list[ir.Expr]:
    """Adding one rounds to a bin's unit, and leaves the number of units in the low bits. From the top bin down."""
    return [build.const(1.5 * 2.0 ** (form.mantissa_bits - at * form.width), form.type) for at in range(form.bins)]


def anchored_digits(out: Writer, form: Binning, term: ir.Expr, scale: ir.Expr) -> list[ir.Expr]:
    """Splits a term, given the inverse of the top bin's unit. Each result is too large by its anchor's bits."""
    first, *others = anchors(form)
    rounded = [out.let("rounded", build.op("fma", term, scale, first))]
    rest = out.let("rest", build.op("fma", term, scale, build.sub(first, rounded[0])))
    for anchor in others:
        rounded.append(out.let("rounded", build.add(rest, anchor)))
        if anchor is not others[-1]:
            rest = out.let("rest", build.sub(rest, build.sub(rounded[-1], anchor)))
    return [build.bitcast(each, whole_type(form)) for each in rounded]


def fits(form: Binning, term: ir.Expr, scale: ir.Expr) -> ir.Expr:
    """Whether a term needs no higher bin."""
    return build.op("lt", build.op("abs", build.mul(term, scale)), 2.0 ** (form.width - 1))


def max_count(form: Binning) -> int:
    """Of the digits that may be added up in the whole type, beside what `low_bits` hold."""
    return min((1 << form.type.bits - form.width) - 2, 1 << 20)


def is_finite(value: ir.Expr) -> ir.Expr:
    return build.op("lt", build.op("abs", value), inf)


def word(form: Binning, number: ir.Expr, digit: ir.Expr) -> ir.Expr:
    tag = build.op("shl", build.cast(build.op("div", number, form.bins), U64), TAG_SHIFT)
    return build.add(tag, build.cast(build.cast(digit, I64), U64))


def marks(value: ir.Expr) -> list[ir.Expr]:
    """For words 0 and 1: whether a term turns it into `MARK`."""
    return [build.negate(build.op("lt", value, inf)), build.negate(build.op("gt", value, -inf))]


def chosen(position: ir.Expr, values: Sequence[ir.Expr]) -> ir.Expr:
    """The last value stands for all further positions."""
    result = values[-1]
    for at in reversed(range(len(values) - 1)):
        result = build.select(build.op("eq", position, at), values[at], result)
    return result


def words_of_term(out: Writer, form: Binning, term: ir.Expr) -> list[tuple[ir.Expr, ir.Expr]]:
    """The positions and the words that stand for one term. Those that are 0 need not be merged."""
    term = out.let("term", term)
    finite = out.let("finite", build.select(is_finite(term), term, 0.0))
    top = out.let("top", top_bin(form, finite))
    digits = anchored_digits(out, form, finite, out.let("scale", unit(form, top, inverse=True)))
    found: list[tuple[ir.Expr, ir.Expr]] = []
    for below, (anchored, anchor) in enumerate(zip(digits, anchors(form), strict=True)):
        digit = out.let("digit", build.sub(anchored, build.bitcast(anchor, anchored.type)))
        number = build.sub(top, below)
        own = build.select(build.op("ne", digit, 0), word(form, number, digit), 0)
        if (position := form.bins - 1 - below) < 2:  # as it is for 0, which an infinite term counts as
            own = build.select(marks(term)[position], MARK, own)
        found.append((out.let("position", build.cast(build.op("mod", number, form.bins), I64)), out.let("word", own)))
    return found


def value_of(out: Writer, form: Binning, words: Sequence[ir.Expr]) -> ir.Expr:
    """Within an ulp of what the bins hold, and exact if that is a float."""
    tags = [out.let("tag", build.cast(build.tag_of(own), U32)) for own in words[: form.bins]]
    numbers = (build.add(build.mul(tag, form.bins), at) for at, tag in enumerate(tags))
    top = out.let("top", reduce(partial(build.op, "max"), numbers))
    value: ir.Expr = build.const(0, form.type)
    carry: ir.Expr = build.ZERO
    above = form.width - form.low_bits
    for below in reversed(range(form.bins)):
        position = out.let("position", build.op("mod", build.sub(top, below), form.bins))
        is_held = build.op("eq", chosen(position, tags), build.op("div", build.sub(top, below), form.bins))
        parts = []
        for first in range(0, form.words, form.bins):
            tagged = build.cast(chosen(position, words[first : first + form.bins]), I64)
            untagged = build.op("shr", build.op("shl", tagged, 64 - TAG_SHIFT), 64 - TAG_SHIFT)
            parts.append(out.let("number", build.select(is_held, untagged, 0)))
        # A carry leaves each digit within half of the next one's unit, so that no two cancel.
        low = out.let("low", build.total([carry, *parts[1:]]))
        high = out.let("high", build.add(parts[0], build.op("shr", low, form.low_bits)))
        carry = out.let("carry", build.op("shr", build.add(high, 1 << above - 1), above))
        digit = build.op("shl", build.sub(high, build.op("shl", carry, above)), form.low_bits)
        digit = build.add(digit, build.op("and", low, (1 << form.low_bits) - 1))
        value = out.let("value", build.add(build.cast(digit, form.type), build.mul(value, 2.0**-form.width)))
    value = build.add(build.mul(build.cast(carry, form.type), 2.0**form.width), value)
    has_high, has_low = (build.op("eq", tag, INFINITE) for tag in tags[:2])
    infinite = build.select(has_low, build.select(has_high, build.const(nan, form.type), -inf), inf)
    return out.let("sum", build.select(build.op("or", has_high, has_low), infinite, build.mul(value, unit(form, top))))
