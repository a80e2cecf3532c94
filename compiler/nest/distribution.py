"""Loop distribution, and the steps that place its stages.

    stage body over i, j:   c[i, j] = a[i, j] / sum(a[i, k] for k)

    stage k over i:         total[i] = sum(a[i, k] for k)
    stage body over i, j:   c[i, j] = a[i, j] / total[i]

A later stage computes cheap values again. It gets the results of loops, and of loads that a store may since have
changed, from temporaries. A stage without effects runs only over the axes that it uses.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from krn.compiler import build, ir
from krn.compiler.nest.affine import Affine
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
    map_leaves,
    path_to,
    storage,
    without_effects,
    writes_in,
    written,
)
from krn.compiler.nest.faults import is_suspicion, movable
from krn.compiler.nest.model import (
    Axis,
    Loop,
    Nest,
    Node,
    Refused,
    Stage,
    Temporary,
    merged_inwards,
    stages_in,
    temporary,
    unannotated,
    used_axes,
)
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.reductions.accumulators import binned_sums_in
from krn.compiler.traverse import accesses_in, rewrite, rewrite_expressions, substitute, used_in, walk


def lead_up(kernel: ir.Kernel, body: ir.Block, position: int, statements: ir.Block) -> ir.Block:
    """Some statements in a leaf's place, with just what they need of the body, to run before any of the rest."""
    unknown: dict[ir.Var, str] = dict.fromkeys(accumulators_of(kernel), "a total")

    def marker(var: ir.Var, what: str) -> ir.Var:
        unknown[new := ir.Var("unknown", var.type)] = what
        return new

    earlier = tuple(leaves(body))[:position]

    def quiet(at: int, leaf: ir.Statement) -> ir.Block:
        if at >= position:
            return statements if at == position else ()
        if not has_loop((leaf,)) or changed_arrays((leaf,)):
            return without_effects(kernel, (leaf,), lambda var: ir.Let(var, marker(var, "an atomic")))
        return tuple(ir.Assign(var, marker(var, "an earlier loop")) for var in carried_by(kernel, leaf))

    result = simplify_block(map_leaves(body, quiet))
    if needed := [what for var, what in unknown.items() if var in used_in(result) - used_in(statements)]:
        raise Refused(f"it needs the result of {needed[0]}")
    if loaded(kernel, result) & written(kernel, earlier):
        raise Refused("it reads what the kernel has written before")
    return result


def saved(variables: Sequence[ir.Var], temporaries: Sequence[Temporary]) -> ir.Block:
    return tuple(ir.Store(memory.place, var) for var, memory in zip(variables, temporaries, strict=True))


def restored(variables: Sequence[ir.Var], temporaries: Sequence[Temporary]) -> ir.Block:
    loads = [
        ir.Load(ir.Var(var.name, var.type), memory.place) for var, memory in zip(variables, temporaries, strict=True)
    ]
    return (*loads, *(ir.Assign(var, load.var) for var, load in zip(variables, loads, strict=True)))


def new_stage(kernel: ir.Kernel, name: str, axes: Sequence[Axis], body: ir.Block) -> Stage:
    body = simplify_block(body)
    return Stage(name, tuple(axes) if has_effect(kernel, body) else used_axes(axes, body), body)


def without_idle_stores(nest: Nest) -> Nest:
    """Drops the temporaries that nothing reads, and the stages that are then empty."""

    def touched(kind: type[ir.Load | ir.Store]) -> set[ir.Memory]:
        return {memory for stage in nest.stages for memory in stage.temporaries(kind)}

    def unless_idle(statement: ir.Statement) -> ir.Block:
        return () if isinstance(statement, ir.Store) and statement.place.memory in idle else (statement,)

    while idle := touched(ir.Store) - touched(ir.Load):
        nest = nest.with_bodies(lambda body: simplify_block(rewrite(body, unless_idle)))
    for stage in nest.stages:
        if all(isinstance(statement, ir.Line) for statement in stage.body):
            nest = nest.replaced(stage)
    return nest


def distribute(nest: Nest, name: str, loop_name: str) -> Nest:
    """Gives a loop a stage of its own, under its name. What is left keeps the stage's name."""
    nest = movable(nest, name)
    kernel, stage = nest.kernel, unannotated(nest.stage(name))
    position, loop = find_loop(stage.body, loop_name)
    if any(other.name == loop_name for other in nest.stages):
        raise Refused(f"loop {loop_name} already has a stage")
    stages = extracted(kernel, stage, position, loop) or _Cut(kernel, stage, position).stages(loop_name)
    return without_idle_stores(nest.replaced(stage, *stages))


