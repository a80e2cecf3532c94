"""Forward mode for a stage: a tangent beside each active value, and no store but to tangents."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.activity import Activity
from krn.compiler.gradients.kernels.checkpoints import scalar_of
from krn.compiler.gradients.kernels.model import is_private, moved
from krn.compiler.gradients.kernels.slopes import LINEARISED, Derivative, flowing, plus, slope
from krn.compiler.traverse import map_blocks, variables_in
from krn.compiler.writer import Writer


def tangents(activity: Activity, memories: Mapping[str, ir.Memory], scalars: Mapping[ir.Var, ir.Var]) -> ir.Block:
    """`memories` and `scalars` have the tangents of the parameters and temporaries."""
    return _Tangents(activity, memories, scalars).block(activity.flow.stage.body)


class _Tangents:
    def __init__(self, activity: Activity, memories: Mapping[str, ir.Memory], scalars: Mapping[ir.Var, ir.Var]) -> None:
        self.out, self.activity, self.memories, self.tracked = Writer(), activity, memories, activity.tracked
        self.variables: dict[ir.Var, ir.Expr] = {var: build.widened(own) for var, own in scalars.items()}
        self.shadows: dict[ir.Memory, ir.Memory] = {}
        self.totals = set[ir.Var]()  # of folds, whose updates must stay whole
        self.named = partial(self.out.named, "t")

    def block(self, block: ir.Block) -> ir.Block:
        with self.out.into() as draft:
            for statement in block:
                self.statement(statement)
        return draft.block

    def statement(self, statement: ir.Statement) -> None:
        out = self.out
        match statement:
            case ir.Let(var, value) | ir.Assign(var, value) if self.activity.holds(var):
                value, tangent = self.dual(value)
                if isinstance(statement, ir.Let):
                    self.variables[var] = ir.Var(f"d_{var.name}", var.type.computed_in, var.mutable)
                own = self.variables[var]
                assert isinstance(own, ir.Var)
                out.emit(type(statement)(own, tangent), type(statement)(var, value))
            case ir.Allocate(array) if self.activity.holds(array):
                self.shadows[array] = replace(array, name=f"d_{array.name}", element=scalar_of(array).computed_in)
                out.emit(statement, ir.Allocate(self.shadows[array]))
            case ir.Load():
                self.load(statement)
            case ir.Store() | ir.Reduce():
                self.write(statement)
            case ir.For(fold=ir.Fold(op, totals) as fold) if active := list(filter(self.activity.holds, totals)):
                self.totals.update(totals)
                added = (own for total in active if isinstance(own := self.variables[total], ir.Var))
                marked = replace(statement, fold=replace(fold, totals=(*totals, *added)) if op == "add" else None)
                out.emit(map_blocks(marked, self.block))
            case ir.Atomic() | ir.Barrier() | ir.Collective():
                pass
            case _:
                out.emit(map_blocks(statement, self.block))

    def load(self, load: ir.Load) -> None:
        out, var, place = self.out, load.var, load.place
        if place.memory.space == ir.Space.LOCAL:
            return
        out.emit(load)
        if shadow := self.shadows.get(place.memory):
            self.variables[var] = out.load(f"d_{var.name}", scalar_of(shadow), replace(place, memory=shadow))
        elif not is_private(place.memory) and self.activity.is_source(load):
            own = out.load(f"d_{var.name}", var.type, moved(place, self.memories[place.memory.name]))
            self.variables[var] = self.named(build.widened(own))

    def write(self, write: ir.Store | ir.Reduce) -> None:
        out, place = self.out, write.place
        if shadow := self.shadows.get(place.memory):
            value, tangent = self.dual(write.value)
            out.emit(ir.Store(replace(place, memory=shadow), tangent), ir.Store(place, value))
        elif is_private(place.memory):
            out.emit(write)
        elif place.memory.space == ir.Space.BUFFER and place.memory.name in self.tracked:
            own = moved(place, self.memories[place.memory.name])
            if type(write) is ir.Store:
                out.emit(ir.Store(own, build.cast(self.dual(write.value)[1], write.value.type)))
            elif self.activity.reaches(write.value):
                out.emit(ir.Reduce("add", own, self.dual(write.value)[1]))

    def dual(self, expr: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        value, tangent = self.derived(expr)
        return value, tangent.value if tangent else build.const(0, expr.type.computed_in)

    def derived(self, expr: ir.Expr) -> tuple[ir.Expr, Derivative | None]:
        if not self.activity.reaches(expr):
            return expr, None
        if not isinstance(expr, ir.Op):
            return expr, Derivative(own) if isinstance(expr, ir.Var) and (own := self.variables.get(expr)) else None
        pairs = [self.derived(arg) if at in flowing(expr) else (arg, None) for at, arg in enumerate(expr.args)]
        is_update = not self.totals.isdisjoint(variables_in(expr))
        args = tuple(
            arg if is_update and not self.totals.isdisjoint(variables_in(arg)) else self.named(arg) for arg, _ in pairs
        )
        node = ir.Op(expr.name, args, expr.type)
        result = args[0] if expr.name == LINEARISED else node if is_update else self.named(node)
        total = None
        for at in reversed(flowing(expr)) if expr.name == "fma" else flowing(expr):
            if given := pairs[at][1]:
                total = plus(total, slope(node, at, result, self.named).of(given, expr.type, self.named))
        return result, total and Derivative(total.value if is_update else self.out.bounded(total.value))
