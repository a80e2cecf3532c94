"""Loop peeling: the box of points that no border and no guard of the domain's edge concerns gets a body of its own.

b[i] = a[clamp(i - 1, 0, N - 1)]        where 1 <= i:  b[i] = a[i - 1]
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from krn.compiler import build, ir
from krn.compiler.linear import Definitions, Linear, expression
from krn.compiler.nest.model import Interior, Nest, Refused, Stage, unannotated
from krn.compiler.nest.reuse import without_repeated_loads
from krn.compiler.passes.promote import frozen
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import rewrite_expressions, size, transform, variables_in, walk
from krn.dsl.types import I64

Form = Linear[ir.Expr]
_MAX_STATEMENTS = 1500  # a second copy of more costs too much time to compile
_EDGE = 64  # a guard that cuts off more than this is no matter of the edge
_MAX_DEPTH = 8
_WHEN_ABOVE = {"gt": True, "ge": True, "ne": True, "lt": False, "le": False, "eq": False}


def peel(nest: Nest, name: str, along: str = "") -> Nest:
    """The bounds of the axis `along` may differ from row to row, as those for a checked flat index do."""
    stage = unannotated(nest.stage(name))
    if nest.kernel.group or size(stage.body) > _MAX_STATEMENTS:
        raise Refused("its body is too long to copy")
    if not (interior := interior_of(nest.kernel, stage, along)):
        raise Refused("it has no border")
    return nest.replaced(stage, replace(stage, interior=interior))


def interior_of(kernel: ir.Kernel, stage: Stage, along: str = "") -> Interior | None:
    box = _Box(kernel, stage, stage.axis(along).var if along else None)
    body = box.interior(stage.body)
    if not any(box.begins.values()) and not any(box.ends.values()):
        return None
    bounds = tuple(
        (_tightest("max", box.begins[axis.var], axis.domain[0]), _tightest("min", box.ends[axis.var], axis.domain[1]))
        for axis in stage.axes
    )
    return Interior(bounds, body, along)


def _tightest(op: str, forms: list[Form], default: ir.Expr) -> ir.Expr:
    constants: dict[Form, list[int]] = {}
    for form in forms:
        constants.setdefault(Linear(form.terms), []).append(form.constant)
    bounds = [expression(terms + (max(own) if op == "max" else min(own))) for terms, own in constants.items()]
    return reduce(lambda a, b: build.op(op, a, b), bounds) if bounds else default


class _Box:
    """Each simplification adds the bounds that make it true."""

    def __init__(self, kernel: ir.Kernel, stage: Stage, along: ir.Var | None) -> None:
        self.kernel, self.along = kernel, along
        self.of_row = {*kernel.scalars, *(axis.var for axis in stage.axes if axis.var is not along)}
        self.definitions = Definitions(stage.body, kernel.scalars)
        self.axes = {axis.var: axis for axis in stage.axes}
        self.begins: dict[ir.Var, list[Form]] = {var: [] for var in self.axes}
        self.ends: dict[ir.Var, list[Form]] = {var: [] for var in self.axes}
        self.counters: dict[ir.Expr, tuple[Form, Form]] = {}  # first and last value
        for loop in walk(stage.body):
            if isinstance(loop, ir.For) and loop.var.type == I64:
                first, end = self.definitions.form(loop.begin), self.definitions.form(loop.end)
                if self.definitions.is_fixed(*first.terms, *end.terms):
                    self.counters[loop.var] = first, end - 1

    def interior(self, body: ir.Block) -> ir.Block:
        """A border may apply to an index that another has mapped, as where a producer was inlined."""
        for depth in range(_MAX_DEPTH):
            inner = rewrite_expressions(body, lambda expr: transform(expr, self.simplified))
            if inner == body:
                return without_repeated_loads(self.kernel, body) if depth > 1 else body
            # An index that only a border would have changed is then plainly affine.
            body = simplify_block(frozen(simplify_block(inner)))
            self.definitions = Definitions(body, self.kernel.scalars)
        return body

    def offsets(self, form: Form) -> tuple[ir.Var, Form, Form] | None:
        """For a domain variable plus an offset: that variable, and the offset's least and greatest value."""
        var = next((var for var in (self.along, *self.axes) if var and form.coefficient(var) == 1), None)
        if var is None:
            return None
        low = high = Form({}, form.constant)
        for term, factor in form.without(var).terms.items():
            if term in self.counters:
                first, last = self.counters[term][:: 1 if factor > 0 else -1]
            elif self.definitions.is_fixed(term) or (var is self.along and variables_in(term) <= self.of_row):
                first = last = Form({term: 1})
            else:
                return None
            low, high = low + first * factor, high + last * factor
        return var, low, high

    def keeps_inside(self, index: ir.Expr, extent: ir.Expr) -> bool:
        offsets, length = self.offsets(self.definitions.form(index)), self.definitions.form(extent)
        if not offsets or not self.definitions.is_fixed(*length.terms):
            return False
        var, low, high = offsets
        self.begins[var].append(low * -1)
        self.ends[var].append(length - high)
        return True

    def unwrapped(self, index: ir.Expr, period: ir.Expr) -> ir.Expr | None:
        """`(i + N - 1) % N` is `i - 1` away from the edges, if `i` runs to about `N`."""
        length = self.definitions.form(period)
        for turns in (0, 1) if length.terms and self.kernel.small else ():
            inner = build.sub(index, build.mul(period, turns))
            if offsets := self.offsets(self.definitions.form(inner)):
                var, low, high = offsets
                distances = low, high, length - self.definitions.form(self.axes[var].domain[1])
                is_near = not any(own.terms or abs(own.constant) > _EDGE for own in distances)
                if is_near and self.keeps_inside(inner, period):
                    return inner
        return None

    def is_above(self, a: ir.Expr, b: ir.Expr, op: str) -> bool | None:
        """Which of two values is the greater away from the edges, if they cross only near one."""
        difference = self.definitions.form(a) - self.definitions.form(b)
        for sign in (1, -1):
            offsets = self.offsets(difference * sign)
            # A difference of shape symbols cannot wrap.
            if (
                not offsets
                or not self.kernel.small
                or not {*offsets[1].terms, *offsets[2].terms} <= {*self.kernel.sizes}
            ):
                continue
            var, low, high = offsets
            begin, end = (self.definitions.form(bound) for bound in self.axes[var].domain)
            for above, bound, edge in ((True, low * -1, begin), (False, high * -1, end)):
                distance = bound - edge
                if distance.terms or abs(distance.constant) > _EDGE or not (end - begin).terms:
                    continue
                a_is_above = above == (sign == 1)
                allows_equal = op in ("min", "max") or op in (("ge", "lt") if a_is_above else ("le", "gt"))
                if above:
                    self.begins[var].append(bound + (not allows_equal))
                else:
                    self.ends[var].append(bound + allows_equal)
                return a_is_above
        return None

    def simplified(self, expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Op) or expr.args[0].type != I64:
            return expr
        match expr:
            case ir.Op("inside", (index, extent)) if self.keeps_inside(index, extent):
                return ir.TRUE
            case ir.Op("min", (ir.Op("max", (index, build.ZERO)), last)) if self.keeps_inside(
                index, build.add(last, 1)
            ):
                return index
            case ir.Op("mod", (index, period)) if inner := self.unwrapped(index, period):
                return inner
            case ir.Op("min" | "max" as op, (a, b)) if (above := self.is_above(a, b, op)) is not None:
                return a if above == (op == "max") else b
            case ir.Op(op, (a, b)) if op in _WHEN_ABOVE and (above := self.is_above(a, b, op)) is not None:
                holds = _WHEN_ABOVE[op] if op in ("eq", "ne") else _WHEN_ABOVE[op] == above
                return ir.TRUE if holds else ir.FALSE
        return expr