def extracted(kernel: ir.Kernel, stage: Stage, position: int, loop: ir.For) -> list[Stage]:
    """A loop that only computes can go ahead of everything else. Empty if this one cannot."""
    if writes_in((loop,)) or has_effect(kernel, (loop,)) or changed_arrays((loop,)):
        return []
    results = carried_by(kernel, loop)
    # Stores to a stand-in keep the results alive until it is known which axes they need.
    stand_ins = [temporary(var.name, var.type, ()) for var in results]
    try:
        body = lead_up(kernel, stage.body, position, (loop, *saved(results, stand_ins)))
    except Refused:
        return []
    body = _out_of_guards(kernel, stage, body, loop.var.name)
    axes = used_axes(stage.axes, body)
    temporaries = {
        memory: temporary(memory.name, var.type, axes) for memory, var in zip(stand_ins, results, strict=True)
    }
    first = Stage(loop.var.name, axes, retargeted(body, temporaries))
    rest = in_place_of(stage.body, position, restored(results, list(temporaries.values())))
    return [first, replace(stage, body=simplify_block(rest))]


def retargeted(block: ir.Block, temporaries: dict[Temporary, Temporary]) -> ir.Block:
    """With other temporaries to store to."""

    def moved(store: ir.Statement) -> ir.Block:
        if (
            isinstance(store, ir.Store)
            and isinstance(memory := store.place.memory, Temporary)
            and memory in temporaries
        ):
            return (replace(store, place=temporaries[memory].place),)
        return (store,)

    return rewrite(block, moved)


def _out_of_guards(kernel: ir.Kernel, stage: Stage, body: ir.Block, loop_name: str) -> ir.Block:
    """A loop under a guard on axes that it does not use itself runs regardless, and so over fewer axes."""
    loop = find_loop(body, loop_name)[1]
    before, conditions = path_to(body, loop)
    if not conditions or any(map(is_suspicion, walk(body))) or has_loop(loop.body):
        return body
    bare = simplify_block((*before, loop, *writes_in(body)))
    affine = Affine(kernel, bare)
    begin, end = affine.closed(loop.begin), affine.closed(loop.end)
    if begin is None or end is None or used_axes(stage.axes, bare) == used_axes(stage.axes, body):
        return body
    try:
        return affine.speculated(bare, {axis.var: axis.domain for axis in stage.axes} | {loop.var: (begin, end)})
    except Refused:
        return body


class _Cut:
    """Three stages: what comes before a loop, the loop, and what comes after."""

    def __init__(self, kernel: ir.Kernel, stage: Stage, position: int) -> None:
        self._kernel, self._stage, self._position = kernel, stage, position
        self._leaves = list(leaves(stage.body))
        self._overwritten = written(kernel, tuple(self._leaves[: position + 1]))
        self._overwritten |= written(kernel, tuple(leaf for leaf in self._leaves if has_loop((leaf,))))
        self._temporaries: dict[tuple[int, ir.Var], Temporary] = {}
        self._unknown = {total: ir.Var("unknown", total.type) for total in accumulators_of(kernel)}
        for at, leaf in enumerate(self._leaves[: position + 1]):
            later = tuple(self._leaves[position + (at == position) :])
            touched = {access.place.memory for access in accesses_in(later)}
            if has_loop((leaf,)) and (arrays := changed_arrays((leaf,)) & touched):
                raise Refused(f"the array {min(array.name for array in arrays)} passes from one loop to the next")

    def stages(self, loop_name: str) -> list[Stage]:
        ends = {f"{loop_name}.before": self._position, loop_name: self._position + 1}
        ends[self._stage.name] = len(self._leaves)
        stages, begin = [], 0
        for name, end in ends.items():
            body = map_leaves(self._stage.body, partial(self._leaf, begin=begin, end=end))
            stages.append(Stage(name, self._stage.axes, simplify_block(body)))
            begin = end
        if not used_in(tuple(each for stage in stages for each in stage.body)).isdisjoint(self._unknown.values()):
            raise Refused("a value that depends on a total passes a loop")
        return stages

    def _temporary(self, at: int, var: ir.Var) -> Temporary:
        return self._temporaries.setdefault((at, var), temporary(var.name, var.type, self._stage.axes))

    def _is_kept(self, statement: ir.Statement) -> bool:
        return isinstance(statement, ir.Atomic) or (
            isinstance(statement, ir.Load) and storage(self._kernel, statement.place.memory) in self._overwritten
        )

    def _leaf(self, at: int, leaf: ir.Statement, begin: int, end: int) -> ir.Block:
        if at >= end:
            return ()
        is_own = at >= begin
        if at > self._position:
            return (leaf,)
        if has_loop((leaf,)):
            results = carried_by(self._kernel, leaf)
            temporaries = [self._temporary(at, var) for var in results]
            return (leaf, *saved(results, temporaries)) if is_own else restored(results, temporaries)

        def kept(statement: ir.Statement) -> ir.Block:
            if not (isinstance(statement, ir.Load | ir.Atomic) and self._is_kept(statement)):
                return (statement,)
            place = self._temporary(at, statement.var).place
            return (statement, ir.Store(place, statement.var)) if is_own else (ir.Load(statement.var, place),)

        block = rewrite((leaf,), kept)
        if is_own:
            return block
        quiet = without_effects(self._kernel, block, lambda var: ir.Let(var, var))
        return rewrite_expressions(quiet, lambda expr: substitute(expr, self._unknown))


