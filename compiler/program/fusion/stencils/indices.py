"""Indices that data or the turn decides: which launches are sparse, and loads that choose between neighbours."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial

from krn.compiler import build, ir
from krn.compiler.instance import Instance
from krn.compiler.linear import Definitions, Linear, linear
from krn.compiler.traverse import (
    has_more_nodes,
    map_place,
    rewrite,
    subexpressions,
    substitute,
    transform,
    variables_in,
    walk,
)
from krn.dsl.types import BOOL

_MAX_NODES = 200
_MAX_CHOICES = 3  # in the indices of one load


def from_data(block: ir.Block, seeds: Iterable[ir.Var] = ()) -> set[ir.Var]:
    """The variables that are computed from loaded values, or from the seeds."""
    found = set(seeds)
    for own in walk(block):
        if isinstance(own, ir.Load) or (isinstance(own, ir.Let | ir.Assign) and found & variables_in(own.value)):
            found.add(own.var)
    return found


def proved_by_range(instance: Instance) -> frozenset[int]:
    """The checks on data that some sizes prove, as 256 rows do for an index that is a u8. Most tables have fewer."""
    body = instance.prepared.body
    loose, checks = from_data(body), (own for own in walk(body) if isinstance(own, ir.Require))
    on_data = {own.site for own in checks if loose & variables_in(own.condition)}
    return frozenset().union(*(sites for _, sites in instance.conditions().proofs if sites & on_data))


class Values:
    """Writes a block's expressions out, so that equal ones look equal. Two loads of one element count as one."""

    def __init__(self, block: ir.Block) -> None:
        self._values: dict[ir.Var, ir.Expr] = {}
        loads: dict[ir.Place, ir.Var] = {}
        for own in walk(block):
            if isinstance(own, ir.Load) and not own.var.mutable:
                self._values[own.var] = loads.setdefault(map_place(replace(own.place, when=ir.TRUE), self.of), own.var)
            elif isinstance(own, ir.Let) and not own.var.mutable:
                value = self.of(own.value)
                self._values |= {} if has_more_nodes(value, _MAX_NODES) else {own.var: value}

    def of(self, expr: ir.Expr) -> ir.Expr:
        return substitute(expr, self._values)

    def guess(self, index: ir.Expr) -> Linear[ir.Expr]:
        """Its form, if no narrow integer wraps and no mask or store comes between two loads."""

        def widened(form: Linear[ir.Expr]) -> Linear[ir.Expr]:
            result = Linear[ir.Expr]({}, form.constant)
            for term, factor in form.terms.items():
                is_cast = isinstance(term, ir.Op) and term.name == "cast" and term.args[0].type.is_integer
                result += (widened(linear(term.args[0])) if is_cast else Linear({term: 1})) * factor  # type: ignore[union-attr]
            return result

        return widened(linear(self.of(index)))


def is_sparse(
    body: ir.Block, axes: Collection[ir.Var], fields: Collection[ir.Memory], scalars: Iterable[ir.Var], turn: ir.Var
) -> bool:
    """Whether work-items touch the fields at scattered positions, and store to none at their own."""
    definitions, loose = Definitions(body, scalars), from_data(body, [turn])

    def is_scattered(place: ir.Place) -> bool:
        forms = map(definitions.form, place.indices)
        moving = [[own for own in form.terms.items() if not definitions.is_fixed(own[0])] for form in forms]
        own = [term for terms in moving for term, _ in terms if term in axes]
        if len(own) > len(set(own)) or any(sum(term in axes for term, _ in terms) > 1 for terms in moving):
            return True
        return any(
            (term in axes and factor != 1) or loose & variables_in(term) or getattr(term, "name", "") in ("mul", "div")
            for terms in moving
            for term, factor in terms
        )

    accesses = [own for own in walk(body) if isinstance(own, ir.Load | ir.Store | ir.Reduce)]
    accesses = [own for own in accesses if own.place.memory in fields]
    stores = (own.place for own in accesses if not isinstance(own, ir.Load))
    return any(is_scattered(own.place) for own in accesses) and not (axes and not all(map(is_scattered, stores)))


def with_choices_outside(body: ir.Block) -> ir.Block:
    """Upwinding: `u[v > 0.0 ? x - 1 : x + 1]` becomes a choice between two loads, each at a fixed distance."""
    loose, values = from_data(body), dict[ir.Var, ir.Expr]()
    for own in walk(body):
        if isinstance(own, ir.Let) and own.var in loose and own.var.type.is_integer and not own.var.mutable:
            value = substitute(own.value, values)
            if not has_more_nodes(value, _MAX_NODES) and not any(var.mutable for var in variables_in(value)):
                values[own.var] = value

    def chosen(load: ir.Statement) -> ir.Block:
        if not isinstance(load, ir.Load) or not loose & variables_in(*load.place.indices):
            return (load,)
        indices = tuple(substitute(index, values) for index in load.place.indices)
        return _cases(replace(load, place=replace(load.place, indices=indices)), loose, _MAX_CHOICES) or (load,)

    return rewrite(body, chosen)


def _cases(load: ir.Load, loose: set[ir.Var], choices: int) -> ir.Block:
    """Empty if data decides more than a few choices between fixed indices."""
    place = load.place
    if not loose & variables_in(*place.indices):
        return (load,)
    if not choices or (condition := _first_choice(place.indices, loose)) is None:
        return ()
    sides, block = [replace(load.var, mutable=False) for _ in range(2)], list[ir.Statement]()
    for var, holds in zip(sides, (ir.TRUE, ir.FALSE), strict=True):
        decided = partial(_decided, condition, holds)
        when = build.op("and", place.when, condition if holds.value else build.negate(condition))
        own = replace(place, indices=tuple(transform(index, decided) for index in place.indices), when=when)
        if not (side := _cases(ir.Load(var, own), loose, choices - 1)):
            return ()
        block += side
    return *block, ir.Let(load.var, build.select(condition, *sides))


def _first_choice(indices: Sequence[ir.Expr], loose: set[ir.Var]) -> ir.Expr | None:
    nodes = (node for index in indices for node in subexpressions(index) if isinstance(node, ir.Op))
    conditions = (node.args[0] for node in nodes if node.name in ("select", "cast") and node.args[0].type == BOOL)
    return next((own for own in conditions if loose & variables_in(own)), None)


def _decided(condition: ir.Expr, holds: ir.Expr, expr: ir.Expr) -> ir.Expr:
    return holds if expr == condition else expr
