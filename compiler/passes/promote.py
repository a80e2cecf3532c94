"""Turns private arrays into variables, and variables into constants, wherever their uses allow it."""

from __future__ import annotations

from collections import Counter
from math import prod

from krn.compiler import build, ir
from krn.compiler.passes.flatten import flat_index
from krn.compiler.traverse import accesses_in, map_blocks, map_bodies, map_expressions, rewrite, substitute, walk
from krn.dsl.types import Scalar

_MAX_SCALARS = 256


def promote_arrays(kernel: ir.Kernel) -> ir.Kernel:
    """A private array that only constants index becomes a variable for each element."""
    return map_bodies(kernel, _promoted)


def _length(memory: ir.Memory) -> int:
    return prod(build.integer_value(extent) or 0 for extent in memory.extents)


def _promoted(block: ir.Block) -> ir.Block:
    arrays = {s.memory for s in walk(block) if isinstance(s, ir.Allocate) and _length(s.memory) <= _MAX_SCALARS}
    for access in accesses_in(block):
        memory = access.place.memory
        if memory in arrays and build.integer_value(flat_index(access.place)) not in range(_length(memory)):
            arrays.remove(memory)
    cells = {
        memory: [ir.Var(f"{memory.name}_{k}", memory.element, mutable=True) for k in range(_length(memory))]
        for memory in arrays
        if isinstance(memory.element, Scalar)
    }

    def cell(place: ir.Place) -> ir.Var:
        return cells[place.memory][build.integer_value(flat_index(place)) or 0]

    def promoted(statement: ir.Statement) -> ir.Block:
        match statement:
            case ir.Allocate(memory) if memory in cells:
                return tuple(ir.Let(var, build.const(0, var.type)) for var in cells[memory])
            case ir.Load(var, place) if place.memory in cells:
                return (ir.Let(var, build.select(place.when, cell(place), 0)),)
            case ir.Store(place, value) if place.memory in cells:
                return (ir.Assign(cell(place), build.select(place.when, value, cell(place))),)
        return (statement,)

    return rewrite(block, promoted) if cells else block


def freeze_variables(kernel: ir.Kernel) -> ir.Kernel:
    """A variable that only its own block assigns becomes an immutable one for each value."""
    return map_bodies(kernel, frozen)


def _assignments(statements: ir.Block) -> Counter[ir.Var]:
    return Counter(statement.var for statement in statements if isinstance(statement, ir.Assign))


def frozen(body: ir.Block) -> ir.Block:
    statements = tuple(walk(body))
    everywhere = _assignments(statements)
    # A fold's shares assign all its totals, even one whose branch has gone.
    everywhere.update(total for own in statements if isinstance(own, ir.For) and own.fold for total in own.fold.totals)
    current: dict[ir.Var, ir.Expr] = {}

    def visit(block: ir.Block) -> ir.Block:
        here, result = _assignments(block), list[ir.Statement]()
        for old in block:
            new = map_blocks(map_expressions(old, lambda expr: substitute(expr, current)), visit)
            starts = isinstance(new, ir.Let) and new.var.mutable and here[new.var] == everywhere[new.var]
            if isinstance(new, ir.Let | ir.Assign) and (starts or new.var in current):
                current[new.var] = var = ir.Var(new.var.name, new.var.type)
                new = ir.Let(var, new.value)
            result.append(new)
        return tuple(result)

    return visit(body)
