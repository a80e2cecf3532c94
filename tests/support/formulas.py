"""Formulas that use every operator, and values at the edges of their ranges."""

from krn.compiler.formula import evaluate, substituted, typed
from krn.dsl.types import BOOL, I64, SCALARS, U64

COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
BINARY = ["add", "sub", "mul", "div", "mod", "min", "max", "and", "or", "xor", "shl", "shr", "mulhi", *COMPARISONS]
UNARY = ["neg", "abs", "not", "popcount", "clz"]
ANY, WIDE = (I64.lowest, U64.highest), (-(1 << 127), (1 << 127) - 1)


def edges(low, high):
    near = {0, 2, 7, 31, 63, 1 << 31, 1 << 32, 1 << 63, low, high, high // 2}
    return sorted({n for base in near for n in (base - 1, base, base + 1, -base) if low <= n <= high})


def cases():
    """Each formula of `a` and `b`, with their ranges."""
    for ranges in (ANY, ANY), ((-(1 << 31), 1 << 31),) * 2:
        for op in ["add", "sub", "mul", "min", "max", *COMPARISONS]:
            yield (op, "a", "b"), *ranges
        for op in ["add", "mul", "min", "max"]:
            yield (op, "a", "b", "a", -3), *ranges
        for op in ["div", "mod"]:
            yield ("select", "b", (op, "a", "b"), I64.lowest), *ranges
            yield (op, ("mul", "a", 1 << 62), ("max", "b", 1)), *ranges
        yield ("bit_length", ("max", ("mul", "a", 5), 0)), *ranges
        yield ("select", ("lt", "a", U64.highest), ("sub", 1 << 70, "b"), ("add", ("lt", "a", "b"), 1 << 31)), *ranges
    for op in ["and", "or"]:
        yield (op, "a", "b", int(op == "and")), (0, 1), (0, 1)
    for op in ["and", "or", "xor", "eq", "ne"]:
        yield ("typed", op, "bool", "a", "b"), (0, 1), (0, 1)
    yield ("typed", "not", "bool", "a"), (0, 1), (0, 0)
    for type_ in (own for own in SCALARS.values() if not own.is_float and own != BOOL):
        yield ("typed", "cast", type_.name, "a"), ANY, (0, 0)
        # The second range lets most operators be printed as exact ones.
        for own in (type_.lowest, type_.highest), (max(type_.lowest, -2), 3):
            yield from ((("typed", op, type_.name, "a", "b"), own, own) for op in BINARY)
            yield from ((("typed", op, type_.name, "a", 3), own, (0, 0)) for op in ["shl", "shr", "div", "mod"])
            yield from ((("typed", op, type_.name, "a"), own, (0, 0)) for op in UNARY)


def expected(formula, a, b):
    if formula[0] == "typed":  # `evaluate` is printed too, so it is checked as well
        return int(typed(*formula[1:3], *substituted(formula, {"a": a, "b": b})[3:]))
    return max(WIDE[0], min(evaluate(formula, {"a": a, "b": b}), WIDE[1]))
