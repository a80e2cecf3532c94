"""Lowers a kernel for differentiation. The values are as in any lowering, and these differ:

- The axes are the source's variables, with the source's bounds.
- A load's border is on its memory, so its indices stay as written.
- What is lowered to tricks with bits, or to choices among special cases, is `linearised`.
- A work-item combines its own terms of a `reduce` with a function, and does nothing else with them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isfinite

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.slopes import linearised
from krn.compiler.lowering import complexes, operators, powers, values
from krn.compiler.lowering.expressions import Located
from krn.compiler.lowering.kernel import KernelLowering
from krn.compiler.lowering.lowered import Lowered
from krn.compiler.lowering.values import Path, Ref
from krn.compiler.lowering.views import rules_of
from krn.dsl import tree
from krn.dsl.checker.untyped import element_of, shape_of_type
from krn.dsl.mistakes import mistake
from krn.dsl.types import BOOL, F32, F64, I64, Array, Complex, Scalar, Type, is_half

_HOLOMORPHIC = ("sqrt", "exp", "log", "pow")


@dataclass(frozen=True)
class Combination:
    """A `reduce` with a function."""

    accumulator: ir.Accumulator
    has_value: ir.Var  # whether the work-item has put anything into the totals


def lower_with_slopes(kernel: tree.Kernel) -> tuple[ir.Kernel, list[Combination]]:
    lowering = _Lowering(kernel)
    lowered, _ = lowering.lower(touches_windows=False)
    return lowered, [Combination(own, lowering.has_value[own.places[0].memory]) for own in lowered.accumulators]


class _Lowering(KernelLowering):
    def __init__(self, kernel: tree.Kernel) -> None:
        super().__init__(kernel)
        self.has_value: dict[ir.Memory, ir.Var] = {}
        self.is_merging = False

    def domain(self) -> ir.Expr:
        self.axes = ()
        for written in self.kernel.domain:
            var, *others = (ir.Var(written.variable.name, I64) for _ in range(5))
            self.axes += (ir.Axis(var, self.closed(written.begin), self.closed(written.end), *others),)
            self.variables[written.variable] = values.single(self.out, var)
        return ir.TRUE

    def statement(self, node: tree.Statement | Lowered) -> None:
        if isinstance(node, Lowered):
            raise mistake("a derivative cannot be differentiated again", node.span)
        super().statement(node)

    def locate(self, node: tree.Expr) -> Located:
        if isinstance(node, tree.Element) and node.accessor.mode == "read":
            view = self.views[node.accessor]
            if view.offset is None and not view.has_memory_borders:
                self.views[node.accessor] = replace(view, memory=replace(view.memory, borders=rules_of(view.borders)))
        return super().locate(node)

    def accumulate(self, memory: ir.Memory, value: Ref) -> None:
        """The identity takes no part, so it never meets itself."""
        if self.is_merging:
            return super().accumulate(memory, value)
        out, has_value = self.out, self.has_value.setdefault(memory, ir.Var("has_value", BOOL, mutable=True))
        value = values.named(out, "term", value)
        with out.into() as later:
            super().accumulate(memory, value)
        with out.into() as first:
            values.assign(out, Ref(self.totals[memory], memory.element), value)
        return out.emit(ir.If(has_value, later.block, first.block), ir.Assign(has_value, ir.TRUE))

    def accumulator(self, accessor: tree.Accessor) -> ir.Accumulator:
        self.is_merging = True
        self.has_value.setdefault(self.views[accessor].memory, ir.Var("has_value", BOOL, mutable=True))
        return super().accumulator(accessor)

    def value(self, node: tree.Expr) -> Ref:
        out = self.out
        match node:
            case tree.Builtin(name="stop_gradient"):
                given = self.value(node.operands[0])
                return given if self.in_header else self.with_no_slope(given)
            case tree.Builtin(name="recalled"):
                kept, given = (values.named(out, "t", self.value(own)) for own in node.operands)
                return values.computed(
                    out, "t", node.type, lambda path: linearised(kept.read(path), [(1.0, given.read(path))])
                )
            case tree.Cast() if is_half(half := element_of(node.type)) and element_of(node.operand.type) == F64:
                given = values.named(out, "t", self.value(node.operand))
                return self.with_terms(operators.converted(out, given, half), [(None, given)])
            case tree.Builtin() if self.has_rule(node):
                operands = [values.named(out, "t", self.value(own)) for own in node.operands]
                result = values.named(out, node.name, operators.builtin(out, node.name, operands, node.type, node.span))
                return self.with_terms(result, self.terms(node, operands, result))
        return super().value(node)

    def with_no_slope(self, value: Ref) -> Ref:
        return values.computed(self.out, "t", value.type, lambda path: linearised(value.read(path)))

    def has_rule(self, node: tree.Builtin) -> bool:
        if complexes.holds(node.type):
            return node.name in _HOLOMORPHIC
        if node.name == "pow":
            return isinstance(node.operands[1], tree.Constant)
        return node.name == "norm" or (node.name == "copysign" and is_half(element_of(node.type)))

    def terms(self, node: tree.Builtin, operands: list[Ref], result: Ref) -> list[tuple[Ref | None, Ref]]:
        if complexes.holds(node.type):
            return self.complex_terms(node.name, operands, result)
        out, type_ = self.out, _widened(node.type)
        wide = [operators.converted(out, own, F32) if is_half(element_of(own.type)) else own for own in operands]
        if node.name == "copysign":
            return [(None, operators.builtin(out, node.name, wide, type_, node.span))]
        if node.name == "norm":  # as `abs`, it has the slope 0 at 0
            length = build.widened(result.read())
            half_inverse = build.select(build.op("eq", length, 0), 0, build.op("div", 0.5, length))
            return [(values.single(out, half_inverse), operators.builtin(out, "dot", wide * 2, type_, node.span))]

        def of_power(path: Path) -> ir.Expr:
            base, exponent = (own.broadcast(path) for own in wide)
            if isinstance(exponent, ir.Const) and exponent.value < 0 and exponent.value % 1 == 0.5:
                root = out.named("root", build.op("rsqrt", base))  # which the power has too
                return build.mul(build.mul(build.widened(result.read(path)), exponent), build.mul(root, root))
            if isinstance(exponent, ir.Const) and isfinite(exponent.value) and exponent.value:
                return build.mul(powers.power(out, base, build.sub(exponent, 1)), exponent)
            general = build.mul(build.op("pow", base, build.sub(exponent, 1)), exponent)
            return build.select(build.op("eq", exponent, 0), 0, general)

        return [(values.computed(out, "slope", type_, of_power), wide[0])]

    def complex_terms(self, name: str, operands: list[Ref], result: Ref) -> list[tuple[Ref | None, Ref]]:
        element, z = element_of(result.type), operands[0]
        assert isinstance(element, Complex)

        def apply(op: str, *given: Ref | float) -> Ref:
            refs = [
                own if isinstance(own, Ref) else values.constant(self.out, "t", element, (own, 0.0)) for own in given
            ]
            type_ = result.type if any(shape_of_type(own.type) for own in refs) else element
            return values.named(self.out, "slope", complexes.builtin(self.out, op, refs, type_))

        if name == "pow":
            w = operands[1]
            by_base = apply("mul", w, apply("pow", z, apply("sub", w, 1.0)))
            return [(by_base, z), (apply("mul", result, apply("log", z)), w)]
        return [(result if name == "exp" else apply("div", 1.0, z) if name == "log" else apply("div", 0.5, result), z)]

    def with_terms(self, result: Ref, terms: Sequence[tuple[Ref | None, Ref]]) -> Ref:
        """Each term is a slope, or None for 1, and its operand. A complex slope turns and scales."""

        def scalar(path: Path) -> ir.Expr:
            if not complexes.holds(result.type):
                pairs = ((slope.broadcast(path) if slope else 1.0, own.broadcast(path)) for slope, own in terms)
                return linearised(result.read(path), pairs)
            found = list[tuple[ir.Expr, ir.Expr]]()
            for slope, own in terms:
                assert slope
                (a, b), (x, y) = ([ref.broadcast((*path[:-1], part)) for part in ("re", "im")] for ref in (slope, own))
                found += [(a, x), (build.op("neg", b), y)] if path[-1] == "re" else [(b, x), (a, y)]
            return linearised(result.read(path), found)

        return values.named(self.out, "t", values.computed(self.out, "t", result.type, scalar))


def _widened(type_: Type) -> Type:
    element = element_of(type_)
    assert isinstance(element, Scalar)
    return Array(element.computed_in, type_.shape) if isinstance(type_, Array) else element.computed_in
