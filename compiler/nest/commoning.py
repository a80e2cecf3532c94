"""Predictive commoning: what a loop stored a few iterations ago is carried in variables, as a recurrence.

for k in 1..N { y[k] = y[k - 1] + x[k]; }
var last = y[0];  for k in 1..N { last = last + x[k];  y[k] = last; }
"""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.linear import Linear, expression
from krn.compiler.nest.effects import Iterations
from krn.compiler.traverse import exits_of, has_barrier, rewrite, substitute, walk
from krn.dsl.types import I64

_MAX_DISTANCE = 4
Forms = tuple[Linear[ir.Expr], ...]


def commoned(kernel: ir.Kernel, context: ir.Block, loop: ir.For) -> ir.Block:
    """What to run first, and then the loop. `context` is a block that holds it."""
    stores = [each for each in loop.body if isinstance(each, ir.Store) and each.place.memory.space == ir.Space.BUFFER]
    if not stores or loop.var.type != I64 or exits_of(loop.body) or has_barrier(loop.body):
        return (loop,)
    iterations, opening = Iterations(kernel, context, loop), list[ir.Statement]()
    carried: dict[ir.Var, ir.Var] = {}  # for the variables of loads
    moves: dict[ir.Store, list[ir.Var]] = {}
    for store in stores:
        if distances := _distances(iterations, loop, store):
            history = [ir.Var(store.place.memory.name, store.value.type, True) for _ in range(max(distances.values()))]
            for back, var in enumerate(history, 1):
                opening += _first_value(var, store.place, iterations.forms(store.place), loop, back)
            carried |= {var: history[distance - 1] for var, distance in distances.items()}
            moves[store] = history

    closing: list[ir.Statement] = []

    def replaced(statement: ir.Statement) -> ir.Block:
        if isinstance(statement, ir.Load) and statement.var in carried:
            zero = build.const(0, statement.var.type)
            return (ir.Let(statement.var, build.select(statement.place.when, carried[statement.var], zero)),)
        if isinstance(statement, ir.Store) and (history := moves.get(statement)):
            value = ir.Var("stored", statement.value.type)
            closing.extend(reversed(list(map(ir.Assign, history, (value, *history)))))
            return ir.Let(value, statement.value), ir.Store(statement.place, value)
        return (statement,)

    return (*opening, replace(loop, body=(*rewrite(loop.body, replaced), *closing))) if carried else (loop,)


def _distances(iterations: Iterations, loop: ir.For, store: ir.Store) -> dict[ir.Var, int]:
    """How many iterations ago the store wrote what each load reads. It must be the only write to its memory."""
    place, forms = store.place, iterations.forms(store.place)
    accesses = iterations.accesses_to(place.memory)
    steps = [form.coefficient(loop.var) for form in forms]
    others = (term for form in forms for term in form.without(loop.var).terms)
    if place.when != ir.TRUE or place.path or not any(steps) or not iterations.is_invariant(*others):
        return {}
    if sum(not isinstance(each, ir.Load) for each in accesses) > 1 or max(map(abs, steps)) > _MAX_DISTANCE:
        return {}
    earlier = {_shifted(forms, loop, back): back for back in range(1, _MAX_DISTANCE + 1)}
    loads = (each for each in walk(loop.body) if isinstance(each, ir.Load) and each.place.memory is place.memory)
    found = {load.var: earlier.get(iterations.forms(load.place)) for load in loads if not load.var.mutable}
    return {var: distance for var, distance in found.items() if distance}


def _shifted(forms: Forms, loop: ir.For, back: int) -> Forms:
    return tuple(form - back * form.coefficient(loop.var) for form in forms)


def _first_value(var: ir.Var, place: ir.Place, forms: Forms, loop: ir.For, back: int) -> ir.Block:
    """The loop may never load it, so it may lie outside the memory."""
    indices = tuple(substitute(expression(form), {loop.var: loop.begin}) for form in _shifted(forms, loop, back))
    inside = (build.op("inside", *pair) for pair in zip(indices, place.memory.extents, strict=True))
    old, when = ir.Var(var.name, var.type), build.all_of([build.op("lt", loop.begin, loop.end), *inside])
    return ir.Load(old, ir.Place(place.memory, indices, when=when)), ir.Let(var, old)
