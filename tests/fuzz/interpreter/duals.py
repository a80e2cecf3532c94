"""Arithmetic on dual numbers, in the place of `scalars`: each float carries its derivative by every input.

All is computed in f64, with a running error bound for the type that the source has. The bound holds for forward and
reverse mode alike, since it adds up the errors along each path from an input. In reverse mode a path is also rounded
wherever it meets another: a number's cotangent is the sum of one term for each of its uses.
"""

import math
from functools import partial, reduce

import numpy as np

from fuzz.interpreter import scalars
from fuzz.interpreter.slopes import slope
from fuzz.interpreter.state import TooLongError
from fuzz.values import complex_of
from krn.dsl.types import F64, Complex

_EXACT = {"neg", "abs", "min", "max"}
_ROUNDED = {"cast", "add", "sub", "mul", "div", "sqrt"}
_LINEAR = {"cast", "neg", "add", "sub"}
_STEPS = {*scalars.COMPARISONS, "floor", "ceil", "round", "trunc", "sign", "isnan", "isinf"}
_FUNCTION_ULPS = 16


class Dual(float):
    """`rows` is None for a constant. Else it has a column for each input, with the derivative, the sum of its terms'
    sizes, and a bound on its error. `meetings` is the relative error of adding the terms of its uses so far."""

    __slots__ = ("error", "meetings", "rows")

    def __new__(cls, value, error=0.0, rows=None):
        self = super().__new__(cls, value)
        self.error, self.rows, self.meetings = error, rows, 0.0
        return self


def error_of(number):
    return getattr(number, "error", 0.0)


def rows_of(number):
    """For one more use, whose term the reverse sweep adds to those of all earlier ones."""
    if (rows := getattr(number, "rows", None)) is None or not number.meetings:
        return rows
    return np.array([rows[0], rows[1], rows[2] + number.meetings * rows[1]])


def parts_of(number):
    return (number.real, number.imag) if isinstance(number, complex) else (number, 0.0)


def epsilon(type_):
    return 2.0**-type_.format.fraction_bits


def _nearby(operands):
    """The operands, each in turn moved further than rounding can have moved it."""
    for at, operand in enumerate(operands):
        if error := 4 * error_of(operand):
            yield (*operands[:at], operand - error, *operands[at + 1 :])
            yield (*operands[:at], operand + error, *operands[at + 1 :])


