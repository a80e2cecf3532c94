"""The least and greatest values that operations can give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from krn.dsl.types import Scalar

Interval: TypeAlias = tuple[int, int]  # both ends are included


def whole(type_: Scalar) -> Interval:
    return type_.lowest, type_.highest


def within(inner: Interval, outer: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _hull(*values: int) -> Interval:
    return min(values), max(values)


def unwrapped(name: str, type_: Scalar, operands: Sequence[Interval]) -> Interval | None:
    """Bounds on an operation's result before it wraps into its type, or None. `select` comes without its condition."""
    (a_low, a_high), (b_low, b_high) = operands[0], operands[-1]
    match name:
        case "cast":
            return a_low, a_high
        case "add":
            return a_low + b_low, a_high + b_high
        case "sub":
            return a_low - b_high, a_high - b_low
        case "neg":
            return -a_high, -a_low
        case "mul":
            return _hull(a_low * b_low, a_low * b_high, a_high * b_low, a_high * b_high)
        case "mulhi" if a_low >= 0 and b_low >= 0:
            return a_low * b_low >> type_.bits, a_high * b_high >> type_.bits
        case "abs":
            return max(0, a_low, -a_high), max(a_high, -a_low)
        case "min":
            return min(a_low, b_low), min(a_high, b_high)
        case "max":
            return max(a_low, b_low), max(a_high, b_high)
        case "select":
            return _hull(a_low, a_high, b_low, b_high)
        case "div" if b_low > 0:
            return _hull(a_low // b_low, a_low // b_high, a_high // b_low, a_high // b_high)
        case "div":
            return _hull(0, a_low, a_high) if b_low == 0 else _hull(a_low, a_high, -a_low, -a_high)
        case "mod":
            return min(0, b_low + 1), max(0, min(b_high - 1, a_high) if a_low >= 0 else b_high - 1)
        case "shr" if b_low >= 0:
            counts = (min(b_low, type_.bits), min(b_high, type_.bits))
            return _hull(*(value >> count for value in (a_low, a_high) for count in counts))
        case "shl" if b_low >= 0 and b_high < type_.bits:
            return _hull(a_low << b_low, a_low << b_high, a_high << b_low, a_high << b_high)
        case "and" if a_low >= 0 or b_low >= 0:
            return 0, min(high for low, high in operands if low >= 0)
        case "or" | "xor" if a_low >= 0 and b_low >= 0:
            return 0, (1 << max(a_high, b_high).bit_length()) - 1
        case "popcount" | "clz":
            return 0, type_.bits
    return None
