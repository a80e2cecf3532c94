"""The unscheduled nest, from which every schedule starts.

Its loops have unique names and its folds their order. An element that a loop updates is kept in a variable
(scalar replacement), so that it is a sum like any other:

    c[i, j] = 0;  for k { c[i, j] += a[i, k] * b[k, j]; }
    var c = 0;    for k { c += a[i, k] * b[k, j]; }  c[i, j] = c;
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from operator import not_

from krn.compiler import build, ir
from krn.compiler.linear import expression
from krn.compiler.nest.affine import Affine
from krn.compiler.nest.commoning import commoned
from krn.compiler.nest.effects import Iterations, loaded, storage, writes_in, written
from krn.compiler.nest.faults import REPLAY
from krn.compiler.nest.model import Loop, Nest, Stage, domain_axes
from krn.compiler.nest.order import with_orders, without_folds
from krn.compiler.nest.reduce_stages import ReduceStage, with_slots
from krn.compiler.nest.reuse import without_repeated_loads
from krn.compiler.nest.shifting import fuse_shifted
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import (
    accesses_in,
    exits_of,
    expressions_of,
    has_barrier,
    map_blocks,
    perfect_nest,
    rewrite,
    rewrite_expressions,
    subexpressions,
    substitute,
    transform,
    variables_in,
    walk,
    without_lines,
)
from krn.dsl.types import I64

FoldOrder = Callable[[ir.Fold], ir.Order]
BODY = "body"  # the stage that does what the kernel is for


def unscheduled(kernel: ir.Kernel, fold_order: FoldOrder) -> Nest:
    body = with_orders(kernel.body, fold_order)
    if not kernel.group:
        body = _without_sure_tests(kernel, with_scalars(kernel, body))
        # The second test of `lo <= x[k] && x[k] < hi` then needs no branch.
        if any(isinstance(each, ir.If) and not each.rare and any(accesses_in((each,))) for each in walk(body)):
            body = without_repeated_loads(kernel, body)
    merges = (replace(own, merge=without_folds(with_orders(own.merge, fold_order))) for own in kernel.accumulators)
    late = [isinstance(stage, ReduceStage) and stage.follows_body for stage in kernel.stages]
    kernel, stages = with_slots(kernel, ordered(kernel.stages, fold_order))
    before, after = fuse_shifted([*compress(stages, map(not_, late))]), [*compress(stages, late)]
    uses = Counter([BODY, REPLAY, *(axis.var.name for axis in kernel.axes)])
    kernel = replace(kernel, body=_with_unique_names(body, uses), accumulators=tuple(merges), stages=())
    uses |= Counter({axis.name: 1 for stage in (*before, *after) for axis in stage.axes})

    def named(stage: Stage) -> Stage:
        return replace(stage, name=_unique(stage.name, uses), body=_with_unique_names(stage.body, uses))

    own = [Stage(BODY, domain_axes(kernel), kernel.body)] if without_lines(kernel.body) or not before else []
    return Nest(kernel, tuple(Loop(stage.axes, (stage,)) for stage in (*map(named, before), *own, *map(named, after))))


def ordered(stages: Sequence[Stage], fold_order: FoldOrder) -> list[Stage]:
    return [replace(stage, body=with_orders(stage.body, fold_order)) for stage in stages]


def _unique(name: str, uses: Counter[str]) -> str:
    """A second `k` becomes `k'`, and a third `k''`."""
    count = uses[name]
    uses[name] += 1
    return name + ("'" * count if count < 4 else f"'{count}")


def _with_unique_names(body: ir.Block, uses: Counter[str]) -> ir.Block:
    renamed: dict[ir.Var, ir.Var] = {}
    for loop in walk(body):
        if isinstance(loop, ir.For) and (name := _unique(loop.var.name, uses)) != loop.var.name:
            renamed[loop.var] = replace(loop.var, name=name)

    def named(loop: ir.Statement) -> ir.Block:
        return (replace(loop, var=renamed.get(loop.var, loop.var)) if isinstance(loop, ir.For) else loop,)

    return rewrite_expressions(rewrite(body, named), lambda expr: substitute(expr, renamed)) if renamed else body


def _without_sure_tests(kernel: ir.Kernel, body: ir.Block) -> ir.Block:
    """A check or a border tests every index of its access, though most are plain counters."""
    nodes = (node for each in walk(body) for expr in expressions_of(each) for node in subexpressions(expr))
    if not (tests := {node for node in nodes if isinstance(node, ir.Op) and node.name == "inside"}):
        return body
    affine, ranges = Affine(kernel, body), {axis.var: (axis.begin, axis.end) for axis in kernel.axes}
    for loop in (each for each in walk(body) if isinstance(each, ir.For)):
        if (begin := affine.closed(loop.begin)) and (end := affine.closed(loop.end)):
            ranges[loop.var] = begin, end
    sure = {test for test in tests if test.args[0].type == I64 and affine.is_inside(test.args[0], test.args[1], ranges)}
    held = partial(transform, function=lambda expr: ir.TRUE if expr in sure else expr)
    return simplify_block(rewrite_expressions(body, held)) if sure else body


def with_scalars(kernel: ir.Kernel, body: ir.Block) -> ir.Block:
    """Scalar replacement, and predictive commoning."""
    replaced = _Replacement(kernel, body).block(body)
    return body if replaced == body else simplify_block(replaced)


class _Replacement:
    def __init__(self, kernel: ir.Kernel, body: ir.Block) -> None:
        self._kernel, self._body = kernel, body

    def block(self, block: ir.Block) -> ir.Block:
        result: list[ir.Statement] = []
        for statement in block:
            after: list[ir.Statement] = []
            while isinstance(statement, ir.For) and (found := self._updated_element(statement)):
                statement = self._in_a_variable(statement, found, result, after)
            if isinstance(statement, ir.For):
                *opening, statement = commoned(self._kernel, self._body, statement)
                result += opening
            result += (map_blocks(statement, self.block), *after)
        return tuple(result)

    def _updated_element(self, loop: ir.For) -> ir.Place | None:
        """One that every iteration stores to, and beside which the loop touches nothing of that memory."""
        stores = [each for each in perfect_nest(loop)[-1].body if isinstance(each, ir.Store)]
        if not stores or exits_of(loop.body) or has_barrier(loop.body):
            return None
        iterations = Iterations(self._kernel, self._body, loop)
        if not iterations.is_invariant(*(bound for own in perfect_nest(loop)[1:] for bound in (own.begin, own.end))):
            return None
        for place in (store.place for store in stores if store.place.memory.space == ir.Space.BUFFER):
            forms = iterations.forms(place)
            closed = replace(place, indices=tuple(map(expression, forms)))
            is_one_element = all(
                isinstance(other, ir.Load | ir.Store)
                and other.place.memory is place.memory
                and all(isinstance(step, str | ir.Const) for step in other.place.path)
                and (other.place.when, iterations.forms(other.place)) == (ir.TRUE, forms)
                for other in iterations.accesses_to(place.memory)
            )
            if is_one_element and iterations.is_invariant(*closed.indices):
                return closed
        return None

    def _in_a_variable(
        self, loop: ir.For, place: ir.Place, before: list[ir.Statement], after: list[ir.Statement]
    ) -> ir.For:
        def is_own(access: ir.Load | ir.Store) -> bool:
            return access.place.memory is place.memory and access.place.path == place.path

        type_ = next(each.value.type for each in walk(loop.body) if isinstance(each, ir.Store) and is_own(each))
        var = ir.Var(place.memory.name, type_, mutable=True)

        def replaced(access: ir.Statement) -> ir.Block:
            if not isinstance(access, ir.Load | ir.Store) or not is_own(access):
                return (access,)
            return (ir.Let(access.var, var) if isinstance(access, ir.Load) else ir.Assign(var, access.value),)

        if (at := self._last_store(before, place, loop)) is not None:
            earlier = before[at]
            assert isinstance(earlier, ir.Store)
            before[at] = ir.Let(var, earlier.value)
        else:
            runs = build.all_of(build.op("lt", own.begin, own.end) for own in perfect_nest(loop))
            before.append(ir.Let(ran := ir.Var("runs", runs.type), runs))
            place, old = replace(place, when=ran), ir.Var(var.name, type_)
            before += ir.Load(old, place), ir.Let(var, old)
        after.append(ir.Store(place, var))
        return replace(loop, body=rewrite(loop.body, replaced))

    def _last_store(self, before: list[ir.Statement], place: ir.Place, loop: ir.For) -> int | None:
        """Where the element was stored, if nothing has touched its memory since, and the loop surely follows."""
        kernel, iterations = self._kernel, Iterations(self._kernel, self._body, loop)
        for at in reversed(range(len(before))):
            block = (before[at],)
            if exits_of(block) or any(var.mutable for var in variables_in(*place.indices)):
                return None
            if storage(kernel, place.memory) in written(kernel, block) | loaded(kernel, block):
                store = before[at]
                if not isinstance(store, ir.Store) or writes_in(block) != [store] or store.place.when != ir.TRUE:
                    return None
                closed = replace(store.place, indices=tuple(map(expression, iterations.forms(store.place))))
                if closed == place:
                    return at
                if closed != replace(place, path=closed.path):
                    return None
        return None
