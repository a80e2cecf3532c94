"""Reverse mode for one work-item's statements, whatever their control flow.

A block runs forward with a name for every value, and then backward. A branch or a loop in it first runs whole, and on
the way back is run again from the values that it started with. So nothing is taped, and what no slope needs is dead
code.

| A loop | Goes back |
|---|---|
| Only adds to its totals | In its own order, with no checkpoints |
| Any other | From the last turn, with `checkpoints` of the state that its slopes need |
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol, TypeAlias

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.activity import Activity
from krn.compiler.gradients.kernels.checkpoints import Checkpoints, copy_array, each_index, scalar_of
from krn.compiler.gradients.kernels.model import carried_by, guard_of, is_private, outer_arrays
from krn.compiler.gradients.kernels.plans import replayed
from krn.compiler.gradients.kernels.slopes import LINEARISED, Derivative, flowing, plain, plus, slope
from krn.compiler.passes.dead_code import remove_dead_code
from krn.compiler.traverse import (
    MemoryAccess,
    accesses_in,
    clone,
    map_place,
    rewrite,
    rewrite_expressions,
    substitute,
    used_in,
    walk,
)
from krn.compiler.writer import Writer
from krn.dsl.types import I64

Cotangents: TypeAlias = dict[ir.Var, Derivative]
_Back: TypeAlias = Callable[[Cotangents], None]


class Buffers(Protocol):
    """What the way back does with parameters and temporaries. A place has the indices of the moment."""

    def is_tracked(self, write: MemoryAccess) -> bool: ...

    def is_ordered(self, access: MemoryAccess) -> bool:
        """Whether its adjoint must keep its place among the others."""

    def take(self, out: Writer, write: ir.Store | ir.Reduce, place: ir.Place) -> Derivative: ...

    def give(self, out: Writer, load: ir.Load, place: ir.Place, cotangent: ir.Expr) -> None: ...


@dataclass
class _State:
    """Where the values of the source's variables and arrays are now."""

    values: dict[ir.Var, ir.Expr] = field(default_factory=dict)
    arrays: dict[ir.Memory, ir.Memory] = field(default_factory=dict)

    def copy(self) -> _State:
        return _State(dict(self.values), dict(self.arrays))

    def of(self, expr: ir.Expr) -> ir.Expr:
        return substitute(plain(expr), self.values)

    def place(self, place: ir.Place) -> ir.Place:
        return replace(map_place(place, self.of), memory=self.arrays.get(place.memory, place.memory))

    def running(self, block: ir.Block, variables: dict[ir.Var, ir.Var]) -> ir.Block:
        """A copy that computes only values, and assigns those variables in the place of the source's."""

        def relocated(own: ir.Statement) -> ir.Block:
            if isinstance(own, MemoryAccess) and own.place.memory in self.arrays:
                return (replace(own, place=replace(own.place, memory=self.arrays[own.place.memory])),)
            return (own,)

        return rewrite(clone(rewrite_expressions(replayed(block), plain), self.values | variables), relocated)


def transposed(out: Writer, body: ir.Block, activity: Activity, buffers: Buffers) -> Cotangents:
    """Gives the cotangents of the kernel's scalars."""
    return _Sweep(out, activity, buffers).block(body, _State(), {})


def _unused_branches(block: ir.Block) -> set[int]:
    """The places of those whose results nothing later in it reads. To run each of a chain would take quadratic code."""
    found, later = set[int](), set[object]()
    for at, statement in reversed(list(enumerate(block))):
        own = (statement,)
        if isinstance(statement, ir.If) and later.isdisjoint((*carried_by(own), *outer_arrays(own, ir.Store))):
            found.add(at)
        later.update(used_in(own), outer_arrays(own))
    return found


