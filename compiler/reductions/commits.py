"""Fits a `ReduceStage` to a variant, and adds its totals to their elements."""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.nest.order import fresh, identity
from krn.compiler.nest.reduce_stages import ReduceStage
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.reductions.accumulators import one_nan
from krn.compiler.reductions.sites import Indices, as_element, old_value
from krn.compiler.signature import Variant
from krn.compiler.traverse import assigned_in, clone, rewrite, rewrite_expressions, substitute, variables_in
from krn.compiler.writer import Writer


def specialized(kernel: ir.Kernel, stage: ReduceStage, variant: Variant) -> ReduceStage:
    """The totals of a buffer that is in `variant.partial` stay as they are."""
    whole = [axis for number, axis in enumerate(kernel.axes) if number not in variant.split]
    bounds = {axis.part_begin: axis.begin for axis in whole} | {axis.part_end: axis.end for axis in whole}
    body = simplify_block(rewrite_expressions(stage.body, lambda expr: substitute(expr, bounds)))
    if combiner := stage.combiner:
        commits = [each for each in stage.commits if each.place.memory.name not in variant.partial]
        if commits:
            body = (*body[: -len(commits)], *_by_function(combiner, commits))
    else:
        guard, has_terms, body = _unswitched(kernel, stage, body)

        def committed(commit: ir.Statement) -> ir.Block:
            if not isinstance(commit, ir.Reduce):
                return (commit,)
            commit = replace(commit, place=replace(commit.place, when=has_terms or _is_changed(commit)))
            return (commit,) if commit.place.memory.name in variant.partial else _by_operator(commit)

        body = simplify_block((ir.If(guard, rewrite(body, committed)),))
    axes = stage.axes
    if not stage.temporaries(ir.Load):  # which know the axes as they are
        axes = tuple(replace(own, begin=substitute(own.begin, bounds), end=substitute(own.end, bounds)) for own in axes)
    return replace(stage, axes=axes, body=body, cut=stage.cut if stage.cut in variant.split else None)


def _is_changed(commit: ir.Reduce) -> ir.Expr:
    """An element without terms is not touched, since it may not exist."""
    total = commit.value
    if total.type.is_float and commit.op in ("min", "max"):
        return build.op("eq", total, total)
    return build.op("ne", total, identity(commit.op, total.type))


def _by_operator(commit: ir.Reduce) -> ir.Block:
    out, total, place = Writer(), commit.value, commit.place
    old = old_value(out, place, total.type)
    new: ir.Expr = out.let("new", as_element(place, build.op(commit.op, old, total)))
    if total.type.is_float and commit.op in ("add", "mul"):
        # Whether the identity is applied depends on the variant, and would show in -0.0 or a NaN.
        new = build.select(_is_changed(commit), one_nan(new), as_element(place, old))
    return (*out.draft.block, ir.Store(place, new))


def _by_function(combiner: ir.Combiner, commits: list[ir.Reduce]) -> ir.Block:
    olds, results = fresh(combiner.first, mutable=False), fresh(combiner.first)
    places, totals = [commit.place for commit in commits], [commit.value for commit in commits]
    values = dict(zip((*combiner.first, *combiner.second), (*results, *totals), strict=True))
    loads: ir.Block = (*map(ir.Load, olds, places), *map(ir.Let, results, olds))
    return (*loads, *clone(combiner.body, values), *map(ir.Store, places, results))


def _unswitched(kernel: ir.Kernel, stage: ReduceStage, body: ir.Block) -> tuple[ir.Expr, ir.Expr | None, ir.Block]:
    """Takes the conditions on the element out of the folds.

    Gives those, then whether the element has terms if that is known ahead, and the body without the conditions.
    """
    totals = variables_in(*(commit.value for commit in stage.commits))
    known, inlined = {*kernel.scalars, *(axis.var for axis in stage.axes)}, Indices(replace(kernel, body=body)).inlined
    never_empty = {bounds for a in kernel.axes for bounds in ((a.begin, a.end), (a.part_begin, a.part_end))}
    hoisted, has_terms = list[ir.Expr](), list[ir.Expr]()

    def visit(block: ir.Block) -> ir.Block:
        adding = [each for each in block if totals & assigned_in((each,))]
        match adding:
            case [ir.For(_, begin, end) as loop]:
                has_terms.append(ir.TRUE if (begin, end) in never_empty else inlined(build.op("lt", begin, end)))
                new: ir.Statement = replace(loop, body=visit(loop.body))
            case [ir.If(condition, then, ())]:
                conditions = build.conjuncts(condition)
                own = [each for each in conditions if variables_in(inlined(each)) <= known]
                hoisted.extend(map(inlined, own))
                has_terms.append(rest := build.all_of(each for each in conditions if each not in own))
                new = ir.If(rest, visit(then))
            case _:
                has_terms.extend(total for total in totals if not all(isinstance(e, ir.Assign) for e in adding))
                return block
        return tuple(new if each is adding[0] else each for each in block)

    body = visit(body)
    is_known = variables_in(*has_terms) <= known and totals <= assigned_in(body)
    return build.all_of(hoisted), build.all_of(has_terms) if is_known else None, body
