"""Rewrites the bodies of a pipeline's stages, so that their usual rows run faster."""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations

from krn.backends.cpu.lowering.cost import own_cost
from krn.compiler import build, ir
from krn.compiler.nest.effects import has_loop
from krn.compiler.nest.pipelines import Stage
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import accesses_in, variables_in

_MAX_OUTPUTS, _MAX_REPEATED_COST = 4, 24


def without_rare_rows(body: ir.Block, outer: set[ir.Var], scalars: set[ir.Var]) -> tuple[ir.Block, ir.Expr]:
    """Drops the branches that only one row takes, as a point source's is. Also gives whether a row is one of those."""
    kept, rare = list[ir.Statement](), list[ir.Expr]()
    for statement in body:
        if isinstance(statement, ir.If) and not statement.otherwise:
            tests = (own for own in build.conjuncts(statement.condition) if isinstance(own, ir.Op) and own.name == "eq")
            tests = (own for own in tests if variables_in(own) <= outer | scalars and not outer.isdisjoint(own.args))
            if test := next(tests, None):
                rare.append(test)
                continue
        kept.append(statement)
    return tuple(kept), build.any_of(rare)


def with_one_output_each(kernel: ir.Kernel) -> ir.Kernel:
    """Loop fission of light sinks. Streamed stores are slow where they alternate, and only one can be aligned."""
    assert kernel.pipeline
    stages = tuple(piece for stage in kernel.pipeline.stages for piece in _by_output(stage) or [stage])
    return replace(kernel, pipeline=replace(kernel.pipeline, stages=stages))


def _by_output(stage: Stage) -> list[Stage]:
    general, usual = _independent_stores(stage.body), _independent_stores(stage.interior_body)
    if not stage.is_sink or not 1 < len(general) == len(usual) <= _MAX_OUTPUTS or has_loop(stage.body):
        return []
    if any(_are_apart(a.place, b.place) for a, b in zip(general, usual, strict=True)):
        return []
    pieces = [
        replace(stage, body=_only(stage.body, a), interior_body=_only(stage.interior_body, b))
        for a, b in zip(general, usual, strict=True)
    ]
    repeated = sum(own_cost(piece.interior_body) for piece in pieces) - own_cost(stage.interior_body)
    return pieces if repeated <= _MAX_REPEATED_COST * (len(pieces) - 1) else []


def _independent_stores(body: ir.Block) -> list[ir.Store]:
    """All of a body's, if each is always made, and meets no other access."""
    stores = [statement for statement in body if isinstance(statement, ir.Store)]
    others = [access for access in accesses_in(body) if not any(access is store for store in stores)]
    stored = {store.place.memory for store in stores}
    if any(not isinstance(access, ir.Load) or access.place.memory in stored for access in others):
        return []
    is_plain = all(memory.space == ir.Space.BUFFER for memory in stored)
    return stores if is_plain and all(_are_apart(a.place, b.place) for a, b in combinations(stores, 2)) else []


def _are_apart(a: ir.Place, b: ir.Place) -> bool:
    pairs = zip(a.indices, b.indices, strict=False)
    return a.memory is not b.memory or any(
        isinstance(i, ir.Const) and isinstance(j, ir.Const) and i != j for i, j in pairs
    )


def _only(body: ir.Block, kept: ir.Store) -> ir.Block:
    return simplify_block(tuple(each for each in body if each is kept or not isinstance(each, ir.Store)))
