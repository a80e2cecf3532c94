"""Operations on values, kept as cheap as their operands allow: uniform, then strided, then 32 bits in a lane."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from krn.backends.cpu.llvm.arithmetic import Arithmetic
from krn.backends.cpu.llvm.vectors import Value, Vectors
from krn.compiler.build import PREDICATES
from krn.compiler.interval_arithmetic import Interval, unwrapped, whole, within
from krn.dsl.types import BOOL, I32, U32, Scalar

_MAX_STRIDE = 1 << 16
_NARROWABLE = PREDICATES | {"add", "sub", "mul", "neg", "min", "max", "abs", "div", "mod", "and", "or", "xor"}
_NARROWABLE |= {"select", "cast", "shl", "shr"}


def operate(lanes: Vectors, name: str, *args: Value, type_: Scalar | None = None) -> Value:
    """Only a cast needs `type_`."""
    result = type_ or (BOOL if name in PREDICATES else args[-1 if name == "select" else 0].type)
    known = _bounds(name, args, result)
    stride = _stride(name, args, result, known)
    if stride is not None:
        return Value(result, Arithmetic(lanes, wide=False).apply(name, args, result), stride, known)
    if narrowed := _in_32_bits(lanes, name, args, result, known):
        return narrowed
    vectors = [replace(arg, text=lanes.vector(arg), stride=None) for arg in args]
    return Value(result, Arithmetic(lanes, wide=True).apply(name, vectors, result), None, known)


def _bounds(name: str, args: Sequence[Value], result: Scalar) -> Interval | None:
    """None if the result may wrap."""
    operands = args[name == "select" :]
    if not result.is_integer or operands[0].type.is_float:
        return None
    bounds = unwrapped(name, result, [operand.bounds for operand in operands])
    return bounds if bounds and within(bounds, whole(result)) else None


def _stride(name: str, args: Sequence[Value], result: Scalar, known: Interval | None) -> int | None:
    strides = [arg.stride for arg in args if arg.stride is not None]
    if len(strides) < len(args) or not any(strides):
        return 0 if len(strides) == len(args) else None
    if not result.is_integer or (
        known is None and min(result.bits, args[-1 if name == "select" else 0].type.bits) < 64
    ):
        return None
    fixed = [arg.bounds[0] if arg.is_uniform and arg.bounds[0] == arg.bounds[1] else None for arg in args[-2:]]
    match name, strides, fixed:
        case "cast", [stride], _:
            pass
        case "add", [a, b], _:
            stride = a + b
        case "sub", [a, b], _:
            stride = a - b
        case "neg", [a], _:
            stride = -a
        case ("mul", [a, _], [_, int(factor)]) | ("mul", [_, a], [int(factor), _]):
            stride = a * factor
        case "shl", [a, _], [_, int(count)] if 0 <= count < result.bits:
            stride = a << count
        case "select", [0, a, b], _ if a == b:
            stride = a
        case _:
            return None
    return stride if abs(stride) <= _MAX_STRIDE else None


def _in_32_bits(
    lanes: Vectors, name: str, args: Sequence[Value], result: Scalar, known: Interval | None
) -> Value | None:
    """Twice as many fit in a register, and most processors lack the other half's multiplications and conversions."""
    positions = [0] if name in ("shl", "shr") else range(name == "select", len(args))
    operands = [args[position] for position in positions]
    source = operands[0].type
    if name not in _NARROWABLE or not source.is_integer or source.bits != 64:
        return None
    widens = result.is_integer and name != "cast"
    if widens and known is None:
        return None
    bounds = [operand.bounds for operand in operands] + ([known] if widens and known else [])
    half = next((half for half in (I32, U32) if all(within(each, whole(half)) for each in bounds)), None)
    if half is None:
        return None
    halves = [lanes.low_half(arg, half) if position in positions else arg for position, arg in enumerate(args)]
    vectors = [replace(arg, text=lanes.vector(arg), stride=None) for arg in halves]
    arithmetic = Arithmetic(lanes, wide=True)
    text = arithmetic.apply(name, vectors, half if widens else result)
    return Value(result, arithmetic.cast(Value(half, text), result) if widens else text, None, known)
