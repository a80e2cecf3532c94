"""Peels the stages of a pipeline: away from the edges, each load of a field is at a constant offset."""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.linear import Definitions
from krn.compiler.nest import model
from krn.compiler.nest.peeling import interior_of
from krn.compiler.nest.pipelines import Field, Stage
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import rewrite, variables_in


def with_interiors(kernel: ir.Kernel) -> ir.Kernel:
    assert kernel.pipeline
    return replace(kernel, pipeline=kernel.pipeline.with_stages(lambda stage: with_interior(kernel, stage)))


def with_interior(kernel: ir.Kernel, stage: Stage) -> Stage:
    """Raises `Refused` if an offset stays unknown."""
    # Positions and shape symbols are within ±2^30 in every pipeline, which is all that peeling needs of `small`.
    whole = model.Stage(stage.name, model.domain_axes(kernel), stage.body)
    sizes = variables_in(*(axis.end for axis in kernel.axes), *(end for own in kernel.buffers for end in own.extents))
    interior = interior_of(replace(kernel, small=True, sizes=(*kernel.sizes, *sizes)), whole)
    bounds = interior.bounds if interior else tuple(axis.domain for axis in whole.axes)
    body = interior.body if interior else stage.body
    definitions = Definitions(body, kernel.scalars)

    def shifted(axis: ir.Axis, index: ir.Expr) -> ir.Expr:
        offset = definitions.form(index) - definitions.form(axis.var)
        if offset.terms:
            raise model.Refused(f"{stage.name} loads at a distance that is not a constant")
        return build.op("add" if offset.constant >= 0 else "sub", axis.var, abs(offset.constant))

    def plain(statement: ir.Statement) -> ir.Block:
        if isinstance(statement, ir.Load) and isinstance((place := statement.place).memory, Field):
            statement = replace(
                statement, place=replace(place, indices=tuple(map(shifted, kernel.axes, place.indices)))
            )
        return (statement,)

    return replace(stage, interior=bounds, interior_body=simplify_block(rewrite(body, plain)))
