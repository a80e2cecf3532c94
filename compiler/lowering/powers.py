"""Powers with a constant exponent, by multiplications and square roots.

No intermediate result lies further from 1 than the power does, so none overflows or underflows before it.
"""

from __future__ import annotations

from math import copysign, inf

from krn.compiler import build, ir
from krn.compiler.intervals import floor_of
from krn.compiler.writer import Writer
from krn.dsl import arithmetic

# `pow` may be 16 ulp off, and so bear 16 roundings. A factor's own count once for each time that it is used.
_ROUNDINGS = 16
_OF_RSQRT = 4  # 2 ulp


def whole_power(out: Writer, base: ir.Expr, exponent: int) -> ir.Expr:
    """The last product has no name, so that it is fused or not as if it were written out."""
    if exponent <= 0:
        one = build.const(1, base.type)
        return whole_power(out, build.op("div", one, base), -exponent) if exponent else one

    def multiply(a: ir.Expr, b: ir.Expr) -> ir.Expr:
        first = out.named("factor", a)
        return build.mul(first, first if b is a else b)

    return arithmetic.whole_power(out.named("base", base) if exponent > 1 else base, exponent, multiply)


def power(out: Writer, base: ir.Expr, exponent: ir.Expr) -> ir.Expr:
    """`pow`, within its error limit and with its special cases."""
    halves = 2 * float(exponent.value) if isinstance(exponent, ir.Const) else inf
    if not halves.is_integer() or _roundings(int(halves)) > _ROUNDINGS:
        return build.op("pow", base, exponent)
    whole, has_half = divmod(int(halves), 2)
    if not has_half:
        return out.named("power", whole_power(out, base, whole))
    base = out.named("base", base)
    if whole < 0:
        magnitude = whole_power(out, build.op("rsqrt", base), -int(halves))
    else:
        root = build.op("sqrt", base)
        magnitude = build.mul(whole_power(out, base, whole), root) if whole else root
    if copysign(1, floor_of(base, out.floors)) > 0:
        return out.named("power", magnitude)
    # A root keeps the sign of -0.0, and is NaN for -inf.
    return build.select(build.op("eq", base, -inf), 0.0 if whole < 0 else inf, build.op("abs", magnitude))


def _roundings(halves: int) -> int:
    if halves >= 0:
        return (halves + 1) // 2
    factors, each = (-halves, _OF_RSQRT) if halves % 2 else (-halves // 2, 1)
    return factors * each + factors - 1
