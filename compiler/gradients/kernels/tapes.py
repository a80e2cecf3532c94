"""Records the values that a work-item cannot compute again by itself, so that all else is a function of old contents.

Those are its loads of what the launch may have stored, and what a group shares. One launch runs the kernel on copies of
the parts that it writes to. It writes each such value to a tape of its own, with a slot for each turn of the loops
around it. Where only data says how many turns there are, an earlier launch counts them. A tape that no derivative loads
is dropped, with its share of those launches.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.aliasing import Aliasing
from krn.compiler.gradients.kernels.model import MAX_AXES, Range, Stage, box_of, extremes, guard_of, is_formula, storage
from krn.compiler.gradients.kernels.parts import Part, index_taken, on_free_axes
from krn.compiler.gradients.kernels.plans import Measure, Plan
from krn.compiler.gradients.kernels.slopes import linearised
from krn.compiler.linear import Definitions, expression
from krn.compiler.traverse import MemoryAccess, accesses_in, map_blocks, rewrite, used_in, walk
from krn.dsl.types import BOOL, I64

_Recorded = ir.Load | ir.Collective


def taped(plan: Plan, stage: Stage, scalars: Sequence[ir.Var], overwritten: Collection[str]) -> Stage:
    """Adds the launches that record. In the result, the statements that they stand for give only derivatives."""
    aliasing = Aliasing(stage.body, scalars)
    recorded = {
        each.var: each
        for each in walk(stage.body)
        if isinstance(each, ir.Collective)
        or (isinstance(each, ir.Load) and (each.place.memory.space == ir.Space.LOCAL or aliasing.follows_a_write(each)))
    }
    return _Recorder(plan, stage, scalars, recorded, overwritten).taped() if recorded else stage


class _Recorder:
    def __init__(
        self,
        plan: Plan,
        stage: Stage,
        scalars: Sequence[ir.Var],
        recorded: dict[ir.Var, _Recorded],
        overwritten: Collection[str],
    ) -> None:
        self.plan, self.stage, self.scalars = plan, stage, scalars
        self.recorded, self.overwritten = recorded, overwritten
        self.definitions = Definitions(stage.body, scalars)
        box = box_of(stage.domain)
        self.item, self.items = [build.sub(own.var, own.begin) for own in box], [own.length for own in box]
        if len(box) == MAX_AXES:
            self.item, self.items = [build.row_major(self.item, self.items)], [build.product(self.items)]
        self.places: dict[ir.Var, ir.Place] = {}
        self.measures: dict[ir.Var, tuple[Measure, ir.Expr]] = {}  # for a loop's counter, with the turn's number
        self.body = self.with_tapes(stage.body, list(stage.domain), [])

    def with_tapes(self, block: ir.Block, ranges: list[Range], turns: list[tuple[ir.Expr, ir.Expr]]) -> ir.Block:
        """`turns` has the number and the greatest count of each loop's. A loop's begin gets a name that lasts."""
        result = list[ir.Statement]()
        for statement in block:
            if isinstance(statement, ir.For) and any(
                getattr(each, "var", None) in self.recorded for each in walk(statement.body)
            ):
                result.append(ir.Let(begin := ir.Var("begin", I64), statement.begin))
                turn = build.sub(statement.var, begin)
                own = Range(
                    statement.var, *(expression(self.definitions.form(e)) for e in (statement.begin, statement.end))
                )
                inner = [*turns, (turn, self.count(statement, own, ranges, turn))]
                result.append(replace(statement, body=self.with_tapes(statement.body, [*ranges, own], inner)))
                continue
            if isinstance(statement, _Recorded) and statement.var in self.recorded:
                numbers, counts = [own[0] for own in turns], [own[1] for own in turns]
                if len(turns) + len(self.items) > MAX_AXES:
                    numbers, counts = [build.row_major(numbers, counts)], [build.product(counts)]
                tape = self.plan.temporary("tape", statement.var.type, (*counts, *self.items))
                self.places[statement.var] = ir.Place(tape, (*numbers, *self.item))
            result.append(map_blocks(statement, lambda inner: self.with_tapes(inner, ranges, turns)))
        return tuple(result)

    def count(self, loop: ir.For, own: Range, ranges: list[Range], turn: ir.Expr) -> ir.Expr:
        length = expression(self.definitions.form(build.sub(own.end, own.begin)))
        if not guard_of(loop) and (ends := extremes(length, ranges, self.scalars)):
            return build.op("max", ends[1], 0)
        measure = Measure(ir.Var(self.plan.fresh("turns"), I64), self.plan.temporary("counted", I64, ()))
        self.measures[loop.var] = measure, turn
        return measure.size

    def taped(self) -> Stage:
        def counted(loop: ir.Statement) -> ir.Block:
            if not isinstance(loop, ir.For) or loop.var not in self.measures:
                return (loop,)
            (measure, turn), guard = self.measures[loop.var], guard_of(loop)
            note = ir.Reduce("max", ir.Place(measure.cell, ()), build.add(turn, 1))
            body = (replace(guard, then=(note, *guard.then)),) if guard else (note, *loop.body)
            return (replace(loop, body=body),)

        def written(statement: ir.Statement) -> ir.Block:
            if isinstance(statement, _Recorded | ir.Let) and statement.var in self.places:
                return statement, ir.Store(self.places[statement.var], statement.var)
            return (statement,)

        def read(statement: ir.Statement) -> ir.Block:
            if not isinstance(statement, _Recorded) or (var := statement.var) not in self.places:
                return (statement,)
            live, kept = replace(var), replace(var)
            return (
                replace(statement, var=live),
                ir.Load(kept, self.places[var]),
                ir.Let(var, linearised(kept, [(1.0, live)])),
            )

        if self.measures:
            self.run_on_copies(counted)
            self.plan.steps += [measure for measure, _ in self.measures.values()]
        self.run_on_copies(written)
        return replace(self.stage, body=rewrite(self.body, read))

    def run_on_copies(self, change: Callable[[ir.Statement], ir.Block]) -> None:
        plan, used = self.plan, used_in(self.body)
        loads = (own.place.memory for own in self.recorded.values() if isinstance(own, ir.Load))
        memories = {own.name: replace(own, borders=()) for own in loads if own.space == ir.Space.BUFFER}
        parts = {name: self.written_part(own) for name, own in memories.items()}
        copies = {
            name: plan.temporary(name, own.element, on_free_axes(parts[name], own.extents))
            if name in self.overwritten
            else plan.copy_of(own, parts[name])
            for name, own in memories.items()
        }

        def redirected(statement: ir.Statement) -> ir.Block:
            if isinstance(statement, ir.Atomic) and statement.var in used:  # its result would differ from the launch's
                return ()
            if not isinstance(statement, MemoryAccess) or statement.place.memory.space != ir.Space.BUFFER:
                return (statement,)
            if copy := copies.get(statement.place.memory.name):
                return self.on_copy(statement, copy, parts[statement.place.memory.name])
            return (statement,) if isinstance(statement, ir.Load) else ()

        def unmarked(loop: ir.Statement) -> ir.Block:
            writes = isinstance(loop, ir.For) and not all(isinstance(own, ir.Load) for own in accesses_in(loop.body))
            return (replace(loop, fold=None) if isinstance(loop, ir.For) and writes else loop,)

        plan.steps.append(replace(self.stage, body=rewrite(rewrite(rewrite(self.body, redirected), change), unmarked)))

    def written_part(self, memory: ir.Memory) -> Part:
        places = [
            own.place
            for own in accesses_in(self.body)
            if not isinstance(own, ir.Load) and storage(own.place.memory) == memory.name
        ]
        part = list[ir.Expr | None]()
        for axis in range(len(memory.extents)):
            form, *others = {self.definitions.form(index_taken(own, axis)) for own in places}
            part.append(index if not others and is_formula(index := expression(form), set(self.scalars)) else None)
        return tuple(part)

    def on_copy(self, access: MemoryAccess, copy: ir.Memory, part: Part) -> ir.Block:
        """A load from outside the part sees old contents, so it stays with the buffer."""
        place, form = access.place, self.definitions.form
        memory = replace(copy, borders=on_free_axes(part, place.memory.borders))
        moved = replace(place, memory=memory, indices=on_free_axes(part, place.indices))
        pairs = [(index_taken(place, axis), index) for axis, index in enumerate(part) if index is not None]
        tests = [build.op("eq", own, index) for own, index in pairs if form(own) != form(index)]
        if not tests:
            return (replace(access, place=moved),)
        assert isinstance(access, ir.Load)
        if access.var not in self.recorded:
            return (access,)
        is_inside, new, old = ir.Var("is_inside", BOOL), replace(access.var), replace(access.var)
        return (
            ir.Let(is_inside, build.all_of(tests)),
            ir.Load(new, replace(moved, when=build.op("and", place.when, is_inside))),
            ir.Load(old, place),
            ir.Let(access.var, build.select(is_inside, new, old)),
        )
