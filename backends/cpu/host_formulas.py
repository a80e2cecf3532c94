"""`Formula`s as LLVM instructions. Each value is an i64: a narrower type is extended, and a u64 stands as its bits."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from itertools import count

from krn.compiler.formula import Formula, operands_of
from krn.dsl.arithmetic import COMPARISONS, wrap
from krn.dsl.types import BOOL, I64, SCALARS, U64, Scalar

DECLARATIONS = """
declare i64 @llvm.sadd.sat.i64(i64, i64)
declare i64 @llvm.ssub.sat.i64(i64, i64)
declare { i64, i1 } @llvm.smul.with.overflow.i64(i64, i64)
declare i64 @llvm.ctpop.i64(i64)
declare i64 @llvm.ctlz.i64(i64, i1)
"""


class Formulas:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers = count()

    def value(self, instruction: str) -> str:
        self.lines.append(f"  {(name := f'%v{next(self._numbers)}')} = {instruction}")
        return name

    def test(self, predicate: str, a: str, b: object) -> str:
        return self.value(f"icmp {predicate} i64 {a}, {b}")

    def select(self, condition: str, a: object, b: object) -> str:
        return self.value(f"select i1 {condition}, i64 {a}, i64 {b}")

    def op(self, name: str, a: object, b: object) -> str:
        return self.value(f"{name} i64 {a}, {b}")

    def evaluate(self, formula: Formula, value_of: Callable[[str], str]) -> str:
        """All operands are evaluated, and none traps."""
        known: dict[Formula, str] = {}

        def of(own: Formula) -> str:
            if isinstance(own, int):
                return str(wrap(int(own), I64))
            if own not in known:
                if isinstance(own, str):
                    known[own] = value_of(own)
                elif own[0] == "typed":
                    known[own] = self._typed(own[1], SCALARS[own[2]], *map(of, operands_of(own)))
                else:
                    known[own] = self._exact(own[0], list(map(of, operands_of(own))))
            return known[own]

        return of(formula)

    def _exact(self, op: str, operands: list[str]) -> str:
        match op:
            case "select":
                return self.select(self.test("ne", operands[0], 0), *operands[1:])
            case "bit_length":
                return self.op("sub", 64, self._leading_zeros(operands[0]))
            case "add" | "sub":
                return reduce(lambda a, b: self.value(f"call i64 @llvm.s{op}.sat.i64(i64 {a}, i64 {b})"), operands)
            case "mul":
                return reduce(self._saturating_product, operands)
            case "and" | "or":
                operands = [self._typed("ne", I64, own, "0") for own in operands]
        return reduce(lambda a, b: self._typed(op, I64, a, b), operands)

    def _saturating_product(self, a: str, b: str) -> str:
        both = self.value(f"call {{ i64, i1 }} @llvm.smul.with.overflow.i64(i64 {a}, i64 {b})")
        product, overflows = (self.value(f"extractvalue {{ i64, i1 }} {both}, {field}") for field in (0, 1))
        end = self.select(self.test("slt", self.op("xor", a, b), 0), I64.lowest, I64.highest)
        return self.select(overflows, end, product)

    def _leading_zeros(self, value: str) -> str:
        return self.value(f"call i64 @llvm.ctlz.i64(i64 {value}, i1 false)")

    def normal(self, value: str, type_: Scalar, signed: bool | None = None) -> str:
        """Its low bits as a value of the type."""
        spare = 63 if type_ == BOOL else 64 - type_.bits
        signed = type_.is_signed if signed is None else signed
        return self.op("ashr" if signed else "lshr", self.op("shl", value, spare), spare) if spare else value

    def _typed(self, op: str, type_: Scalar, a: str, b: str = "0") -> str:
        sign = "u" if type_ == U64 else "s"
        if op in COMPARISONS:
            return self.value(f"zext i1 {self.test(op if op in ('eq', 'ne') else sign + op, a, b)} to i64")
        match op:
            case "min" | "max":
                return self.select(self.test(f"{sign}{'lt' if op == 'min' else 'gt'}", a, b), a, b)
            case "cast":
                result = a
            case "neg" | "not":
                result = self.op("sub", 0 if op == "neg" else -1, a)
            case "abs":
                result = self.select(self.test("slt", a, 0), self.op("sub", 0, a), a) if type_.is_signed else a
            case "div" | "mod":
                result = self._divided(op, a, b, type_.is_signed)
            case "shl" | "shr":
                is_inside = self.test("ult", b, type_.bits)
                shifted = self.op(
                    "shl" if op == "shl" else "ashr" if type_.is_signed else "lshr", a, self.select(is_inside, b, 63)
                )
                result = shifted if op == "shr" and type_.is_signed else self.select(is_inside, shifted, 0)
            case "popcount":
                result = self.value(f"call i64 @llvm.ctpop.i64(i64 {self.normal(a, type_, signed=False)})")
            case "clz":
                result = self.op("sub", self._leading_zeros(self.normal(a, type_, signed=False)), 64 - type_.bits)
            case "mulhi":
                wide = (self.value(f"{'s' if type_.is_signed else 'z'}ext i64 {own} to i128") for own in (a, b))
                product = self.value("mul i128 {}, {}".format(*wide))
                result = self.value(f"trunc i128 {self.value(f'lshr i128 {product}, {type_.bits}')} to i64")
            case _:
                result = self.op(op, a, b)
        return self.normal(result, type_)

    def _divided(self, op: str, a: str, b: str, is_signed: bool) -> str:
        """Rounds down, and gives 0 for a divisor of 0."""
        is_zero = self.test("eq", b, 0)
        if not is_signed:
            return self.select(is_zero, 0, self.op("udiv" if op == "div" else "urem", a, self.select(is_zero, 1, b)))
        is_minus_one = self.test("eq", b, -1)
        divisor = self.select(is_zero, 1, self.select(is_minus_one, 1, b))
        quotient, rest = self.op("sdiv", a, divisor), self.op("srem", a, divisor)
        is_above = self.value(f"and i1 {self.test('ne', rest, 0)}, {self.test('slt', self.op('xor', rest, b), 0)}")
        if op == "mod":
            return self.select(is_above, self.op("add", rest, b), rest)
        quotient = self.select(is_above, self.op("sub", quotient, 1), quotient)
        return self.select(is_zero, 0, self.select(is_minus_one, self.op("sub", 0, a), quotient))
