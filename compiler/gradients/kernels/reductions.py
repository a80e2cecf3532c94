"""Gives each `reduce` that is no sum the derivative of one, as `folds` does for folds.

| The operator | Launches ahead find | Then |
|---|---|---|
| `min`, `max` | The result, and the first update that equals it | That update alone is added, or the old value stays |
| `*` | The product of the factors that are not zero, and a count of zeros | Each factor is weighted with the others |
| A function | Each work-item's value, and those of ever longer runs | The runs are stages like any other |
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.folds import others, unless_zero
from krn.compiler.gradients.kernels.lowering import Combination
from krn.compiler.gradients.kernels.model import Range, Stage, box_of, moved
from krn.compiler.gradients.kernels.plans import Plan, elementwise, replayed
from krn.compiler.traverse import MemoryAccess, accesses_in, clone, rewrite, walk
from krn.compiler.writer import Writer
from krn.dsl.types import BOOL, I64, Scalar

_RUN, _LEVELS = 128, 3
_Update = Callable[[Writer, ir.Place, ir.Expr], object]  # for an update's place and term


def as_sums(plan: Plan, stage: Stage) -> list[Stage]:
    """Stages that scale the old values, and then the stage itself. They give the derivatives, but not the values."""
    updates = (own for own in accesses_in(stage.body) if isinstance(own, ir.Reduce))
    found = {own.place.memory.name: own for own in updates if own.op != "add" and own.value.type.is_float}
    stages = list[Stage]()
    for update in found.values():
        if update.place.memory.space == ir.Space.BUFFER:
            reduction = _Reduction(plan, stage, replace(update.place.memory, borders=()), update.value.type)
            scaling, stage = reduction.of_product() if update.op == "mul" else reduction.of_extreme(update.op)
            stages.append(scaling)
    return [*stages, stage]


def _item(domain: Sequence[Range]) -> tuple[ir.Expr, ir.Expr]:
    """A work-item's number in the box around the domain, and their count."""
    box = box_of(domain)
    lengths = [own.length for own in box]
    return build.row_major([build.sub(own.var, own.begin) for own in box], lengths), build.product(lengths)


class _Reduction:
    def __init__(self, plan: Plan, stage: Stage, memory: ir.Memory, type_: Scalar) -> None:
        self.plan, self.stage, self.memory, self.type = plan, stage, memory, type_
        self.opening: ir.Block = ()

    def temporary(self, name: str, type_: Scalar) -> ir.Memory:
        return self.plan.temporary(name, type_, self.memory.extents)

    def in_place_of(self, statement: ir.Statement, update: _Update) -> ir.Block | None:
        if not isinstance(statement, ir.Reduce) or statement.place.memory.name != self.memory.name:
            return None
        update(out := Writer(), statement.place, out.named("term", statement.value))
        return out.draft.block

    def replay(self, update: _Update) -> None:
        body = replayed(self.stage.body, lambda access: self.in_place_of(access, update) or ())
        self.plan.steps.append(replace(self.stage, body=(*self.opening, *body)))

    def rewritten(self, update: _Update) -> Stage:
        body = rewrite(self.stage.body, lambda statement: self.in_place_of(statement, update) or (statement,))
        return replace(self.stage, body=(*self.opening, *body))

    def of_old(self, update: _Update) -> Stage:
        return elementwise(
            self.plan.name,
            self.memory,
            lambda out, place, own: update(out, place, build.widened(out.load("old", own, place))),
        )

    def of_product(self) -> tuple[Stage, Stage]:
        product, zeros = self.temporary("product", self.type), self.temporary("zeros", I64)

        def parts(place: ir.Place, factor: ir.Expr) -> list[tuple[str, ir.Place, ir.Expr]]:
            is_zero = build.cast(build.op("eq", factor, 0), I64)
            return [("mul", moved(place, product), unless_zero(factor)), ("add", moved(place, zeros), is_zero)]

        def weighted(out: Writer, place: ir.Place, factor: ir.Expr) -> ir.Expr:
            rest, count = (
                out.load("product", self.type, moved(place, product)),
                out.load("zeros", I64, moved(place, zeros)),
            )
            return build.mul(others(factor, rest, count), factor)

        self.plan.steps.append(self.of_old(lambda out, *old: out.emit(*(ir.Store(*own[1:]) for own in parts(*old)))))
        self.replay(lambda out, *update: out.emit(*(ir.Reduce(*own) for own in parts(*update))))
        element = self.memory.element
        assert isinstance(element, Scalar)
        return (
            self.of_old(
                lambda out, place, old: out.emit(ir.Store(place, build.cast(weighted(out, place, old), element)))
            ),
            self.rewritten(lambda out, place, term: out.emit(ir.Reduce("add", place, weighted(out, place, term)))),
        )

    def of_extreme(self, op: str) -> tuple[Stage, Stage]:
        """Updates have keys from 1 up, by work-item and then in their own order. The old value has 0."""
        best, first = self.temporary("best", self.type), self.temporary("first", I64)
        (item, items), key = _item(self.stage.domain), ir.Var("key", I64, mutable=True)
        updates = [own for own in accesses_in(self.stage.body) if own.place.memory.name == self.memory.name]
        loops = (each for each in walk(self.stage.body) if isinstance(each, ir.For))
        repeats = any(own.place.memory.name == self.memory.name for loop in loops for own in accesses_in(loop.body))
        spacing = build.op("div", 1 << 62, build.op("max", items, 1)) if repeats else build.const(len(updates))

        def is_best(out: Writer, place: ir.Place, term: ir.Expr) -> ir.Expr:
            return build.op("eq", term, out.load("best", self.type, moved(place, best)))

        def start(out: Writer, place: ir.Place, old: ir.Expr) -> None:
            out.emit(ir.Store(moved(place, first), build.select(is_best(out, place, old), 0, I64.highest)))

        def claim(out: Writer, place: ir.Place, term: ir.Expr) -> None:
            out.emit(ir.Assign(key, build.add(key, 1)))
            out.emit(ir.Reduce("min", moved(place, first), build.select(is_best(out, place, term), key, I64.highest)))

        def drop(out: Writer, place: ir.Place, _: ir.Expr) -> None:
            winner, element = out.load("first", I64, moved(place, first)), self.memory.element
            assert isinstance(element, Scalar)
            with out.when(build.op("and", build.op("ne", winner, 0), build.op("ne", winner, I64.highest))):
                out.emit(ir.Store(place, build.const(0, element)))

        def add(out: Writer, place: ir.Place, term: ir.Expr) -> None:
            out.emit(ir.Assign(key, build.add(key, 1)))
            with out.when(build.op("eq", out.load("first", I64, moved(place, first)), key)):
                out.emit(ir.Reduce("add", place, term))

        self.plan.steps.append(self.of_old(lambda out, place, old: out.emit(ir.Store(moved(place, best), old))))
        self.replay(lambda out, place, term: out.emit(ir.Reduce(op, moved(place, best), term)))
        self.plan.steps.append(self.of_old(start))
        self.opening = (ir.Let(key, build.mul(item, spacing)),)
        self.replay(claim)
        return self.of_old(drop), self.rewritten(add)