class _Sweep:
    def __init__(self, out: Writer, activity: Activity, buffers: Buffers) -> None:
        self.out, self.activity, self.buffers = out, activity, buffers
        self.active = {own for own in activity.flow.primal.scalars if activity.holds(own)}  # among the new names
        self.held = set[ir.Memory]()  # the arrays that the way back needs as they are
        self.shadows: dict[ir.Memory, ir.Memory] = {}  # the cotangents of the source's arrays
        self.named = partial(out.named, "t")

    def block(self, block: ir.Block, state: _State, seeds: Cotangents, is_turn: bool = False) -> Cotangents:
        """From the cotangents of outer variables at its end, to those of the values that it started from.

        Only a loop's turn leaves the state with all its values.
        """
        trail, found = list[_Back](), Cotangents()
        unused = set() if is_turn else _unused_branches(block)
        for at, statement in enumerate(block):
            if isinstance(statement, ir.If | ir.For):
                self.compound(statement, state, trail, must_run=at not in unused)
            else:
                self.forward(statement, state, trail)
        for var, seed in seeds.items():
            self.add(found, state.values[var], seed)
        for back in reversed(trail):
            back(found)
        return found

    def add(self, found: Cotangents, value: ir.Expr, cotangent: Derivative) -> None:
        if isinstance(value, ir.Var) and value in self.active:
            total = plus(found.get(value), cotangent)
            found[value] = total._replace(value=self.out.bounded(total.value))

    def pop(self, found: Cotangents, var: ir.Expr) -> Derivative | None:
        own = found.pop(var, None) if isinstance(var, ir.Var) else None
        return own and own._replace(value=self.named(own.value))

    def fresh(self, var: ir.Var) -> ir.Var:
        new = replace(var, mutable=False)
        self.active |= {new} if self.activity.holds(var) else set()
        return new

    def forward(self, statement: ir.Statement, state: _State, trail: list[_Back]) -> None:
        match statement:
            case ir.Let(var, value) | ir.Assign(var, value):
                is_active = self.activity.holds(var)
                state.values[var] = (
                    self.atom(value, state, trail) if is_active else self.out.named(var.name, state.of(value))
                )
            case ir.Allocate(array):
                self.allocate(array, state)
            case ir.Load() if statement.place.memory.space != ir.Space.LOCAL:
                self.load(statement, state, trail)
            case ir.Store() if is_private(statement.place.memory):
                self.store(statement, state, trail)
            case ir.Store() | ir.Reduce() if self.buffers.is_tracked(statement):
                value, place = self.atom(statement.value, state, trail), state.place(statement.place)
                trail.append(lambda found: self.add(found, value, self.buffers.take(self.out, statement, place)))
            case ir.Line():
                self.out.emit(statement)

    def atom(self, expr: ir.Expr, state: _State, trail: list[_Back]) -> ir.Expr:
        if not isinstance(expr, ir.Op) or not self.activity.reaches(expr):
            return self.named(state.of(expr))
        positions = flowing(expr)
        args = tuple(
            self.atom(arg, state, trail) if at in positions else self.named(state.of(arg))
            for at, arg in enumerate(expr.args)
        )
        node = ir.Op(expr.name, args, expr.type)
        result = self.out.let("t", args[0] if expr.name == LINEARISED else node)
        self.active.add(result)

        def back(found: Cotangents) -> None:
            if cotangent := self.pop(found, result):
                for at in (at for at in positions if args[at] in self.active):
                    self.add(
                        found, args[at], slope(node, at, result, self.named).of(cotangent, args[at].type, self.named)
                    )

        trail.append(back)
        return result

    def allocate(self, array: ir.Memory, state: _State) -> None:
        out, state.arrays[array] = self.out, replace(array)
        out.emit(ir.Allocate(state.arrays[array]))
        if self.activity.holds(array):
            self.shadows[array] = shadow = replace(array, name=f"d_{array.name}", element=scalar_of(array).computed_in)
            out.emit(ir.Allocate(shadow))
            with each_index(out, shadow) as at:
                out.emit(ir.Store(ir.Place(shadow, at), build.const(0, scalar_of(shadow))))

    def make_writable(self, array: ir.Memory, state: _State) -> None:
        if (old := state.arrays[array]) in self.held:
            state.arrays[array] = new = replace(old)
            self.out.emit(ir.Allocate(new))
            copy_array(self.out, old, new)

    def load(self, load: ir.Load, state: _State, trail: list[_Back]) -> None:
        out, var, place = self.out, self.fresh(load.var), state.place(load.place)
        out.emit(ir.Load(var, place))
        state.values[load.var] = var

        def back(found: Cotangents) -> None:
            cotangent = self.pop(found, var)
            if cotangent and (shadow := self.shadows.get(load.place.memory)):
                own = replace(place, memory=shadow)
                out.emit(ir.Store(own, build.add(out.load("old", scalar_of(shadow), own), cotangent.value)))
            elif cotangent and not is_private(place.memory) and self.activity.is_source(load):
                self.buffers.give(out, load, place, cotangent.value)

        trail.append(back)

    def store(self, store: ir.Store, state: _State, trail: list[_Back]) -> None:
        out, shadow = self.out, self.shadows.get(store.place.memory)
        value = self.atom(store.value, state, trail) if shadow else state.of(store.value)
        self.make_writable(store.place.memory, state)
        out.emit(ir.Store(place := state.place(store.place), value))

        def back(found: Cotangents) -> None:
            assert shadow
            own, type_ = replace(place, memory=shadow), scalar_of(shadow)
            self.add(found, value, Derivative(out.load(shadow.name, type_, own), is_gated=True))
            out.emit(ir.Store(own, build.const(0, type_)))

        trail += [back] * bool(shadow)

    def matters(self, statement: ir.Statement) -> bool:
        for own in walk((statement,)):
            if isinstance(own, ir.Assign) and self.activity.holds(own.var):
                return True
            if isinstance(own, ir.Store | ir.Reduce) and (
                own.place.memory in self.shadows or self.buffers.is_tracked(own)
            ):
                return True
        return False

    def compound(self, statement: ir.If | ir.For, state: _State, trail: list[_Back], must_run: bool) -> None:
        out, block = self.out, (statement,)
        before = state.copy() if self.matters(statement) else None
        self.held.update(state.arrays[own] for own in (outer_arrays(block) if before else ()))
        for array in outer_arrays(block, ir.Store):
            self.make_writable(array, state)
        copies = {var: out.let(var.name, state.values[var], mutable=True) for var in carried_by(block)}
        turns, counted = None, statement
        if isinstance(statement, ir.For) and (guard := guard_of(statement)):
            turns = out.let("turns", build.ZERO, mutable=True)
            counted = replace(
                statement, body=(replace(guard, then=(*guard.then, ir.Assign(turns, build.add(turns, 1)))),)
            )
        out.emit(*state.running((counted,), copies) if must_run else ())
        results = {var: self.fresh(var) for var in copies}
        out.emit(*map(ir.Let, results.values(), copies.values()))
        state.values |= results

        def back(found: Cotangents) -> None:
            assert before
            seeds = {var: own for var, result in results.items() if (own := self.pop(found, result))}
            if isinstance(statement, ir.If):
                self.branch(statement, before, seeds, found)
            else:
                _Loop(self, statement, before, seeds).emit(found, turns)

        trail += [back] * bool(before)

    def branch(self, branch: ir.If, before: _State, seeds: Cotangents, found: Cotangents) -> None:
        out, arms, results = self.out, [], list[Cotangents]()
        for block in (branch.then, branch.otherwise):
            with out.into() as arm:
                results.append(self.block(block, before.copy(), seeds))
            arms.append(arm)
        totals = Cotangents()
        for var in results[0] | results[1]:
            if (first := results[0].get(var)) in seeds.values() and first and first == results[1].get(var):
                totals[var] = first
                continue
            total = out.let(f"d_{var.name}", build.const(0, var.type.computed_in), mutable=True)
            totals[var] = Derivative(total, is_gated=True)
            for arm, result in zip(arms, results, strict=True):
                arm.items += [ir.Assign(total, result[var].value)] if var in result else []
        out.emit(ir.If(before.of(branch.condition), arms[0].block, arms[1].block))
        for var, own in totals.items():
            self.add(found, var, own)


