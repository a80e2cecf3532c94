"""Global value numbering with store-to-load forwarding, so that code from several launches does nothing twice.

    t[i] = a[i] * 2;  let j = i + 1;  b[i] = t[j - 1] + a[i];
    let x = a[i];  let y = x * 2;  t[i] = y;  b[i] = y + x;

It also writes each i64 sum out in one order, so that equal places are equal. The code has no loops.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.linear import Linear, expression, linear
from krn.compiler.passes.promote import frozen
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.program.fusion.binding import Names
from krn.compiler.reductions.sites import surely_differ
from krn.compiler.signature import SMALL
from krn.compiler.traverse import (
    accesses_in,
    assigned_in,
    expressions_of,
    map_blocks,
    map_expressions,
    place_expressions,
    transform,
    variables_in,
)
from krn.dsl.types import I64

_MAX_TERMS = 4  # of a sum that takes the place of its variable


def shared(body: ir.Block, names: Names) -> ir.Block:
    body = frozen(simplify_block(body))
    return simplify_block(_without_overwritten(_Numbering(body, names).block(body, {}), names))


def may_meet(names: Names, first: ir.Place, second: ir.Place) -> bool:
    one, other = names.views.get(first.memory), names.views.get(second.memory)
    if not one or not other or one.buffer != other.buffer:
        return False
    if one != other or one.borders:
        return True
    steps = (pair for pair in zip(first.path, second.path, strict=False) if isinstance(pair[0], str | ir.Const))
    return not surely_differ(first.indices, second.indices) and not any(type(a) is type(b) and a != b for a, b in steps)


class _Numbering:
    def __init__(self, body: ir.Block, names: Names) -> None:
        self._names, self._changing = names, assigned_in(body)
        self._values: dict[ir.Expr, ir.Expr] = {}
        self._ranks: dict[ir.Expr, int] = {}

    def _node(self, expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Op):
            return self._values.get(expr, expr)
        if expr.type != I64 or expr.name not in ("add", "sub", "neg", "mul"):
            return expr
        form = linear(expr)
        if max(map(abs, (form.constant, *form.terms.values()))) > SMALL:
            return expr
        terms = sorted(form.terms.items(), key=lambda term: self._ranks.setdefault(term[0], len(self._ranks)))
        return expression(Linear(dict(terms), form.constant))

    def _is_fixed(self, *exprs: ir.Expr) -> bool:
        return self._changing.isdisjoint(variables_in(*exprs))

    def block(self, block: ir.Block, outer: dict[Hashable, ir.Expr]) -> ir.Block:
        known, result = dict(outer), list[ir.Statement]()
        for old in block:
            new = map_expressions(old, lambda expr: transform(expr, self._node))
            if isinstance(new, ir.Let | ir.Load) and self._is_fixed(new.var, *expressions_of(new)):
                result += self._definition(new, known)
                continue
            new = map_blocks(new, lambda inner: self.block(inner, known))
            for write in (own.place for own in accesses_in((new,)) if not isinstance(own, ir.Load)):
                for key in [own for own in known if isinstance(own, ir.Place) and may_meet(self._names, own, write)]:
                    del known[key]
            if isinstance(new, ir.Store) and self._can_forward(new.place):
                result.append(ir.Let(value := ir.Var(new.place.memory.name, new.value.type), new.value))
                known[new.place], new = value, ir.Store(new.place, value)
            result.append(new)
        return tuple(result)

    def _can_forward(self, place: ir.Place) -> bool:
        is_plain = place.memory.space == ir.Space.BUFFER and not place.memory.borders and place.when == ir.TRUE
        return is_plain and self._is_fixed(*place_expressions(place))

    def _definition(self, statement: ir.Let | ir.Load, known: dict[Hashable, ir.Expr]) -> ir.Block:
        var, key = statement.var, statement.value if isinstance(statement, ir.Let) else statement.place
        if isinstance(key, ir.Place):
            if key.memory.space == ir.Space.PRIVATE:
                return (statement,)
            if key not in known and (whole := known.get(replace(key, when=ir.TRUE))):
                return self._definition(ir.Let(var, build.select(key.when, whole, 0)), known)
        elif not isinstance(key, ir.Op) or (key.type == I64 and _is_short_sum(key)):
            known = {key: key}
        if known.setdefault(key, var) is var:
            return (statement,)
        self._values[var] = known[key]
        return ()


def _is_short_sum(expr: ir.Expr) -> bool:
    terms = linear(expr).terms
    return len(terms) <= _MAX_TERMS and all(isinstance(term, ir.Var) for term in terms)


def _without_overwritten(body: ir.Block, names: Names) -> ir.Block:
    """Drops each store that a later one surely repeats before anything loads its place."""
    later: set[ir.Place] = set()
    result, changing = [], assigned_in(body)
    for statement in reversed(body):
        if isinstance(statement, ir.Store) and statement.place.memory.space == ir.Space.BUFFER:
            if statement.place in later:
                continue
            if changing.isdisjoint(variables_in(*place_expressions(statement.place))):
                later.add(statement.place)
        for load in (own.place for own in accesses_in((statement,)) if isinstance(own, ir.Load)):
            later = {place for place in later if not may_meet(names, place, load)}
        result.append(statement)
    return tuple(reversed(result))
