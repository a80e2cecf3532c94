"""Finds the sums of products of halves that matrix units may take; see `ir.Fold.factors`.

Those units round in their own way, so the source alone must decide. A fold that is marked here and then misses them is
still right, but slow. So this asks for all that `nest.operands` and `nest.tensorizing` will.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from krn.compiler import ir
from krn.compiler.nest.affine import Affine, compares_positions
from krn.compiler.nest.effects import MAX_LOOPS, changed_arrays, definition, loops_in
from krn.compiler.nest.strides import Dependence
from krn.compiler.traverse import accesses_in, assigned_in, walk, without_lines
from krn.compiler.uniformity import variation
from krn.dsl.types import F32, SCALARS, Scalar


def _within_reach(block: ir.Block) -> Iterator[ir.Var]:
    """The counters of the loops that a schedule can give a stage."""
    loops = loops_in(block)
    for loop in loops if len(loops) <= MAX_LOOPS else ():
        yield loop.var
        yield from () if changed_arrays(loop.body) else _within_reach(loop.body)


def _half_for(types: set[Scalar]) -> Scalar | None:
    """One that holds every value of them all. Either holds those of 8 bits."""
    wider = [type_ for type_ in types if type_.bits > 8] or [SCALARS["f16"]]
    return wider[0] if len(wider) == 1 and wider[0].is_half else None


def half_factors(kernel: ir.Kernel, ranges: Sequence[ir.For], direct: Dependence) -> Scalar | None:
    """For a product's fold. `direct` says which outer axes and counters a value in its body depends on."""
    fold, body = ranges[0].fold, ranges[-1].body
    if not fold or fold.op != "add" or [total.type for total in fold.totals] != [F32]:
        return None
    (total,), conditions = fold.totals, list[ir.Expr]()
    *before, last = without_lines(body)
    while isinstance(last, ir.If) and not last.otherwise:
        conditions.append(last.condition)
        *before, last = *before, *without_lines(last.then)
    match last:
        case ir.Assign(var, ir.Op("fma", (a, b, old))) if var is old is total not in assigned_in(tuple(before)):
            pass
        case _:
            return None
    half = _half_for({_source_type(factor, kernel.body) for factor in (a, b)})
    sides = direct.of(a) - direct.of(b), direct.of(b) - direct.of(a)
    if not half or not all(sides) or ranges[0].var not in _within_reach(kernel.body):
        return None
    affine = Affine(kernel, kernel.body)
    from_data = variation(kernel.body, {each.place.memory for each in accesses_in(kernel.body)})

    def count_sides(*exprs: ir.Expr) -> int:
        return sum(not direct.of(*exprs).isdisjoint(side) for side in sides)

    for bound in (bound for own in ranges for bound in (own.begin, own.end)):
        moving = [term for term in affine.definitions.form(bound).terms if count_sides(term)]
        is_affine = all(isinstance(term, ir.Var) and term in direct.of(term) for term in moving)
        if from_data.varies(bound) or not is_affine or count_sides(bound) > (len(ranges) == 1):
            return None
    checks = {each.var for each in walk(body) if isinstance(each, ir.Require)}  # of a `reduce`, and mostly proved
    for test in (test for condition in conditions for test in affine.conjuncts(condition)):
        if test not in checks and (not compares_positions(test) or from_data.varies(test) or count_sides(test) > 1):
            return None
    return half


def _source_type(factor: ir.Expr, block: ir.Block) -> Scalar:
    match definition(factor, block):
        case ir.Op("cast", (source,)):
            return source.type
    return factor.type