class Runs:
    """The stages of a `reduce` with a function. Each combines runs of the values that the one before has stored."""

    def __init__(self, plan: Plan, combination: Combination, domain: Sequence[Range]) -> None:
        self.plan, self.accumulator, self.has_value = plan, combination.accumulator, combination.has_value
        self.memory = self.accumulator.places[0].memory
        self.item, count = _item(domain)
        self.levels = list[tuple[ir.Memory, ir.Memory]]()  # the values, and which of them are there
        for _ in range(_LEVELS + 1):
            kinds = (f"{self.memory.name}_runs", self.memory.element), ("filled", BOOL)
            values, filled = (plan.temporary(name, element, (count,)) for name, element in kinds)
            self.levels.append((values, filled))
            count = build.op("div", build.add(count, _RUN - 1), _RUN)

    def around(self, body: ir.Block, level: int = 0, index: ir.Expr | None = None) -> ir.Block:
        """Starts the totals, and stores them."""
        own, (values, filled), at = self.accumulator, self.levels[level], (self.item if index is None else index,)
        starts = (*map(ir.Let, own.totals, own.identity), ir.Let(self.has_value, ir.FALSE))
        stores = (
            ir.Store(ir.Place(values, at, place.path), total)
            for place, total in zip(own.places, own.totals, strict=True)
        )
        return (*starts, *body, *stores, ir.Store(ir.Place(filled, at), self.has_value))

    def loop(self, level: int, begin: ir.Expr, end: ir.Expr) -> ir.For:
        own, (values, filled), out, at = self.accumulator, self.levels[level], Writer(), ir.Var("k", I64)
        with out.when(out.load("filled", BOOL, ir.Place(filled, (at,)))):
            out.emit(
                *(ir.Load(var, ir.Place(values, (at,), p.path)) for var, p in zip(own.others, own.places, strict=True))
            )
            out.emit(ir.If(self.has_value, own.merge, tuple(map(ir.Assign, own.totals, own.others))))
            out.emit(ir.Assign(self.has_value, ir.TRUE))
        return ir.For(at, begin, end, out.draft.block)

    def stages(self) -> list[Stage]:
        stages, own = list[Stage](), self.accumulator
        counts = [values.extents[0] for values, _ in self.levels]
        for level in range(_LEVELS):
            run = ir.Var("run", I64)
            begin = build.mul(run, _RUN)
            loop = self.loop(level, begin, build.op("min", build.add(begin, _RUN), counts[level]))
            domain = (Range(run, build.ZERO, counts[level + 1]),)
            stages.append(Stage(self.plan.name, domain, clone(self.around((loop,), level + 1, run))))
        old = [replace(total, mutable=False) for total in own.totals]
        starts: ir.Block = (
            *map(ir.Load, old, own.places),
            *map(ir.Let, own.totals, old),
            ir.Let(self.has_value, ir.TRUE),
        )
        body: ir.Block = (*starts, self.loop(_LEVELS, build.ZERO, counts[-1]), *map(ir.Store, own.places, own.totals))
        return [*stages, Stage(self.plan.name, (), clone(body))]

    def values_of(self, stage: Stage) -> Stage:
        """The part of a stage that stores these levels."""
        names = {memory.name for level in self.levels for memory in level}

        def kept(access: MemoryAccess) -> ir.Block:
            return (access,) if access.place.memory.name in names else ()

        return replace(stage, body=replayed(stage.body, kept))
