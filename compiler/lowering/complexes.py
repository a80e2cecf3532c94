"""Complex numbers as two parts. `dsl.complexes` has the formulas; this adds arrays, and fuses products into sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import reduce
from itertools import product
from typing import TypeAlias

from krn.compiler import build, ir
from krn.compiler.lowering import values
from krn.compiler.lowering.values import Path, Ref
from krn.compiler.writer import ProductPart, Writer
from krn.dsl import complexes
from krn.dsl.checker.untyped import element_of, shape_of_type
from krn.dsl.types import Complex, Scalar, Type

Parts: TypeAlias = tuple[ir.Expr, ...]  # one for a real number or a bool
_FIELDS = ("re", "im")


def holds(type_: Type) -> bool:
    return isinstance(element_of(type_), Complex)


class _Expressions(complexes.Reals):
    def __init__(self, out: Writer, type_: Scalar) -> None:
        self._out, self._type, self.format = out, type_, type_.format

    def apply(self, op: str, *operands: ir.Expr) -> ir.Expr:
        return self._out.named("t", build.op(op, *operands))

    def number(self, value: float) -> ir.Expr:
        return build.const(value, self._type)

    def constant(self, value: ir.Expr) -> float | None:
        return float(value.value) if isinstance(value, ir.Const) else None

    def vanishes(self, value: ir.Expr) -> bool:
        return self._out.vanishes(value)


def _element(value: Ref, indices: Path) -> Parts:
    """A single number stands for each element, and a real one has the imaginary part 0.0."""
    indices = indices if shape_of_type(value.type) else ()
    if holds(value.type):
        return tuple(value.read((*indices, field)) for field in _FIELDS)
    return (real := value.read(indices)), build.const(0, real.type)


def _elementwise(out: Writer, name: str, type_: Type, element: Callable[[Path], Parts]) -> Ref:
    shape, fields = shape_of_type(type_), [(field,) for field in _FIELDS] if holds(type_) else [()]
    if values.is_large(type_):
        result = values.variable(out, name, type_, None)
        with ExitStack() as loops:
            at = tuple(loops.enter_context(out.counting(build.const(length))) for length in shape)
            for field, part in zip(fields, element(at), strict=True):
                result.write((*at, *field), part)
        return result
    scalars: dict[Path, ir.Expr] = {}
    for indices in product(*(map(build.const, range(length)) for length in shape)):
        scalars |= zip(((*indices, *field) for field in fields), element(indices), strict=True)
    return values.computed(out, name, type_, scalars.__getitem__)


def cast(out: Writer, value: Ref, type_: Type) -> Ref:
    target = element_of(type_)
    assert isinstance(target, Complex)
    return _elementwise(out, "t", type_, lambda at: tuple(build.cast(own, target.part) for own in _element(value, at)))


def builtin(out: Writer, name: str, operands: Sequence[Ref], type_: Type) -> Ref:
    """Also an operator."""
    if name == "rounded":
        return values.computed(out, "t", type_, lambda path: _opaque(out, operands[0].read(path)))
    if name == "dot":
        name, operands = "fold add", [builtin(out, "mul", operands, operands[0].type)]
    if name.startswith("fold "):
        return _folded(out, name.removeprefix("fold "), operands[0], type_)
    if shape_of_type(type_):
        operands = [own if shape_of_type(own.type) else values.named(out, "t", own) for own in operands]
    return _elementwise(out, name, type_, lambda at: _applied(out, name, [_element(own, at) for own in operands]))


def _opaque(out: Writer, value: ir.Expr) -> ir.Var:
    out.emit(ir.Let(var := ir.Var("t", value.type), value))
    return var


def _folded(out: Writer, op: str, array: Ref, type_: Type) -> Ref:
    shape = shape_of_type(array.type)
    if not values.is_large(array.type):
        elements = (_element(array, at) for at in product(*(map(build.const, range(length)) for length in shape)))
        total = reduce(lambda a, b: tuple(map(out.bounded, _applied(out, op, [a, b]))), elements)
        return _elementwise(out, "total", type_, lambda _: total)
    running = values.variable(out, "total", type_, values.zero_of(type_))
    with ExitStack() as loops:
        at = tuple(loops.enter_context(out.counting(build.const(length))) for length in shape)
        term, is_first = _element(array, at), build.all_of(build.op("eq", index, 0) for index in at)
        new = _applied(out, op, [_element(running, ()), term])
        for field, first, later in zip(_FIELDS, term, new, strict=True):
            running.write((field,), build.select(is_first, first, later))
    return values.computed(out, "total", type_, running.read)


def _applied(out: Writer, name: str, operands: Sequence[Parts]) -> Parts:
    if name in ("add", "sub"):
        return tuple(_sum(out, name, a, b) for a, b in zip(*operands, strict=True))
    reals = _Expressions(out, operands[0][0].type)
    named = [tuple(out.named("t", part) for part in own) for own in operands]
    if name == "mul":
        (a, b), (c, d) = named
        return _part("sub", (a, c), (b, d)), _part("add", (a, d), (b, c))
    result: complexes.Pair | complexes.Real
    if name == "whole_power":
        result = complexes.whole_power(reals.complex(*named[0]), build.integer_value(named[1][0]) or 0)
    else:
        result = complexes.OPERATIONS[name](*(reals.complex(*own) for own in named))
    parts = tuple(own.value for own in (result if isinstance(result, complexes.Pair) else [result]))
    if name == "whole_power":  # so that `z ** 2 - z * z` cancels
        out.products |= dict.fromkeys(parts, 1)
    return parts


def _part(op: str, first: Parts, second: Parts) -> ir.Expr:
    terms = build.op("mul", *first), build.op("mul", *second)
    is_whole = all(isinstance(term, ir.Op) for term in terms)
    return ProductPart(op, terms, terms[0].type) if is_whole else build.op(op, *terms)


def _terms(part: ProductPart, is_negated: bool) -> list[tuple[ir.Expr, ir.Expr]]:
    """Factors whose products add up to it."""
    terms = []
    for term, has_minus in zip(part.args, (is_negated, is_negated != (part.name == "sub")), strict=True):
        assert isinstance(term, ir.Op)
        terms.append((build.op("neg", term.args[0]) if has_minus else term.args[0], term.args[1]))
    return terms


def _added(total: ir.Expr, terms: Sequence[tuple[ir.Expr, ir.Expr]]) -> ir.Expr:
    return reduce(lambda before, factors: build.op("fma", *factors, before), terms, total)


def _sum(out: Writer, op: str, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """Two products are not fused, so that equal ones cancel."""
    if isinstance(b, ProductPart) and not out.product_sign(a):
        return _added(a, _terms(b, op == "sub"))
    if isinstance(a, ProductPart) and not out.product_sign(b):
        return _added(build.op("neg", b) if op == "sub" else b, _terms(a, is_negated=False))
    return build.op(op, a, b)


def accumulated(total: ir.Expr, term: ir.Expr) -> ir.Expr:
    """A step of a sum. It starts at 0.0, to which a real factor's zero would add nothing but the NaN of an infinity."""
    if not isinstance(term, ProductPart):
        return build.add(total, term)
    terms = _terms(term, is_negated=False)
    return _added(
        total, [own for own in terms if not any(isinstance(e, ir.Const) and e.value == 0 for e in own)] or terms
    )
