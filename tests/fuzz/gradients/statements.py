"""Random statements on floats, with the updates that a gradient has to undo."""

from dataclasses import replace

from fuzz.context import COMPLEXES, FLOATS, HALVES, Accessor
from fuzz.gradients.expressions import Differentiable
from fuzz.pieces import optional, statement, text
from fuzz.statements import Statements
from fuzz.values import element_of
from krn.dsl.types import F64


class Writer(Differentiable, Statements):
    def depth(self):
        return self.c.pick(0, 1, 1, 1, 2, 2)

    def update(self, scope, place, type_, may_read=True):
        if element_of(type_) not in FLOATS + COMPLEXES or not may_read:
            return super().update(scope, place, type_, may_read)
        value, op = self.value(scope, type_, self.depth()), self.c.pick("", "", "+", "+", "-", "*", "*", "/")
        if op == "/" or (op == "*" and scope.loops):
            value = text("1.5 + $" if op == "/" else "$", self.bounded(value, type_))
        return statement(f"$ {op}= $;", place, value)

    def own_accessor(self, stem, element, row, mode):
        """Some are reached through a permutation."""
        c, count = self.c, len(self.c.accessors)
        accessor = super().own_accessor(stem, element, row, mode)
        is_plain = len(c.accessors) > count and c.axes and accessor.own[-1] == "x" and "@" not in str(c.parameters[-1])
        if is_plain and not c.group and c.chance(0.2, "gathers"):
            order = c.name("order")
            c.parameters.append(optional(f"{order}: read i32[W],\n"))
            c.accessors[-1] = accessor = replace(accessor, own=(*accessor.own[:-1], f"{order}[x]"))
        return accessor

    def store(self, scope):
        c = self.c
        if not c.chance(0.4, "rows") or scope.loops > 1:
            return super().store(scope)
        type_ = c.or_complex(c.number())
        row = self.own_accessor("row", type_, ("M",), c.pick("write", "readwrite", "readwrite"))
        bounds, inner = self.ranges(scope.having(sizes=("M",)), 1) if c.chance(0.7) else (None, scope)
        update = self.update(inner, self.subscript(inner, row, 1), type_, row.mode == "readwrite")
        return statement("for $ {\n$}", bounds, update) if bounds else update

    def contribute(self, scope):
        c = self.c
        type_ = c.or_complex(c.number())
        if c.chance(0.12) and type_ not in HALVES:
            return self.contribute_by_function(scope, type_)
        op = "+" if type_ in COMPLEXES else c.pick("+", "+", "+", "*", "min", "max")
        if type_ in COMPLEXES and c.chance(0.2):
            op, place = "*", c.add_accessor(Accessor(c.name("product"), type_, (), "reduce(*)")).name
        elif c.chance(0.3) and type_ not in HALVES:
            place = self.scattered_target(scope, type_, op)
        else:
            place = self.shared_target(scope, f"reduce({op})", type_, "total")
        term = self.term(scope, type_, op, self.depth())
        if op in ("min", "max"):
            return statement(f"$ = {op}($, $);", place, place, term)
        return statement(f"$ {c.pick(op, op.replace('+', '-'))}= $;", place, term)

    def contribute_by_function(self, scope, type_):
        c, name = self.c, self.c.name("total")
        if c.chance(0.5):
            c.add_accessor(Accessor(name, type_, (), "reduce(compound, 0.0)"))
            term = self.bounded(self.value(scope, type_, 1), type_)
            return statement(f"{name} = compound({name}, 0.25 * $);", term)
        c.add_accessor(Accessor(name, "Jet", (), "reduce(times, Jet(1.0, 0.0))"))
        return statement(f"{name} = times({name}, Jet(1.0 + sin($), $));", *[self.value(scope, F64, 1) for _ in "ab"])