def parallelize(nest: Nest, name: str, loop_name: str) -> Nest:
    """Makes an axis of a loop with independent iterations, which is all that its stage does."""
    nest = movable(nest, name)
    kernel, stage = nest.kernel, unannotated(nest.stage(name))
    position, loop = find_loop(stage.body, loop_name)
    if reason := Iterations(kernel, stage.body, loop).why_ordered():
        raise Refused(reason)
    rest = in_place_of(stage.body, position, ())
    if writes_in(rest) or has_effect(kernel, rest) or has_loop(rest) or loaded(kernel, rest) & written(kernel, (loop,)):
        raise Refused(f"its stage does more than run loop {loop_name}")
    (begin, end), is_exact = Affine(kernel, stage.body).hull(loop, stage.axes)
    axis = Axis(loop.var, begin, end, (begin, end))
    # The guards around the loop still hold their checks, even where it has no iteration.
    if any(map(is_suspicion, walk(rest))):
        raise Refused(f"its stage has checks outside loop {loop_name}")
    body = loop.body if is_exact else (ir.If(in_range(loop), loop.body),)
    inner = Stage(name, (*stage.axes, axis), simplify_block(in_place_of(stage.body, position, body)))
    nest = nest.replaced(stage, Loop((axis,), (inner,)))
    parent = nest.around(name)[-2]
    return nest.replaced(parent, merged_inwards(parent))


def in_range(loop: ir.For) -> ir.Expr:
    return build.op("and", build.op("ge", loop.var, loop.begin), build.op("lt", loop.var, loop.end))


def compute_root(nest: Nest, name: str) -> Nest:
    """Gives a stage, with any inner loop around it, a phase of its own. Its temporaries then span the whole launch."""
    nest = movable(nest, name)
    phase, *inner = nest.around(name)
    own: Node = inner[0] if inner else nest.stage(name)
    at = next(at for at, child in enumerate(phase.children) if child is own)
    groups = [group for group in (phase.children[:at], (own,), phase.children[at + 1 :]) if group]
    if len(groups) == 1 or phase.tiles:
        raise Refused(f"stage {name} is alone in its phase, or that is already tiled")
    # A phase ends by adding its share of a binned sum to the element, which rounds.
    bodies = (tuple(each for stage in stages_in(*group) for each in stage.body) for group in groups)
    sums = [own.terms for body in bodies for own in binned_sums_in(nest.kernel, body)]
    if twice := [memory for memory in sums if sums.count(memory) > 1]:
        raise Refused(f"another stage adds to {twice[0].name} too")
    phases = [phase_of(phase.axes, group) for group in groups]
    for new in phases:
        _require_fresh_starts(new)
    return nest.replaced(phase, *phases)


def _require_fresh_starts(phase: Loop) -> None:
    """A stage runs again for each tile of an axis that it lacks, and so must not update what an earlier phase left."""
    stored: set[Temporary] = set()
    for stage in stages_in(phase):
        updated = {*stage.temporaries(ir.Load)} & {*stage.temporaries(ir.Store)}
        if updated - stored and not {*phase.axes} <= {*stage.axes}:
            raise Refused(f"stage {stage.name} would be repeated without its start")
        stored.update(stage.temporaries(ir.Store))


def phase_of(axes: Sequence[Axis], children: Sequence[Node]) -> Loop:
    used = {axis for stage in stages_in(*children) for axis in stage.axes}
    return merged_inwards(Loop(tuple(axis for axis in axes if axis in used), tuple(children)))
