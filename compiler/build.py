"""Making IR expressions. Constants are folded, and only in ways that keep every bit of the result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from math import isnan

from krn.compiler import ir
from krn.compiler.binning import ADD_BINS, TAG_ROUNDING, TAG_SHIFT
from krn.dsl import arithmetic
from krn.dsl.types import BOOL, F16, F32, I64, U32, U64, Number, Scalar

PREDICATES = frozenset({*arithmetic.COMPARISONS, "isnan", "isinf", "inside"})
_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor"})
# The operands of a statement that takes several in the place of one, and a value with slopes; see `gradients.kernels`.
_OPAQUE = ("operands", "linearised")
_OPPOSITE = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}


def const(value: Number, type_: Scalar = I64) -> ir.Const:
    return ir.Const(arithmetic.convert(value, type_), type_)


ZERO: ir.Expr = const(0)
ONE: ir.Expr = const(1)


def op(name: str, *args: ir.Expr | int | float, type_: Scalar | None = None) -> ir.Expr:
    """Only `cast` and `bitcast` need `type_`. A Python number takes the type of the other operands."""
    typed = [arg for arg in args[name == "select" :] if not isinstance(arg, int | float)]
    operand_type = typed[0].type if typed else type_ or I64
    operands = tuple(const(arg, operand_type) if isinstance(arg, int | float) else arg for arg in args)
    result_type = type_ or (BOOL if name in PREDICATES else operand_type)
    if folded := _folded(name, operands, result_type):
        return folded
    if (operand_type.is_half or result_type.is_half) and name not in ("select", "bitcast", *_OPAQUE):
        return _through_f32(name, operands, result_type)
    return ir.Op(name, operands, result_type)


def _through_f32(name: str, operands: tuple[ir.Expr, ...], type_: Scalar) -> ir.Expr:
    if name == "copysign":  # NVIDIA's conversion drops the sign of a NaN
        (size, sign), mask = (bitcast(own, type_.word) for own in operands), type_.format.sign_mask
        return bitcast(op("or", op("and", size, mask - 1), op("and", sign, mask)), type_)
    if name != "cast":
        return cast(op(name, *map(widened, operands)), type_)
    (value,) = operands
    if F32 in (value.type, type_):
        return ir.Op(name, operands, type_)
    # An integer that f32 does not hold is beyond f16.
    is_exact = value.type.bits < 32 or (value.type.is_integer and type_ == F16)
    return cast(cast(value, F32) if is_exact else _rounded_to_odd(value), type_)


def _rounded_to_odd(value: ir.Expr) -> ir.Expr:
    """To f32, toward zero, with the last bit set if any were lost, so that a second rounding still sees them."""
    nearest = cast(value, F32)
    back = cast(nearest, value.type)
    if value.type.is_float:
        is_beyond = op("gt", op("abs", back), op("abs", value))
    else:
        is_beyond = select(op("lt", value, 0), op("lt", back, value), op("gt", back, value))
    bits = sub(bitcast(nearest, U32), cast(is_beyond, U32))
    return bitcast(op("or", bits, cast(op("ne", back, value), U32)), F32)


def widened(value: ir.Expr) -> ir.Expr:
    """A half as an f32, and any other value as it is."""
    return cast(value, value.type.computed_in)


def add(a: ir.Expr, b: ir.Expr | int) -> ir.Expr:
    return op("add", a, b)


def sub(a: ir.Expr, b: ir.Expr | int) -> ir.Expr:
    return op("sub", a, b)


def mul(a: ir.Expr, b: ir.Expr | int | float) -> ir.Expr:
    return op("mul", a, b)


def cast(value: ir.Expr, type_: Scalar) -> ir.Expr:
    return op("cast", value, type_=type_)


def bitcast(value: ir.Expr, type_: Scalar) -> ir.Expr:
    return op("bitcast", value, type_=type_)


def select(condition: ir.Expr, a: ir.Expr | int | float, b: ir.Expr | int | float) -> ir.Expr:
    return op("select", condition, a, b)


def negate(condition: ir.Expr) -> ir.Expr:
    return op("not", condition)


def tag_of(word: ir.Expr) -> ir.Expr:
    """Of a word of a binned sum."""
    return op("shr", add(word, TAG_ROUNDING), TAG_SHIFT)


def combined(name: str, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """The operator of an `ir.Reduce`."""
    if name == ADD_BINS:
        both = sub(add(a, b), op("shl", tag_of(a), TAG_SHIFT))
        return select(op("eq", tag_of(a), tag_of(b)), both, select(op("gt", tag_of(a), tag_of(b)), a, b))
    return op(name, a, b)


def all_of(conditions: Iterable[ir.Expr]) -> ir.Expr:
    result: ir.Expr = ir.TRUE
    for condition in conditions:
        result = op("and", result, condition)
    return result


def conjuncts(condition: ir.Expr) -> list[ir.Expr]:
    """Undoes `all_of`."""
    found, pending = list[ir.Expr](), [condition]
    while pending:
        term = pending.pop()
        if isinstance(term, ir.Op) and term.name == "and":
            pending += reversed(term.args)
        elif term != ir.TRUE:
            found.append(term)
    return found


def any_of(conditions: Iterable[ir.Expr]) -> ir.Expr:
    result: ir.Expr = ir.FALSE
    for condition in conditions:
        result = op("or", result, condition)
    return result


def total(terms: Iterable[ir.Expr]) -> ir.Expr:
    """The sum of i64 terms."""
    return reduce(add, terms, ZERO)


def product(factors: Iterable[ir.Expr]) -> ir.Expr:
    return reduce(mul, factors, ONE)


def row_major(indices: Sequence[ir.Expr], extents: Sequence[ir.Expr]) -> ir.Expr:
    number: ir.Expr = ZERO
    for index, extent in zip(indices, extents, strict=True):
        number = add(mul(number, extent), index)
    return number


def clamp(value: ir.Expr, low: ir.Expr | int, high: ir.Expr) -> ir.Expr:
    return op("min", op("max", value, low), high)


def length(loop: ir.For) -> ir.Expr:
    """The inner `max` keeps an empty range from wrapping, and the outer one tells interval analysis so."""
    return op("max", sub(op("max", loop.end, loop.begin), loop.begin), 0)


def parts(count: ir.Expr, power_of_two: int) -> ir.Expr:
    """The quotient, rounded up in a way that cannot overflow."""
    return add(op("shr", sub(count, 1), power_of_two.bit_length() - 1), 1)


def quotient(dividend: ir.Expr, divisor: ir.Expr | int) -> ir.Expr:
    """Of counts, which are not negative."""
    unsigned = divisor if isinstance(divisor, int) else cast(divisor, U64)
    return cast(op("div", cast(dividend, U64), unsigned), I64)


def pieces(count: ir.Expr, size: ir.Expr | int) -> ir.Expr:
    """How many it takes to cover a count."""
    return quotient(sub(add(count, size), 1), size)


def item_number(axes: Sequence[ir.Axis]) -> ir.Expr:
    """Row-major, in the whole domain."""
    return row_major([sub(axis.var, axis.begin) for axis in axes], [sub(axis.end, axis.begin) for axis in axes])


def dense_strides(extents: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
    return tuple(product(extents[axis + 1 :]) for axis in range(len(extents)))


def integer_value(expr: ir.Expr) -> int | None:
    return int(expr.value) if isinstance(expr, ir.Const) and not expr.type.is_float else None


def holds_all_of(wide: Scalar, narrow: Scalar) -> bool:
    """Whether every value of one integer type is one of the other."""
    return wide.is_integer and narrow.is_integer and wide.lowest <= narrow.lowest and narrow.highest <= wide.highest


def _folded(name: str, args: tuple[ir.Expr, ...], type_: Scalar) -> ir.Expr | None:
    if name == "select":
        return _folded_select(*args)
    if name in _OPAQUE:
        return None
    values = [arg.value for arg in args if isinstance(arg, ir.Const)]
    if len(values) == len(args):
        return _constant(name, values, args[0].type, type_)
    if name in ("cast", "bitcast"):
        return _folded_cast(name, args[0], type_)
    return None if args[0].type.is_float else _folded_integer(name, args, type_)


def _constant(name: str, values: list[Number], source: Scalar, type_: Scalar) -> ir.Const | None:
    value: Number | None
    if name == "cast":
        value = arithmetic.convert(values[0], type_)
    elif name == "bitcast":
        value = arithmetic.bitcast(values[0], source, type_)
        if isnan(value):  # a Python float would not keep a NaN's other bits
            return None
    elif name == "inside":
        value = 0 <= values[0] < values[1]
    elif name == "trips":
        begin, end, step = map(int, values)
        value = min(max(0, -((begin - end) // step)), I64.highest) if step else 0
    else:
        value = arithmetic.fold(name, source, values)
    return None if value is None else const(value, type_)


def _folded_select(condition: ir.Expr, a: ir.Expr, b: ir.Expr) -> ir.Expr | None:
    if isinstance(condition, ir.Const):
        return a if condition.value else b
    if a == b:
        return a
    if b == ir.FALSE:
        return op("and", condition, a)
    return op("or", condition, b) if a == ir.TRUE else None


def _folded_cast(name: str, value: ir.Expr, type_: Scalar) -> ir.Expr | None:
    if value.type == type_:
        return value
    if name == "cast" and isinstance(value, ir.Op) and value.name == "cast":
        source = value.args[0]
        truncates = source.type.is_integer and value.type.is_integer and type_.is_integer
        if source.type == type_ and type_.is_half:
            return source
        if holds_all_of(value.type, source.type) or (truncates and type_.bits <= value.type.bits):
            return cast(source, type_)
    return None


def _folded_integer(name: str, args: tuple[ir.Expr, ...], type_: Scalar) -> ir.Expr | None:
    a, b = args[0], args[-1]
    if name == "not" and isinstance(a, ir.Op):
        if a.name in _OPPOSITE and not a.args[0].type.is_float:
            return op(_OPPOSITE[a.name], *a.args)
        return a.args[0] if a.name == "not" else None
    if name in _COMMUTATIVE and isinstance(a, ir.Const):
        return op(name, b, a)
    if name in ("sub", "and", "or", "min", "max") and a == b:
        return const(0, type_) if name == "sub" else a
    if name == "div" and integer_value(a) == 0:
        return a
    right = integer_value(b)
    return None if right is None else _folded_with_constant(name, a, right, type_)


def _folded_with_constant(name: str, a: ir.Expr, right: int, type_: Scalar) -> ir.Expr | None:
    all_ones = arithmetic.wrap(-1, type_)
    if right == {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0, "mul": 1, "div": 1, "and": all_ones}.get(
        name
    ):
        return a
    if right == {"mul": 0, "and": 0, "or": all_ones}.get(name):
        return const(right, type_)
    if name == "mod" and right == 1:
        return const(0, type_)
    if name in ("add", "sub") and isinstance(a, ir.Op) and a.name in ("add", "sub"):
        inner = integer_value(a.args[1])
        if inner is not None:
            offset = (right if name == "add" else -right) + (inner if a.name == "add" else -inner)
            return op("add" if offset >= 0 else "sub", a.args[0], abs(offset))
    return None
