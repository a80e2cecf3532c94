"""The language's operations as instructions, on scalars and vectors alike. None traps or gives poison."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import inf

from krn.backends.cpu.llvm.dots import dot
from krn.backends.cpu.llvm.halves import Halves
from krn.backends.cpu.llvm.vectors import Value, Vectors, literal, scalar_type
from krn.backends.cpu.llvm.writer import suffix
from krn.backends.cpu.lowering.dots import DOTS
from krn.backends.cpu.vecmath import RSQRT_ESTIMATE
from krn.dsl.types import BOOL, F64, I32, I64, SCALARS, Number, Scalar

_FLOAT_COMPARISONS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}
_FLOAT_INTRINSICS = {
    "abs": "fabs", "floor": "floor", "ceil": "ceil", "round": "roundeven", "trunc": "trunc", "sqrt": "sqrt",
    "copysign": "copysign", "fma": "fma",
}  # fmt: skip


class Arithmetic:
    """Operands are all uniform, or, with `wide`, all vectors."""

    def __init__(self, lanes: Vectors, wide: bool) -> None:
        self.lanes = lanes
        self.out = lanes.out
        self.wide = wide

    def shaped(self, element: str) -> str:
        return self.lanes.of(element) if self.wide else element

    def type(self, type_: Scalar) -> str:
        return self.shaped(scalar_type(type_))

    def number(self, value: Number, type_: Scalar) -> str:
        text = literal(value, type_)
        return self.lanes.splat(scalar_type(type_), text) if self.wide else text

    def binary(self, instruction: str, type_: Scalar, a: str, b: str) -> str:
        return self.out.value(f"{instruction} {self.type(type_)} {a}, {b}")

    def select(self, condition: str, type_: Scalar, a: str, b: str) -> str:
        return self.out.value(f"select {self.type(BOOL)} {condition}, {self.type(type_)} {a}, {self.type(type_)} {b}")

    def convert(self, instruction: str, source: Scalar, text: str, target: Scalar) -> str:
        return self.out.value(f"{instruction} {self.type(source)} {text} to {self.type(target)}")

    def apply(self, name: str, args: Sequence[Value], result: Scalar) -> str:
        first = args[0]
        if self.wide and first.type == result == BOOL and name in ("and", "or", "xor", "not", "select"):
            return self.on_bools(name, *(arg.text for arg in args))
        if name == "select":
            return self.select(first.text, result, args[1].text, args[2].text)
        if name in DOTS.values():
            return dot(self.lanes, name, *(arg.text for arg in args))
        if name == "cast":
            return self.cast(first, result)
        if name == "bitcast":
            return self.convert("bitcast", first.type, first.text, result)
        if first.type.is_float:
            return self.on_floats(name, first.type, [arg.text for arg in args])
        return self.on_integers(name, first, args[-1])

    def on_bools(self, name: str, *args: str) -> str:
        logic = self.lanes.logic
        if name != "select":
            return logic(name, *args)
        condition, a, b = args
        return logic("or", logic("and", condition, a), logic("and", logic("not", condition), b))

    def on_floats(self, name: str, type_: Scalar, args: list[str]) -> str:
        a, b = args[0], args[-1]
        if name in _FLOAT_COMPARISONS:
            return self.binary(f"fcmp {_FLOAT_COMPARISONS[name]}", type_, a, b)
        if name in _FLOAT_INTRINSICS:
            return self.out.intrinsic(_FLOAT_INTRINSICS[name], self.type(type_), *args)
        match name:
            case "add" | "sub" | "mul" | "div":
                return self.binary(f"f{name}", type_, a, b)
            case "neg":
                return self.out.value(f"fneg {self.type(type_)} {a}")
            case "isnan":
                return self.binary("fcmp uno", type_, a, a)
            case "isinf":
                return self.binary("fcmp oeq", type_, self.on_floats("abs", type_, [a]), self.number(inf, type_))
            case "min" | "max":
                return self.extreme(name, type_, a, b)
        assert name == RSQRT_ESTIMATE, name
        return self.rsqrt_estimate(type_, a)

    def extreme(self, name: str, type_: Scalar, a: str, b: str) -> str:
        """`min` or `max`. With a constant, LLVM is left with one comparison."""
        a, b = (a, b) if b.startswith("%") else (b, a)
        word, order = SCALARS[f"i{type_.bits}"], "ol" if name == "min" else "og"
        better = self.select(self.binary(f"fcmp {order}t", type_, b, a), type_, b, a)
        if a.startswith("%"):
            # Equal numbers differ at most in the sign of a zero.
            ties = self.convert(
                "sext", BOOL, self.binary("fcmp oeq" if name == "min" else "fcmp une", type_, a, b), word
            )
            own, other = (self.convert("bitcast", type_, text, word) for text in (better, b))
            inner, outer = ("and", "or") if name == "min" else ("or", "and")
            better = self.convert(
                "bitcast", word, self.binary(outer, word, own, self.binary(inner, word, other, ties)), type_
            )
        else:
            worse_zero = self.number(0 if name == "min" else word.lowest, word)
            loses_ties = self.binary("icmp eq", word, self.convert("bitcast", type_, a, word), worse_zero)
            better = self.select(
                loses_ties, type_, self.select(self.binary(f"fcmp {order}e", type_, b, a), type_, b, a), better
            )
        return self.select(self.binary("fcmp uno", type_, a, a), type_, b, better)

    def rsqrt_estimate(self, type_: Scalar, a: str) -> str:
        """AVX-512's, in pieces of one register."""
        count, size = self.lanes.width if self.wide else 1, 512 // type_.bits
        element = scalar_type(type_)
        register, function = f"<{size} x {element}>", f"llvm.x86.avx512.rsqrt14.{'ps' if size == 16 else 'pd'}.512"
        whole = f"<{count} x {element}>"
        source = a if self.wide else self.out.value(f"bitcast {element} {a} to {whole}")
        pieces = []
        for at in range(0, count, size):
            piece = self.lanes.shuffle(whole, source, source, (at + lane % count for lane in range(size)))
            arguments = (register, piece), (register, "zeroinitializer"), (f"i{size}", "-1")
            pieces.append(self.out.call(register, function, *arguments))
        joined = self.lanes.joined(element, size, pieces, count)
        return joined if self.wide else self.out.value(f"bitcast {whole} {joined} to {element}")

    def on_integers(self, name: str, first: Value, last: Value) -> str:
        type_, a, b = first.type, first.text, last.text
        sign = "s" if type_.is_signed else "u"
        match name:
            case "add" | "sub" | "mul" | "and" | "or" | "xor":
                return self.binary(name, type_, a, b)
            case "neg":
                return self.binary("sub", type_, self.number(0, type_), a)
            case "not":
                return self.binary("xor", type_, a, self.number(-1, type_))
            case "eq" | "ne":
                return self.binary(f"icmp {name}", type_, a, b)
            case "lt" | "le" | "gt" | "ge":
                return self.binary(f"icmp {sign}{name}", type_, a, b)
            case "inside":
                return self.binary("icmp ult", type_, a, b)
            case "min" | "max":
                return self.out.intrinsic(sign + name, self.type(type_), a, b)
            case "abs" if not type_.is_signed:
                return a
            case "abs" | "clz":
                function = f"llvm.{'abs' if name == 'abs' else 'ctlz'}.{suffix(self.type(type_))}"
                return self.out.call(self.type(type_), function, (self.type(type_), a), ("i1", "false"))
            case "popcount":
                return self.out.intrinsic("ctpop", self.type(type_), a)
            case "mulhi":
                double = replace(type_, bits=2 * type_.bits)
                product = self.binary("mul", double, self.cast(first, double), self.cast(last, double))
                high = self.binary("lshr", double, product, self.number(type_.bits, double))
                return self.convert("trunc", double, high, type_)
            case "shl" | "shr":
                return self.shift(name, first, last)
        assert name in ("div", "mod"), name
        return self.divide(name, first, last)

    def shift(self, name: str, value: Value, count: Value) -> str:
        type_ = value.type
        instruction = "shl" if name == "shl" else "ashr" if type_.is_signed else "lshr"
        small = self.binary("icmp ult", count.type, count.text, self.number(type_.bits, count.type))
        limited = self.select(small, type_, self.cast(count, type_), self.number(type_.bits - 1, type_))
        shifted = self.binary(instruction, type_, value.text, limited)
        return shifted if instruction == "ashr" else self.select(small, type_, shifted, self.number(0, type_))

    def divide(self, name: str, dividend: Value, divisor: Value) -> str:
        type_, a, b = dividend.type, dividend.text, divisor.text
        zero, one = self.number(0, type_), self.number(1, type_)
        low, high = divisor.bounds
        if low == high and low > 0 and low & low - 1 == 0:
            if name == "mod":
                return self.binary("and", type_, a, self.number(low - 1, type_))
            return self.binary(
                "ashr" if type_.is_signed else "lshr", type_, a, self.number(low.bit_length() - 1, type_)
            )
        signed = dividend.bounds[0] < 0 or low < 0
        # Bounds say nothing of idle lanes, so the divisors that trap are always replaced: 0, and -1 with a sign.
        by_zero = self.binary("icmp eq", type_, b, zero)
        by_minus_one = self.binary("icmp eq", type_, b, self.number(-1, type_)) if signed else by_zero
        safe = self.select(self.binary("or", BOOL, by_zero, by_minus_one), type_, one, b)
        quotient = self.floor_quotient(type_, a, safe, signed, low == high)
        if name == "mod":
            return self.binary("sub", type_, a, self.binary("mul", type_, quotient, safe))
        if signed:
            quotient = self.select(by_minus_one, type_, self.binary("sub", type_, zero, a), quotient)
        return self.select(by_zero, type_, zero, quotient)

    def floor_quotient(self, type_: Scalar, a: str, b: str, signed: bool, by_constant: bool) -> str:
        if self.wide and type_.bits <= 32 and not by_constant:
            # There is no vector division of integers. In f64, a quotient of these never rounds up to a whole number.
            real = self.binary("fdiv", F64, self.cast(Value(type_, a), F64), self.cast(Value(type_, b), F64))
            floored = self.on_floats("floor", F64, [real]) if signed else real
            return self.out.value(f"freeze {self.type(type_)} {self.truncated(F64, floored, type_)}")
        if not signed:
            return self.binary("udiv", type_, a, b)
        zero = self.number(0, type_)
        quotient = self.binary("sdiv", type_, a, b)
        remainder = self.binary("sub", type_, a, self.binary("mul", type_, quotient, b))
        opposed = self.binary("icmp slt", type_, self.binary("xor", type_, remainder, b), zero)
        rounded_up = self.binary("and", BOOL, opposed, self.binary("icmp ne", type_, remainder, zero))
        return self.binary("add", type_, quotient, self.convert("sext", BOOL, rounded_up, type_))

    def cast(self, value: Value, target: Scalar) -> str:
        source, text = value.type, value.text
        if source == target:
            return text
        if source.is_half or target.is_half:
            return Halves(self).widened(source, text) if source.is_half else Halves(self).narrowed(text, target)
        if target == BOOL:
            return self.binary("fcmp une" if source.is_float else "icmp ne", source, text, self.number(0, source))
        if source.is_float and target.is_float:
            return self.convert("fpext" if target.bits > source.bits else "fptrunc", source, text, target)
        if source.is_float and target == I64 and self.wide and self.lanes.target.lacks_wide_conversions:
            return self.through_32_bits(source, text)
        if source.is_float:
            return self.saturated(source, text, target)
        if target.is_float:
            signed = source.is_signed or (source.bits >= 32 and value.bounds[1] < 1 << source.bits - 1)
            return self.convert("sitofp" if signed else "uitofp", source, text, target)
        if source == BOOL or target.bits > source.bits:
            return self.convert("sext" if source.is_signed else "zext", source, text, target)
        return self.convert("trunc", source, text, target) if target.bits < source.bits else text

    def through_32_bits(self, source: Scalar, text: str) -> str:
        """To i64, which goes lane by lane only if some value needs it."""
        out, type_ = self.out, self.type(I64)
        slot, size = out.slot(type_), self.on_floats("abs", source, [text])
        out.do(f"store {type_} {self.convert('sext', I32, self.truncated(source, text, I32), I64)}, ptr {slot}")
        is_large = self.binary("fcmp uge", source, size, self.number(2.0**31, source))
        with out.only_if(self.lanes.any(self.lanes.mask(is_large)), rare=True):
            out.do(f"store {type_} {self.saturated(source, text, I64)}, ptr {slot}")
        return out.value(f"load {type_}, ptr {slot}")

    def truncated(self, source: Scalar, text: str, target: Scalar) -> str:
        return self.convert("fptosi" if target.is_signed else "fptoui", source, text, target)

    def saturated(self, source: Scalar, text: str, target: Scalar) -> str:
        """LLVM's own saturating conversion goes lane by lane on x86."""
        above_lowest = self.binary("fcmp ogt", source, text, self.number(float(target.lowest), source))
        too_high = self.binary("fcmp oge", source, text, self.number(float(target.highest + 1), source))
        result = self.select(
            too_high, target, self.number(target.highest, target), self.toward_zero(source, text, target)
        )
        result = self.select(above_lowest, target, result, self.number(target.lowest, target))
        if not target.is_signed:
            return result
        return self.select(self.binary("fcmp uno", source, text, text), target, self.number(0, target), result)

    def toward_zero(self, source: Scalar, text: str, target: Scalar) -> str:
        if target.bits < 32:
            return self.convert("trunc", I32, self.truncated(source, text, I32), target)
        return self.truncated(source, text, target)
