"""Formulas printed as C give what `evaluate` gives."""

import ctypes
import itertools
from pathlib import Path

from krn.backends.export import formulas
from krn.compiler.formula import evaluate, python, substituted, typed
from krn.dsl.types import BOOL, I64, SCALARS, U64
from support.exported import STRICT
from support.machine import require_program
from support.processes import output_of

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


def test_every_operator_at_the_extremes(tmp_path):
    every = list(cases())
    lines = [f'#include "{Path(formulas.__file__).with_name("host") / "integers.h"}"']
    for number, (formula, *ranges) in enumerate(every):
        text = formulas.c_text(formula, str, dict(zip("ab", ranges, strict=True)))
        # Where they fit, the names are as narrow as they may be.
        a, b = ("int64_t" if high <= I64.highest else "krn_wide" for _, high in ranges)
        lines.append(f"void f{number}(krn_wide *v) {{ {a} a = v[0]; {b} b = v[1]; (void)a, (void)b; v[0] = {text}; }}")
    (tmp_path / "f.c").write_text("\n".join(lines))
    flags = ["-O1", "-std=c99", "-pedantic", *STRICT, "-shared", "-fPIC"]
    output_of([require_program("cc"), *flags, "f.c", "-o", "f.so"], cwd=tmp_path)
    library = ctypes.CDLL(tmp_path / "f.so")
    for number, (formula, *ranges) in enumerate(every):
        function, text = library[f"f{number}"], python(formula, str, dict(zip("ab", ranges, strict=True)))
        in_python = eval(f"lambda a, b: {text}", {"typed": typed})
        for a, b in itertools.product(*(edges(*own) for own in ranges)):
            values = ctypes.create_string_buffer(b"".join(n.to_bytes(16, "little", signed=True) for n in (a, b)))
            function(values)
            found = int.from_bytes(values[:16], "little", signed=True)
            assert found == expected(formula, a, b) == max(WIDE[0], min(in_python(a, b), WIDE[1])), (formula, a, b)
