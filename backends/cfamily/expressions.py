"""IR expressions as C, with the language's arithmetic and no undefined behaviour.

The text for a value has the value's own C type, except that one of fewer than 32 bits may come as an `int`.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from math import isinf, isnan
from typing import NamedTuple

from krn.backends.cfamily.entry import PAIR
from krn.backends.cfamily.unit import Unit, unsigned
from krn.compiler import build, ir
from krn.compiler.interval_arithmetic import Interval, unwrapped, whole, within
from krn.compiler.intervals import floor_of, interval
from krn.compiler.traverse import has_more_nodes
from krn.dsl import halves
from krn.dsl.layout import dtype_of
from krn.dsl.types import BOOL, F32, I16, I32, I64, SCALARS, U16, U32, U64, Scalar


class Binding(IntEnum):
    """How tightly an operator binds. All bit operators count as one, so that mixing them takes parentheses."""

    CHOICE, OR, AND, BITS, COMPARISON, SUM, PRODUCT, UNARY, ATOM = range(9)


class Code(NamedTuple):
    text: str
    binding: Binding = Binding.ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%"}
_BITS = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_SHORT_MASK = 9  # nodes
_WRAPPING = frozenset({"add", "sub", "mul", "neg"})
_SIGN_BITS = (1 << 15, 1 << 31, 1 << 63)
_LEAST_NORMAL = 2.0**-126  # in f32
_MATH_NAMES = {"abs": "fabs", "min": "fmin", "max": "fmax", "round": "rint"}


def infix(name: str, a: Code, b: Code) -> Code:
    if name in _BITS:
        return Code(f"{a.within(Binding.UNARY)} {_BITS[name]} {b.within(Binding.UNARY)}", Binding.BITS)
    if name in _COMPARISONS:
        return Code(f"{a.within(Binding.SUM)} {_COMPARISONS[name]} {b.within(Binding.SUM)}", Binding.COMPARISON)
    binding = Binding.SUM if name in ("add", "sub") else Binding.PRODUCT
    return Code(f"{a.within(binding)} {_ARITHMETIC[name]} {b.within(binding + 1)}", binding)


def _prefix(symbol: str, operand: Code) -> Code:
    return Code(symbol + operand.within(Binding.ATOM), Binding.UNARY)


def choice(condition: Code, a: Code, b: Code) -> Code:
    return Code(f"{condition.within(Binding.OR)} ? {a.within(Binding.OR)} : {b.within(Binding.OR)}", Binding.CHOICE)


class Expressions:
    def __init__(self, unit: Unit, names: dict[ir.Var, str], known: dict[ir.Var, Interval]) -> None:
        self.unit = unit
        self.dialect = unit.dialect
        self.names = names
        self.known = known
        self.floors: dict[ir.Var, float] = {}
        self.arguments: set[ir.Var] = set()  # whose values come straight from the argument block

    def text(self, expr: ir.Expr) -> str:
        return self.code(expr).text

    def code(self, expr: ir.Expr) -> Code:
        match expr:
            case ir.Var():
                return Code(self.names[expr])
            case ir.Const():
                return self.constant(expr)
            case ir.Op("select", operands):
                return choice(*map(self.code, operands))
            case ir.Op("cast", (operand,)):
                return self.cast(operand, expr.type)
            case ir.Op("bitcast", (operand,)):
                return self.bitcast(self.code(operand), operand.type, expr.type)
            case ir.Op(name, operands) if name.startswith(PAIR):
                half = SCALARS[name.split()[-1]]
                return self.call(
                    self.unit.helper("pair", "pair", half, one=self.unit.helper("to_half", "to", half)), *operands
                )
            case ir.Op("lt" | "le" | "gt" | "ge" as name, (a, b)) if a.type.is_integer:
                return infix(name, self.sign_tested(a), self.sign_tested(b))
            case ir.Op(name, (a, b)) if name in _COMPARISONS:
                return infix(name, self.code(a), self.code(b))
        operand_type = expr.args[0].type
        if operand_type == BOOL:
            return self.logical(expr)
        return self.floating(expr) if operand_type.is_float else self.integer(expr)

    def converted(self, code: Code, type_: Scalar) -> Code:
        return Code(f"({self.unit.scalar(type_)}){code.within(Binding.UNARY)}", Binding.UNARY)

    def call(self, function: str, *operands: ir.Expr) -> Code:
        return Code(f"{function}({', '.join(map(self.text, operands))})")

    def constant(self, constant: ir.Const) -> Code:
        value, type_ = constant.value, constant.type
        if type_ == BOOL:
            return Code("true" if value else "false")
        if type_.is_half:
            return self.converted(Code(f"{halves.to_bits(value, type_):#06x}"), type_)
        if type_.is_float and (isnan(value) or isinf(value)):
            special = self.converted(Code(self.dialect.nan if isnan(value) else self.dialect.infinity), type_)
            return _prefix("-", special) if value < 0 else special
        if type_.is_float:
            self.unit.scalar(type_)
            text = str(dtype_of(type_).type(value)) + "f" * (type_ == F32)
        else:
            suffix = "u" * (not type_.is_signed and type_.bits >= 32) + self.dialect.long_suffix * (type_.bits == 64)
            if type_.is_signed and type_.bits >= 32 and value == type_.lowest:
                return Code(f"{value + 1}{suffix} - 1", Binding.SUM)
            text = f"{value}{suffix}"
        return Code(text, Binding.UNARY if text.startswith("-") else Binding.ATOM)

    def cast(self, operand: ir.Expr, type_: Scalar) -> Code:
        if operand.type.is_half:
            return self.call(self.unit.helper("from_half", "from", operand.type), operand)
        if type_.is_half:
            return self.call(self.unit.helper("to_half", "to", type_), operand)
        if type_ == BOOL:
            return infix("ne", self.code(operand), self.code(build.const(0, operand.type)))
        if operand.type.is_float and type_.is_integer:
            limits = (type_.lowest, type_.highest)
            function = self.unit.helper(
                "saturate",
                f"{type_}_from",
                operand.type,
                target=type_,
                edges=[self.text(build.const(edge, operand.type)) for edge in (type_.lowest, type_.highest + 1)],
                limits=[self.text(build.const(limit, type_)) for limit in limits],
            )
            return self.call(function, operand)
        if type_ == F32 and operand.type.is_integer and operand.type.bits < 32:
            # NVIDIA's conversion of a short type is several times slower.
            return self.converted(self.call(self.opaque(operand.type), operand), type_)
        converted = self.converted(self.code(operand), type_)
        if operand in self.arguments and operand.type in (I64, U64) and type_ in (I32, U32):
            # Else the greater of two arguments' low halves is chosen in 64 bits, of which NVIDIA's assembler may keep
            # only 16. Sizes never come here, since they are read in 32 bits.
            return Code(f"{self.opaque(type_)}({converted.text})")
        return converted

    def bitcast(self, code: Code, source: Scalar, target: Scalar) -> Code:
        if source.is_half or target.is_half:
            return self.converted(code, target)
        if source.is_float:
            bits = Code(self.dialect.operations[f"bitcast:{unsigned(source)}"].format(code.text))
            return bits if target == unsigned(source) else self.converted(bits, target)
        if target.is_float:
            bits = code if source == unsigned(target) else self.converted(code, unsigned(target))
            return Code(self.dialect.operations[f"bitcast:{self.unit.scalar(target)}"].format(bits.text))
        return self.converted(code, target)

    def logical(self, expr: ir.Op) -> Code:
        codes = list(map(self.code, expr.args))
        if expr.name == "not":
            return _prefix("!", codes[0])
        if expr.name == "xor":
            return infix("ne", *codes)
        symbol, binding = ("&&", Binding.AND) if expr.name in ("and", "min", "mul") else ("||", Binding.OR)
        parts = [code.text if code.binding == binding else code.within(Binding.COMPARISON) for code in codes]
        return Code(f" {symbol} ".join(parts), binding)

    def mask(self, condition: ir.Expr) -> Code:
        """Without `&&`, which becomes a branch where its right side takes a few instructions."""
        terms = list(map(self.code, build.conjuncts(condition)))
        if len(terms) <= 1 or not has_more_nodes(condition, _SHORT_MASK):
            return self.code(condition)
        terms[0] = self.converted(terms[0], I32)  # or a compiler warns
        return Code(" & ".join(term.within(Binding.UNARY) for term in terms), Binding.BITS)

    def floating(self, expr: ir.Op) -> Code:
        name, type_ = expr.name, expr.args[0].type
        if type_ == F32 and not self.unit.fast_math:
            self.unit.features |= {"denormals", "division"} if name in ("div", "sqrt") else {"denormals"}
        if name == "mod":
            return self.call(self.unit.helper("float_mod", "mod", type_), *expr.args)
        if name in _ARITHMETIC:
            return infix(name, *map(self.code, expr.args))
        if name == "neg":
            return _prefix("-", self.code(expr.args[0]))
        if name in ("isnan", "isinf"):
            return self.converted(self.call(name, *expr.args), BOOL)
        result = self.function(name, type_, expr.args)
        if name in ir.APPROXIMATE and self.dialect.fuses_functions:
            return Code(f"{self.unit.helper('rounded', 'rounded', type_)}({result.text})")
        return result

    def function(self, name: str, type_: Scalar, operands: Sequence[ir.Expr]) -> Code:
        if self.unit.fast_math and (fast := self.dialect.fast_operations.get(f"{name}:{type_}")):
            return Code(fast.format(*map(self.text, operands)))
        can_tie = not any(isinstance(operand, ir.Const) and operand.value for operand in operands)
        if name in ("min", "max") and can_tie and not self.dialect.orders_zeros:
            return self.call(self.unit.helper("extreme", name, type_, op=name), *operands)
        if (name, type_) == ("erf", F32):
            return self.call(self.unit.helper("erf", "erf", type_), *operands)
        if (name, type_) == ("rsqrt", F32) and floor_of(operands[0], self.floors) >= _LEAST_NORMAL:
            return self.call(self.unit.helper("rsqrt_of_normal", "rsqrt_of_normal", type_), *operands)
        return self.call(_MATH_NAMES.get(name, name) + self.dialect.float_suffix * (type_ == F32), *operands)

    # Integers

    def bounds(self, expr: ir.Expr) -> Interval:
        return interval(expr, self.known)

    def opaque(self, type_: Scalar) -> str:
        return self.unit.helper("opaque", "opaque", type_ if type_.bits >= 32 else I32)

    def sign_tested(self, expr: ir.Expr) -> Code:
        """For an operand whose sign bit an operation may look at.

        NVIDIA's compilers turn every spelling of an absolute value into one instruction, and then take its result never
        to be negative, though the least integer's is. They cannot if they do not see whose sign is tested.
        """
        low, high = self.bounds(expr)
        has_sign_bit = low <= I32.lowest or high >= U32.highest or low == I16.lowest or high == U16.highest
        if isinstance(expr, ir.Const) or not has_sign_bit:
            return self.code(expr)
        return self.call(self.opaque(expr.type), expr)

    def may_overflow(self, expr: ir.Op) -> bool:
        result = unwrapped(expr.name, expr.type, list(map(self.bounds, expr.args)))
        return expr.type not in (U32, U64) and not (result and within(result, whole(expr.type)))

    def modular(self, expr: ir.Expr, leading: bool = True) -> Code:
        """Congruent to the value. If `leading`, in an unsigned type, to which C then converts the other operand."""
        wide = unsigned(expr.type, 32)
        if isinstance(expr, ir.Op) and expr.name in _WRAPPING and self.may_overflow(expr):
            first = self.modular(expr.args[0])
            if expr.name == "neg":
                return infix("sub", Code("0"), first)
            return infix(expr.name, first, self.modular(expr.args[1], leading=False))
        is_cast = leading or (build.integer_value(expr) or 0) < 0  # nvcc warns of a constant that changes its sign
        return self.converted(self.code(expr), wide) if is_cast and expr.type != wide else self.code(expr)

    def integer(self, expr: ir.Op) -> Code:
        name, type_, a, b = expr.name, expr.args[0].type, expr.args[0], expr.args[-1]
        match name:
            case "add" | "sub" | "mul" | "neg" if self.may_overflow(expr):
                return self.converted(self.modular(expr), type_)
            case "neg":
                return _prefix("-", self.code(a))
            case "and" if (mask := build.integer_value(b)) and abs(mask) in _SIGN_BITS:
                return infix(name, self.sign_tested(a), self.code(b))
            case "add" | "sub" | "mul" | "and" | "or" | "xor":
                return infix(name, self.code(a), self.code(b))
            case "not":
                flipped = _prefix("~", self.code(a))
                return flipped if type_.bits >= 32 else self.converted(flipped, type_)
            case "abs":
                if not type_.is_signed:
                    return self.code(a)
                return self.call(self.unit.helper("absolute", "abs", type_, opaque=self.opaque(type_)), a)
            case "inside":
                return infix("lt", *(self.code(build.cast(side, unsigned(type_))) for side in (a, b)))
            case "div" | "mod":
                return self.division(name, a, b)
            case "shl" | "shr":
                return self.shift(name, a, b)
        if type_.bits < 32:
            return self.code(build.cast(_in_32_bits(expr), type_))
        operations = self.dialect.operations
        texts = [self.sign_tested(arg).text if name in ("min", "max") else self.text(arg) for arg in expr.args]
        return Code(operations.get(f"{name}:{type_}", operations.get(name, "")).format(*texts))

    def division(self, name: str, a: ir.Expr, b: ir.Expr) -> Code:
        if self.bounds(a)[0] >= 0 and self.bounds(b)[0] > 0:
            return infix(name, self.code(a), self.code(b))
        divisor = build.integer_value(b) or 0
        if divisor > 0 and divisor.bit_count() == 1:
            return self.code(build.op("shr", a, divisor.bit_length() - 1) if name == "div" else _masked(a, divisor))
        return self.call(self.unit.helper(name, name, a.type), a, b)

    def shift(self, name: str, a: ir.Expr, count: ir.Expr) -> Code:
        low, high = self.bounds(count)
        is_in_range = within((low, high), (0, a.type.bits - 1))
        may_leave_sign = name == "shr" and (
            not is_in_range or any(low < n.bit_length() <= high + 1 for n in _SIGN_BITS)
        )
        shifted = self.sign_tested(a) if may_leave_sign else self.code(a)
        if not is_in_range:
            return Code(f"{self.unit.helper(name, name, a.type)}({shifted.text}, {self.text(count)})")
        steps = self.code(build.cast(count, I32) if isinstance(count, ir.Const) else count)
        if name == "shr" or a.type in (U32, U64):
            return infix(name, shifted, steps)
        return self.converted(infix(name, self.modular(a), steps), a.type)


def _masked(value: ir.Expr, power_of_two: int) -> ir.Expr:
    return build.op("and", value, power_of_two - 1)


def _in_32_bits(expr: ir.Op) -> ir.Expr:
    """`min`, `max`, `mulhi`, `popcount` or `clz` on a short type."""
    type_ = expr.type
    if expr.name in ("popcount", "clz"):
        count = build.op(expr.name, build.cast(build.cast(expr.args[0], unsigned(type_)), U32))
        return build.sub(count, 32 - type_.bits) if expr.name == "clz" else count
    a, b = (build.cast(operand, SCALARS[f"{type_.name[0]}32"]) for operand in expr.args)
    return build.op("shr", build.mul(a, b), type_.bits) if expr.name == "mulhi" else build.op(expr.name, a, b)