class Duals:
    def __init__(self, limit):
        self.operations, self.limit = 0, limit
        self.is_sure = True  # Else rounding may decide a branch, or there is no derivative to be had.

    def stop_gradient(self, number):
        if isinstance(number, complex):
            return complex_of(*map(self.stop_gradient, parts_of(number)))
        return Dual(number, number.error) if isinstance(number, Dual) else number

    def bitcast(self, value, source, target):
        self.is_sure &= not isinstance(value, Dual)
        return scalars.bitcast(value, source, target)

    def cast(self, value, target):
        if isinstance(target, Complex):
            return complex_of(*(self.cast(part, target.part) for part in parts_of(value)))
        if isinstance(value, Dual) and target.is_float:
            return self.smooth("cast", target, (value,))
        return self.step(partial(scalars.cast, target=target), value)

    def whole_power(self, base, type_, exponent):
        one = self.cast(1, type_)
        base = self.apply("div", type_, one, base) if exponent < 0 else base
        return reduce(partial(self.apply, "mul", type_), [base] * abs(exponent), one)

    def apply(self, op, type_, *operands):
        self.operations += 1
        if self.operations > self.limit:
            raise TooLongError
        if isinstance(type_, Complex):
            return self.complex(op, type_.part, *map(parts_of, operands))
        if not type_.is_float:
            return scalars.apply(op, type_, *operands)
        if op in _STEPS:
            return self.step(partial(scalars.apply, op, F64), *operands)
        do = self.in_type(type_)
        match op, operands:
            case "clamp", (x, low, high):
                return do("min", do("max", x, low), high)
            case "fma", (a, b, c):
                return do("add", do("mul", a, b), c)
            case "mix", (a, b, t):
                return do("add", do("sub", a, do("mul", t, a)), do("mul", t, b))
            case "mod", (a, b):
                return do("sub", a, do("mul", b, do("floor", do("div", a, b))))
            case "copysign", (a, b):
                self.is_sure &= a != 0 and b != 0
                return do("mul", do("abs", a), do("sign", b))
            case "atan2", (y, x):
                self.is_sure &= x > 0 or abs(y) > 4 * error_of(y)  # the branch cut
        return self.smooth(op, type_, operands)

    def in_type(self, type_):
        return lambda op, *operands: self.apply(op, type_, *operands)

    def step(self, function, *operands):
        """For what is constant between its jumps."""
        result = function(*operands)
        self.is_sure &= all(function(*moved) == result for moved in _nearby(operands))
        return result

    def smooth(self, op, type_, operands):
        value = float(operands[0]) if op == "cast" else scalars.apply(op, F64, *map(float, operands))
        unit = epsilon(type_)
        relative = 0 if op in _EXACT else unit if op in _ROUNDED or type_.is_half else _FUNCTION_ULPS * unit
        nearby, error, rows = [] if op in _LINEAR else list(_nearby(operands)), 0.0, None
        for number, operand in enumerate(operands):
            if not isinstance(operand, Dual) or not (operand.error or operand.rows is not None):
                continue
            own = slope(op, number, operands)
            doubt = max([abs(slope(op, number, moved) - own) for moved in nearby], default=0.0)
            if op in _EXACT and not (own or doubt):  # it was not chosen, and may be a NaN
                continue
            size = abs(own) + doubt
            error += size * operand.error
            if operand.rows is not None:
                doubt += relative * (abs(own) + (op not in _ROUNDED))  # a rule may cancel, as 1 - tanh(x) ** 2 does
                term = np.array([[own, 0, 0], [0, size, 0], [0, doubt, size]]) @ rows_of(operand)
                operand.meetings += epsilon(type_.computed_in) / 2
                rows = term if rows is None else rows + term
        # A short binary fraction is exact whatever the order of a sum, so ties between such are true ones.
        is_short = op in _ROUNDED and not error and value * 64 % 1 == 0 and scalars.rounded(value, type_) == value
        if relative and not is_short:
            largest = 2.0**2.0 ** (type_.format.exponent_bits - 2)
            self.is_sure &= not abs(value) > 8 * largest
            error += relative * abs(value) + 4 * unit / largest / largest
        return Dual(value, error, rows)

    def complex(self, op, part, z, w=(0.0, 0.0)):
        (a, b), (c, d), do = z, w, self.in_type(part)

        def of(op, *operands):
            return parts_of(self.complex(op, part, *operands))

        def polar(size, angle):
            return complex_of(do("mul", size, do("cos", angle)), do("mul", size, do("sin", angle)))

        match op:
            case "re" | "im":
                return z[op == "im"]
            case "eq" | "ne":
                return (do("eq", a, c) and do("eq", b, d)) == (op == "eq")
            case "isnan" | "isinf":
                return any(map(getattr(math, op), z))
            case "add" | "sub":
                return complex_of(do(op, a, c), do(op, b, d))
            case "neg" | "conj":
                return complex_of(do("neg", a) if op == "neg" else a, do("neg", b))
            case "mul":
                real, imag = do("sub", do(op, a, c), do(op, b, d)), do("add", do(op, a, d), do(op, b, c))
                return complex_of(real, imag)
            case "div":
                square = do("add", do("mul", c, c), do("mul", d, d))
                return complex_of(*(do("div", own, square) for own in of("mul", z, of("conj", w))))
            case "abs":
                return do("hypot", a, b) if a or b or error_of(a) or error_of(b) else 0.0
            case "arg":
                return do("atan2", b, a)
            case "exp":
                return polar(do("exp", a), b)
            case "log":
                return complex_of(do("log", do("hypot", a, b)), do("atan2", b, a))
            case "sqrt":
                return polar(do("sqrt", do("hypot", a, b)), do("mul", 0.5, do("atan2", b, a)))
        assert op == "pow", op
        return self.complex("exp", part, of("mul", w, of("log", z)))
