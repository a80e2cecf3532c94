"""For a loop that carries values: `strip_mine` cuts it into ordered tiles, and `fission` frees the rest of its work.

    stage body over i:              s = 0;  for k { s = s * a[i, k] + b[i, k];  c[i, k] = s; }

    stage k.start over i:           carried[i] = 0
    loop k (ordered tiles)
        stage k.front over i, k:    x[i, k] = a[i, k];  y[i, k] = b[i, k]
        stage k.steps over i:       s = carried[i];  for k in tile { s = s * x[i, k] + y[i, k];  z[i, k] = s; }
                                    carried[i] = s
        stage k.back over i, k:     c[i, k] = z[i, k]

Each stage can then have its lanes along the axis that suits it. A front that holds a product can be tiled as one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from krn.compiler import build, ir
from krn.compiler.nest.affine import Affine
from krn.compiler.nest.distribution import in_range, lead_up, new_stage, restored, saved, without_idle_stores
from krn.compiler.nest.effects import (
    Iterations,
    accumulators_of,
    carried_by,
    changed_arrays,
    find_loop,
    has_effect,
    has_loop,
    in_place_of,
    leaves,
    loaded,
    storage,
    writes_in,
    written,
)
from krn.compiler.nest.faults import is_suspicion, movable
from krn.compiler.nest.model import Axis, Loop, Nest, Node, Refused, Stage, Temporary, temporary, unannotated
from krn.compiler.nest.order import flattened, is_exact, with_run_tests
from krn.compiler.nest.speculation import with_loads_ahead
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import (
    accesses_in,
    assigned_in,
    clone,
    defined_by,
    defined_in,
    exits_of,
    expressions_of,
    has_barrier,
    rewrite_expressions,
    subexpressions,
    substitute,
    used_in,
    usual_statements,
    variables_in,
    walk,
)
from krn.compiler.uniformity import variation
from krn.dsl.types import I64

_MAX_RELATIVE_TRIPS = 1 << 16


def _from_zero(loop: ir.For) -> ir.For:
    """For a loop that begins in another place at each point, as a run or a flat row does."""
    offset, counter = replace(loop.var), replace(loop.var, name="at")
    body = (ir.Let(counter, build.add(loop.begin, offset)), *clone(loop.body, {loop.var: counter}))
    fold = loop.fold if loop.fold and loop.fold.op not in ("argmin", "argmax") else None
    return ir.For(offset, build.ZERO, build.length(loop), body, fold)


def _require_first(kernel: ir.Kernel, stage: Stage, position: int, loop: ir.For) -> None:
    """What comes before the loop will run again, and after some or all of it."""
    before = tuple(leaves(stage.body))[:position]
    if writes_in(before) or has_effect(kernel, before) or loaded(kernel, before) & written(kernel, (loop,)):
        raise Refused(f"its stage writes, or reads what changes, before loop {loop.var.name}")
    if loop.var.type != I64 or exits_of((loop,)) or has_barrier((loop,)) or changed_arrays((loop,)):
        raise Refused(f"loop {loop.var.name} may end early, or changes an array")
    if loop.fold and loop.fold.order.block:
        raise Refused(f"fold {loop.var.name} adds its terms in blocks")


def strip_mine(nest: Nest, name: str, loop_name: str, size: int) -> Nest:
    """The new stages are `loop.start` and `loop.steps`, and the new axis is `loop.tiles`."""
    nest = movable(nest, name)
    kernel, stage = nest.kernel, unannotated(nest.stage(name))
    position, loop = find_loop(stage.body, loop_name)
    _require_first(kernel, stage, position, loop)
    if any(other.name.startswith(f"{loop_name}.s") for other in nest.stages):
        raise Refused(f"loop {loop_name} is already cut")
    opening, closing = ir.Block(), ir.Block()
    if loop.fold and not is_exact(loop.fold):
        if loop.fold.order.lanes > 1:
            raise Refused(f"fold {loop_name} is interleaved")
        opening, loop, closing = with_run_tests(loop)
    affine = Affine(kernel, stage.body)
    max_trips, is_fixed = affine.max_trips(loop), not any(var.mutable for var in variables_in(loop.begin))
    length = build.const(max_trips) if max_trips <= _MAX_RELATIVE_TRIPS else affine.common_length(loop)
    if length and is_fixed and affine.closed(loop.begin) is None:
        loop, (begin, end), is_exact_hull = _from_zero(loop), (build.ZERO, length), False
    else:
        (begin, end), is_exact_hull = affine.hull(loop, stage.axes)
    axis = Axis(ir.Var(f"{loop_name}.tiles", I64), begin, end, (begin, end), ordered=True)
    carried = carried_by(kernel, loop)
    kept = [temporary(var.name, var.type, stage.axes) for var in carried]
    first, last = axis.tile
    strip = replace(loop, begin=first, end=last)
    if not is_exact_hull:
        strip = replace(loop, begin=build.op("max", first, loop.begin), end=build.op("min", last, loop.end))
    steps = (*opening, *restored(carried, kept), strip, *saved(carried, kept))
    inner = Stage(f"{loop_name}.steps", stage.axes, lead_up(kernel, stage.body, position, steps))
    start = Stage(
        f"{loop_name}.start", stage.axes, lead_up(kernel, stage.body, position, opening + saved(carried, kept))
    )
    rest = in_place_of(stage.body, position, (*opening, *restored(carried, kept), *closing))
    tiles = Loop((axis,), (inner,), ((axis.name, size),))
    return without_idle_stores(nest.replaced(stage, start, tiles, replace(stage, body=simplify_block(rest))))


def fission(nest: Nest, name: str, loop_name: str) -> Nest:
    """Gives the stages `loop.front` and `loop.back`, where there is something for them to do.

    They run over the tile of a loop that is strip-mined, and else over a new axis `loop.terms`.
    """
    nest = movable(nest, name)
    kernel, stage = nest.kernel, unannotated(nest.stage(name))
    position, loop = find_loop(stage.body, loop_name)
    _require_first(kernel, stage, position, loop)
    axis = next((own for own in nest.around(name)[-1].axes if own.name == f"{loop_name}.tiles"), None)
    loop, carried = flattened(loop) if loop.fold and axis is None else loop, carried_by(kernel, loop)
    if reason := Iterations(kernel, stage.body, loop).why_ordered(allowed={*carried}):
        raise Refused(reason)
    if any(other.name in (f"{loop_name}.front", f"{loop_name}.back") for other in nest.stages):
        raise Refused(f"loop {loop_name} is already split")
    is_tiled, is_exact_hull = axis is not None, axis is not None and (loop.begin, loop.end) == axis.tile
    if axis is None:
        (begin, end), is_exact_hull = Affine(kernel, stage.body).hull(loop, stage.axes)
        terms = f"{loop_name}.terms"
        while any(own.name == terms for outer in nest.around(name) for own in outer.axes):  # `extract` makes one too
            terms += "'"
        ahead, behind = (Axis(ir.Var(terms, I64), begin, end, (begin, end)) for _ in range(2))
    else:
        ahead = behind = axis
    split = _Fission(kernel, loop, carried, (*stage.axes, ahead), (*stage.axes, behind))

    def own_stage(part: str, axis: Axis, block: ir.Block) -> list[Node]:
        if not writes_in(block) and not any(map(is_suspicion, walk(block))):
            return []
        each = (ir.Let(loop.var, axis.var), *(block if is_exact_hull else (ir.If(in_range(loop), block),)))
        body = lead_up(kernel, stage.body, position, each)
        own = Stage(f"{loop_name}.{part}", (*stage.axes, axis), body)
        return [own if is_tiled else Loop((axis,), (own,))]

    front, back = own_stage("front", ahead, split.front), own_stage("back", behind, split.back)
    if not front and not back:
        raise Refused(f"loop {loop_name} carries all that it computes")
    after = tuple(leaves(stage.body))[position + 1 :]
    if back and (loaded(kernel, after) | written(kernel, after)) & written(kernel, split.back):
        raise Refused(f"its stage goes on with what loop {loop_name} writes")
    core = new_stage(kernel, name, stage.axes, in_place_of(stage.body, position, (replace(loop, body=split.core),)))
    return without_idle_stores(nest.replaced(stage, *front, replace(core, axes=stage.axes), *back))


def _with_filter_apart(kernel: ir.Kernel, body: ir.Block, carried: Sequence[ir.Var]) -> ir.Block:
    """Splits `if c { let v = a loop; s += v; }` into `var t; if c { t = the loop; }` and `if c { s += t; }`."""
    varying = variation(body, (*carried, *accumulators_of(kernel))).varying

    def is_free(statement: ir.Statement) -> bool:
        block = (statement,)
        return not writes_in(block) and varying.isdisjoint(used_in(block) | assigned_in(block))

    last = body[-1] if body else None
    if (
        not isinstance(last, ir.If)
        or last.otherwise
        or last.rare
        or not varying.isdisjoint(variables_in(last.condition))
    ):
        return body
    then = _with_filter_apart(kernel, last.then, carried)
    term = tuple(takewhile(is_free, then))
    update, own = then[len(term) :], set(map(defined_by, term))
    if not has_loop(term) or own & assigned_in(update) or any(isinstance(each, ir.Allocate) for each in term):
        return body
    passed = {var: replace(var, mutable=True) for each in update for var in ordered_uses(each) if var in own}
    taken = ir.Var("taken", last.condition.type)
    return (
        *body[:-1],
        ir.Let(taken, last.condition),
        *(ir.Let(var, build.const(0, var.type)) for var in passed.values()),
        ir.If(taken, (*term, *map(ir.Assign, passed.values(), passed))),
        ir.If(taken, rewrite_expressions(update, lambda expr: substitute(expr, passed))),
    )


class _Fission:
    """Sorts the statements of a loop's body. The core has those that depend on what is carried."""

    def __init__(
        self,
        kernel: ir.Kernel,
        loop: ir.For,
        carried: Sequence[ir.Var],
        of_front: Sequence[Axis],
        of_back: Sequence[Axis],
    ) -> None:
        self._counter, body = loop.var, with_loads_ahead(_with_filter_apart(kernel, loop.body, carried))
        # A statement that writes cannot go ahead, and so neither can what it assigns.
        assigned = (var for each in body if writes_in((each,)) for var in carried_by(kernel, each))
        self._carried = variation(body, (*carried, *assigned, *accumulators_of(kernel))).varying
        self._from_memory = variation(body, (each.place.memory for each in accesses_in(body))).varying
        self._own = {var for var in map(defined_by, body) if var}
        if any(isinstance(each, ir.Allocate) for each in body):
            raise Refused("its body has an array")
        stored: set[object] = set()
        for each in usual_statements(body):
            if isinstance(each, ir.Load) and storage(kernel, each.place.memory) in stored:
                raise Refused(f"it reads back what it writes to {each.place.memory.name}")
            stored |= written(kernel, (each,)) if isinstance(each, ir.Store) else set()
        writers = [each for each in body if writes_in((each,))]
        # A writer that also assigns cannot leave the core, and the others must not pass it.
        has_back = not any(
            carried_by(kernel, each) or accumulators_of(kernel) & assigned_in((each,)) for each in writers
        )
        has_back &= not any(
            isinstance(each, ir.Load) and each.place.memory in stored for own in writers for each in walk((own,))
        )
        front, core, back = list[ir.Statement](), list[ir.Statement](), list[ir.Statement]()
        into_core, into_back = dict[ir.Var, ir.Var](), dict[ir.Var, ir.Var]()
        for statement in body:
            if has_back and writes_in((statement,)):
                back.append(self._fed(statement, self._carried.__contains__, core, back, of_back, into_back))
            elif writes_in((statement,)) or self._is_in_core(statement):
                core.append(self._fed(statement, self._is_worth_passing, front, core, of_front, into_core))
            else:
                front.append(statement)
                quiet = () if is_suspicion(statement) else (statement,)
                core += quiet
                back += quiet
        self.front, self.core, self.back = (simplify_block(tuple(block)) for block in (front, core, back))

    def _is_in_core(self, statement: ir.Statement) -> bool:
        block = (statement,)
        return not self._carried.isdisjoint(used_in(block) | assigned_in(block) | {defined_by(statement)})

    def _is_worth_passing(self, var: ir.Var) -> bool:
        return var in self._own and var not in self._carried and (var in self._from_memory or var.mutable)

    def _fed(
        self,
        statement: ir.Statement,
        is_passed: Callable[[ir.Var], bool],
        source: list[ir.Statement],
        target: list[ir.Statement],
        axes: Sequence[Axis],
        known: dict[ir.Var, ir.Var],
    ) -> ir.Statement:
        """The statement with the values that it needs from another stage passed through temporaries."""
        inside = defined_in((statement,)) | assigned_in((statement,))
        for var in ordered_uses(statement):
            if is_passed(var) and var not in inside and (var.mutable or var not in known):
                memory: Temporary = temporary(var.name, var.type, axes)
                place, known[var] = memory.at(axes[-1], self._counter), ir.Var(var.name, var.type)
                source.append(ir.Store(place, var))
                target.append(ir.Load(known[var], place))
        values = {var: new for var, new in known.items() if var not in inside}
        return rewrite_expressions((statement,), lambda expr: substitute(expr, values))[0]


def ordered_uses(statement: ir.Statement) -> list[ir.Var]:
    """In the order of the text, so that code does not differ between runs."""
    nodes = (node for each in walk((statement,)) for expr in expressions_of(each) for node in subexpressions(expr))
    return list(dict.fromkeys(node for node in nodes if isinstance(node, ir.Var)))
