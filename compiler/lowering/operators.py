"""Operators and built-ins on lowered values. This is the one place that decides which products are fused."""

from __future__ import annotations

from collections.abc import Sequence
from math import nan

from krn.compiler import build, ir
from krn.compiler.lowering import complexes, powers, values
from krn.compiler.lowering.values import Path, Ref
from krn.compiler.signature import Site
from krn.compiler.writer import Writer
from krn.dsl import arithmetic
from krn.dsl.checker.untyped import element_of, shape_of_type
from krn.dsl.source import Span
from krn.dsl.types import F32, I64, Array, Complex, Scalar, Type, is_half


def binary(out: Writer, op: str, a: ir.Expr, b: ir.Expr, span: Span) -> ir.Expr:
    if a.type.is_float and op in ("add", "sub"):
        # A difference of two products is not fused, so that equal ones cancel.
        signs = out.product_sign(a) * out.product_sign(b)
        return build.op(op, a, b) if signs < 0 or (signs and op == "sub") else _fused(op, a, b)
    if a.type.is_integer and op in ("div", "mod"):
        b = _divisor(out, b, span)
    result = build.op(op, a, b)
    if op == "mul" and isinstance(result, ir.Const):
        note_constant_product(out, result)
    return result


def note_constant_product(out: Writer, product: ir.Const) -> None:
    if product.type.is_float:
        out.products[product] = -1 if product.value < 0 else 1