class _Loop:
    """The way back through one turn is written first, in terms of a state and of cotangents that are defined later."""

    def __init__(self, sweep: _Sweep, loop: ir.For, before: _State, seeds: Cotangents) -> None:
        self.sweep, self.out, self.loop, self.before, self.seeds = sweep, sweep.out, loop, before, seeds
        self.guard = guard_of(loop)
        self.body = self.guard.then if self.guard else loop.body
        self.begin, self.end = before.of(loop.begin), before.of(loop.end)
        self.counter = replace(loop.var)
        self.starts = {var: sweep.fresh(var) for var in carried_by(self.body)}
        self.arrays = {array: replace(array) for array in outer_arrays(self.body, ir.Store)}
        self.given = {
            var: ir.Var(f"d_{var.name}", var.type.computed_in) for var in self.starts if sweep.activity.holds(var)
        }
        self.after = _State(before.values | self.starts | {loop.var: self.counter}, before.arrays | self.arrays)
        sweep.held.update(self.arrays.values())
        with self.out.into() as self.turn:
            self.found = sweep.block(
                self.body, self.after, {var: Derivative(own, True) for var, own in self.given.items()}, is_turn=True
            )

    def emit(self, found: Cotangents, turns: ir.Var | None) -> None:
        out, sweep = self.out, self.sweep
        passed = {var: self.found.pop(self.starts[var], None) for var in self.given}
        totals = {
            var: out.let(f"d_{var.name}", build.const(0, var.type.computed_in), mutable=True) for var in self.found
        }
        for var, total in totals.items():
            self.turn.items.append(ir.Assign(total, plus(Derivative(total), self.found[var]).value))
        last = {
            var: self.seeds[var].value if var in self.seeds else build.const(0, own.type)
            for var, own in self.given.items()
        }
        is_ordered = any(
            (own.place.memory in sweep.shadows and own.place.memory in self.arrays) or sweep.buffers.is_ordered(own)
            for own in accesses_in(self.body)
        )
        if not is_ordered and all(own and own.value is self.given[var] for var, own in passed.items()):
            out.emit(*map(ir.Let, self.given.values(), last.values()))
            self.in_its_own_order(tuple(totals.values()))
            first = {var: own for var, own in self.seeds.items() if var in self.given}
        else:
            running = {var: out.let(own.name, last[var], mutable=True) for var, own in self.given.items()}
            self.turn.items[:0] = map(ir.Let, self.given.values(), running.values())
            for var, own in passed.items():
                self.turn.items.append(ir.Assign(running[var], own.value if own else build.const(0, running[var].type)))
            self.from_the_last(turns)
            first = {var: Derivative(own, is_gated=True) for var, own in running.items()}
        for var, total in totals.items():
            sweep.add(found, var, Derivative(total, is_gated=True))
        for var, cotangent in first.items():
            sweep.add(found, self.before.values[var], cotangent)

    def in_its_own_order(self, totals: tuple[ir.Var, ...]) -> None:
        out, turn = self.out, remove_dead_code(self.turn.block)
        if not self.guard and used_in(turn).isdisjoint(self.starts.values()) and not outer_arrays(turn):
            is_fold = bool(totals) and all(isinstance(own, ir.Load) for own in accesses_in(turn))
            out.emit(ir.For(self.counter, self.begin, self.end, turn, ir.Fold("add", totals) if is_fold else None))
            return
        state = {var: out.let(var.name, self.before.values[var], mutable=True) for var in self.starts}
        for array, own in self.arrays.items():
            out.emit(ir.Allocate(own))
            copy_array(out, self.before.arrays[array], own)
        with out.into() as body:
            out.emit(*map(ir.Let, self.starts.values(), state.values()), *self.turn.block)
            out.emit(*(ir.Assign(own, self.after.values[var]) for var, own in state.items()))
            for array, own in self.arrays.items():
                copy_array(out, self.after.arrays[array], own)
        block = body.block
        if self.guard:
            block = (ir.If(substitute(plain(self.guard.condition), self.before.values | state), block),)
        out.emit(ir.For(self.counter, self.begin, self.end, block))

    def from_the_last(self, counted: ir.Var | None) -> None:
        out, before, back = self.out, self.before, ir.Var("back", I64)
        turns = build.sub(self.end, self.begin) if counted is None else counted
        state = {var: replace(var, mutable=True) for var in self.starts}
        checkpoints = Checkpoints(
            out,
            turns,
            {own: before.values[var] for var, own in state.items()},
            {own: before.arrays[array] for array, own in self.arrays.items()},
        )

        def advance(turn: ir.Expr) -> ir.Block:
            position = ir.Var(self.loop.var.name, I64)
            now = _State(before.values | {self.loop.var: position}, before.arrays | self.arrays)
            return ir.Let(position, build.add(self.begin, turn)), *now.running(self.body, state)

        with out.into() as body:
            wanted = out.let("turn", build.sub(build.sub(turns, 1), back))
            checkpoints.restore(wanted, advance)
            out.emit(
                ir.Let(self.counter, build.add(self.begin, wanted)), *map(ir.Let, self.starts.values(), state.values())
            )
            out.emit(*self.turn.block)
        out.emit(ir.For(back, build.ZERO, turns, body.block))
