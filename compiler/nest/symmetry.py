"""A stage that gives the same bits when two of its axes trade places is computed for one triangle only.

stage k over i, j:      total[i, j] = sum(a[k, i] * a[k, j] for k)
stage body over i, j:   c[i, j] = total[i, j]

stage k over i, j:      if j <= i { total[i, j] = sum(a[k, i] * a[k, j] for k) }
stage body over i, j:   c[i, j] = j <= i ? total[i, j] : total[j, i]
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.nest.collapsing import is_whole
from krn.compiler.nest.effects import has_effect
from krn.compiler.nest.model import Axis, Nest, Refused, Stage, Temporary, unannotated
from krn.compiler.nest.numbering import Numbering
from krn.compiler.traverse import blocks_of, expressions_of, rewrite


def _trace(numbering: Numbering, block: ir.Block) -> Iterator[int]:
    """The numbers of all that decides what a block stores."""
    for statement in block:
        if isinstance(statement, ir.Store) and isinstance(statement.place.memory, Temporary):
            yield numbering.of(statement.value)
        elif not (isinstance(statement, ir.Let | ir.Load) and not statement.var.mutable):
            yield from map(numbering.of, expressions_of(statement))
        numbering.passes(statement)
        for inner in blocks_of(statement):
            yield from _trace(numbering, inner)
            numbering.passes(statement)


def is_symmetric(kernel: ir.Kernel, stage: Stage, first: Axis, second: Axis) -> bool:
    if first.domain != second.domain or has_effect(kernel, stage.body):
        return False
    table, traded = dict[Hashable, int](), {first.var: second.var, second.var: first.var}
    plain, mirrored = (list(_trace(Numbering(kernel, table, aliases), stage.body)) for aliases in ({}, traded))
    return plain == mirrored


def mirror(nest: Nest, name: str, first_name: str, second_name: str) -> Nest:
    """For a stage that is alone in its phase, and in launches that run the whole of both axes."""
    stage, (phase, *_) = unannotated(nest.stage(name)), nest.around(name)
    first, second, results = stage.axis(first_name), stage.axis(second_name), stage.temporaries(ir.Store)
    if phase.children != (stage,) or first is second or not (is_whole(nest, first) and is_whole(nest, second)):
        raise Refused(f"stage {name} shares its phase, or the launch is split")
    if any(memory.axes != stage.axes for memory in results) or not is_symmetric(nest.kernel, stage, first, second):
        raise Refused(f"stage {name} is not symmetric in {first_name} and {second_name}")
    if any({*other.temporaries(ir.Store)} & {*results} for other in nest.stages if other is not stage):
        raise Refused(f"another stage updates the results of {name}")
    at = stage.axes.index(first), stage.axes.index(second)

    def from_the_triangle(load: ir.Statement) -> ir.Block:
        if not isinstance(load, ir.Load) or load.place.memory not in results:
            return (load,)
        place, indices = load.place, list(load.place.indices)
        indices[at[0]], indices[at[1]] = column, row = indices[at[1]], indices[at[0]]
        is_lower, lower, upper = build.op("le", column, row), replace(load.var), replace(load.var)
        return (
            ir.Load(lower, replace(place, when=build.op("and", place.when, is_lower))),
            ir.Load(
                upper, ir.Place(place.memory, tuple(indices), when=build.op("and", place.when, build.negate(is_lower)))
            ),
            ir.Let(load.var, build.select(is_lower, lower, upper)),
        )

    halved = replace(stage, body=(ir.If(build.op("le", second.var, first.var), stage.body),))
    return nest.replaced(stage, halved).with_bodies(lambda body: rewrite(body, from_the_triangle))