def _fused(op: str, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    def signed(value: ir.Expr) -> ir.Expr:
        return build.op("neg", value) if op == "sub" else value

    if isinstance(b, ir.Op) and b.name == "mul":
        return build.op("fma", signed(b.args[0]), b.args[1], a)
    if isinstance(a, ir.Op) and a.name == "mul":
        return build.op("fma", *a.args, signed(b))
    return build.op(op, a, b)


def _divisor(out: Writer, value: ir.Expr, span: Span) -> ir.Expr:
    value = out.shared(value)
    if not build.integer_value(value):
        out.require(Site("division-by-zero", span), build.op("ne", value, 0))
    return value


def reusable(out: Writer, value: Ref, result: Type) -> Ref:
    """A scalar that goes with each element of an array is computed once."""
    if isinstance(result, Array) and isinstance(value.type, Complex):
        return values.named(out, "t", value)
    if isinstance(result, Array) and not isinstance(value.type, Array):
        return values.single(out, out.shared(value.read()))
    return value


def combined(out: Writer, op: str, left: Ref, right: Ref, type_: Type, span: Span) -> Ref:
    if complexes.holds(type_):
        return complexes.builtin(out, op, [left, right], type_)
    left, right = reusable(out, left, type_), reusable(out, right, type_)

    def scalar(path: Path) -> ir.Expr:
        widened = build.cast(left.broadcast(path), values.scalar_at(type_, path))
        return binary(out, op, widened, right.broadcast(path), span)

    return values.computed(out, "t", type_, scalar)


def converted(out: Writer, value: Ref, element: Scalar) -> Ref:
    """Each scalar of a number or an array."""
    if element.is_half and element_of(value.type) != F32:
        value = values.named(out, "t", value)  # rounding once may look at it several times
    type_ = Array(element, value.type.shape) if isinstance(value.type, Array) else element
    return values.computed(out, "t", type_, lambda path: build.cast(value.read(path), element))


def builtin(out: Writer, name: str, operands: Sequence[Ref], type_: Type, span: Span) -> Ref:
    """On halves it is one operation, however many steps it takes: only its result is rounded."""
    if name in ("stop_gradient", "recalled"):
        return operands[0]
    if not is_half(half := element_of(type_)) or name in ("bitcast", "copysign", "rounded", "spread", "select"):
        return _builtin(out, name, operands, type_, span)
    operands = [converted(out, own, F32) if is_half(element_of(own.type)) else own for own in operands]
    wide = Array(F32, type_.shape) if isinstance(type_, Array) else F32
    return converted(out, _builtin(out, name, operands, wide, span), half)


def _builtin(out: Writer, name: str, operands: Sequence[Ref], type_: Type, span: Span) -> Ref:
    match name:
        case _ if complexes.holds(operands[0].type) and name != "spread":
            return complexes.builtin(out, name, operands, type_)
        case _ if name.startswith("fold "):
            return values.single(out, _folded(out, name.removeprefix("fold "), operands[0], span))
        case "dot":
            return values.single(out, _dot(out, *operands))
        case "norm":
            vector = values.named(out, "t", operands[0])
            return values.single(out, build.op("sqrt", _dot(out, vector, vector)))
        case "spread":
            value, axes = values.named(out, "t", operands[0]), len(shape_of_type(type_))
            return values.computed(out, name, type_, lambda path: value.read(path[axes:]))
        case "select":
            (test, a, b), axes = operands, len(shape_of_type(type_))
            return values.computed(
                out, "chosen", type_, lambda path: build.select(test.read(path[:axes]), a.read(path), b.read(path))
            )
        case "cross":
            a, b = (values.named(out, "t", operand) for operand in operands)
            return values.computed(out, "cross", type_, lambda path: _cross(a, b, path))
    operands = [reusable(out, operand, type_) for operand in operands]

    def scalar(path: Path) -> ir.Expr:
        args = [operand.broadcast(path) for operand in operands]
        return _scalar_builtin(out, name, args, values.scalar_at(type_, path), span)

    return values.computed(out, name, type_, scalar)


def _scalar_builtin(out: Writer, name: str, args: Sequence[ir.Expr], type_: Scalar, span: Span) -> ir.Expr:
    match name:
        case "bitcast":
            return build.bitcast(args[0], type_)
        case "rounded":
            out.emit(ir.Let(var := ir.Var("t", type_), args[0]))
            return var
        case "whole_power":
            assert isinstance(args[1], ir.Const)
            return powers.whole_power(out, args[0], int(args[1].value))
        case "pow":
            return powers.power(out, *args)
        case "clamp":
            return build.clamp(*args)
        case "sign" if type_.is_float:
            value = out.named("t", args[0])
            rest = build.select(build.op("lt", value, 0), -1, build.op("abs", value))
            return build.select(build.op("gt", value, 0), 1, rest)
        case "sign":
            return build.op("min", build.op("max", args[0], -1) if type_.is_signed else args[0], 1)
        case "mix":  # exact at both ends
            a, b, t = (out.named("t", arg) for arg in args)
            return build.op("fma", t, b, build.op("fma", build.op("neg", t), a, a))
        case "abs" if type_.kind == "unsigned":
            return args[0]
        case "round_up":
            value, multiple = out.shared(args[0]), _divisor(out, args[1], span)
            if type_ == I64:
                return build.mul(build.op("div", build.add(value, build.sub(multiple, 1)), multiple), multiple)
            # In a narrower type the sum above could wrap although the result fits.
            return build.add(value, build.op("mod", build.sub(multiple, build.op("mod", value, multiple)), multiple))
    return build.op(name, *args)


def _folded(out: Writer, op: str, array: Ref, span: Span) -> ir.Expr:
    first, *rest = values.scalar_paths(array.type)
    if values.is_large(array.type):
        type_ = values.scalar_at(array.type, first)
        neutral = {"add": -0.0, "mul": 1.0}.get(op, nan) if type_.is_float else arithmetic.identity(op, type_)
        running = out.let("total", build.const(neutral, type_), mutable=True)
        values.each_scalar(
            out, array.type, lambda path: out.emit(ir.Assign(running, build.op(op, running, array.read(path))))
        )
        return out.let("total", running)
    total = array.read(first)
    for path in rest:
        total = out.bounded(binary(out, op, total, array.read(path), span))
    return total


def _dot(out: Writer, a: Ref, b: Ref) -> ir.Expr:
    def plus_product(total: ir.Expr, path: Path) -> ir.Expr:
        x, y = a.read(path), b.read(path)
        return build.op("fma", x, y, total) if x.type.is_float else build.add(total, build.mul(x, y))

    first = next(values.scalar_paths(a.type))
    if values.is_large(a.type):
        running = out.let("dot", build.const(0, values.scalar_at(a.type, first)), mutable=True)
        values.each_scalar(out, a.type, lambda path: out.emit(ir.Assign(running, plus_product(running, path))))
        return out.let("dot", running)
    total = build.mul(a.read(first), b.read(first))
    for path in list(values.scalar_paths(a.type))[1:]:
        total = out.bounded(plus_product(total, path))
    return total


def _cross(a: Ref, b: Ref, path: Path) -> ir.Expr:
    """Not fused, so that parallel vectors give exactly zero."""
    assert isinstance(path[0], ir.Const)
    first, second = ((build.const((int(path[0].value) + step) % 3),) for step in (1, 2))
    return build.sub(build.mul(a.read(first), b.read(second)), build.mul(a.read(second), b.read(first)))
