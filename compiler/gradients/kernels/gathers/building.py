"""Executes a stage symbolically. What a loop accumulates becomes a fold, and what it writes gets one more variable."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeAlias

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.activity import Activity
from krn.compiler.gradients.kernels.gathers.facts import Facts, extreme, in_range, operands
from krn.compiler.gradients.kernels.gathers.graph import (
    Graph,
    Index,
    Node,
    Source,
    UnsuitedError,
    conjuncts,
    free,
    identity,
)
from krn.compiler.gradients.kernels.model import FOREVER, Range, carried_by, guard_of, storage
from krn.compiler.gradients.kernels.slopes import LINEARISED, flowing
from krn.compiler.lowering.values import scalar_at
from krn.dsl.types import I64

_Values: TypeAlias = dict[ir.Var, ir.Expr]
_MAX_BRANCHES = 200  # their guards take quadratic time
_ACCUMULATING = ("add", "mul", "min", "max", "and", "or", "xor")


@dataclass(frozen=True)
class Context:
    """Where something is evaluated: for all values of the variables in their boxes, where the guards hold."""

    variables: tuple[Index, ...] = ()
    guards: tuple[ir.Expr, ...] = ()  # each is safe to evaluate where those before it hold

    def under(self, *conditions: ir.Expr) -> Context:
        added = (own for condition in conditions for own in conjuncts(condition))
        return Context(self.variables, tuple(dict.fromkeys((*self.guards, *added))))

    def over(self, var: Index, guards: list[ir.Expr]) -> Context:
        return Context((*self.variables, var), self.guards).under(*guards)


@dataclass(frozen=True, eq=False)
class Write:
    context: Context
    place: Node  # a load of it
    value: ir.Expr
    replaces: bool  # or else it adds


class Builder:
    def __init__(self, graph: Graph, activity: Activity, domain: Sequence[Range]) -> None:
        """Raises `UnsuitedError`."""
        self.graph, self.activity, self.aliasing = graph, activity, activity.flow.aliasing
        self.writes = list[Write]()  # to the tracked buffers
        self.sites: dict[str, int] = {}  # one for each buffer
        self._tracked, self._memories = activity.tracked, dict[object, ir.Memory]()
        self._varied: dict[Node, bool] = {}
        self.term, self._branches = cache(self._term), 0
        stage, context, values = activity.flow.stage, Context(), dict[ir.Var, ir.Expr]()
        for var, begin, end in domain:
            first, last = (graph.trust(self.value(own, values)) for own in (begin, end))
            context, values[var], _ = self.enter(var.name, first, last, context, may_shift=True)
        if group := stage.group:
            for (var, begin, _), size, local, number in zip(stage.domain, *group, strict=True):
                offset = self.value(build.sub(var, begin), values)
                values |= {local: graph.op("mod", offset, size), number: graph.op("div", offset, size)}
        self.axes = context.variables
        self.block(stage.body, values, context)

    def is_varied(self, expr: ir.Expr) -> bool:
        if not isinstance(expr, Node):
            return isinstance(expr, ir.Var) and self.activity.holds(expr)
        if expr not in self._varied:
            if expr.name == "load":
                found = expr.data.memory.space != ir.Space.TABLE and self.activity.uses(expr.data.memory.name)
            elif expr.name == "unknown":
                found = expr.data[1]
            else:
                positions = {"fold": range(2, 3), "branch": range(1, 3)}.get(expr.name) or flowing(expr)
                found = expr.type.is_float and any(self.is_varied(expr.args[at]) for at in positions)
            self._varied[expr] = found and expr.type.is_float
        return self._varied[expr]

    def value(self, expr: ir.Expr, values: _Values) -> ir.Expr:
        if not isinstance(expr, ir.Op):
            return values.get(expr, expr) if isinstance(expr, ir.Var) else expr
        args = [self.value(arg, values) for arg in expr.args]
        if expr.name == LINEARISED and not any(map(self.is_varied, (args[0], *args[2::2]))):
            return args[0]
        return self.graph.op(expr.name, *args, type_=expr.type)

    def enter(
        self, name: str, begin: ir.Expr, end: ir.Expr, context: Context, may_shift: bool
    ) -> tuple[Context, ir.Expr, tuple[ir.Expr, ir.Expr]]:
        """The context in a range, its counter's value, and the new variable's bounds. A band counts from its begin."""
        graph = self.graph
        lowers, uppers = list(operands(graph, "max", begin)), list(operands(graph, "min", end))
        widths = ((low, graph.op("sub", high, low)) for low in lowers for high in uppers if not graph.is_fixed(low))
        if may_shift and (band := next((own for own in widths if graph.is_fixed(own[1])), None)):
            var = graph.variable(name, (build.ZERO, band[1]), context.variables)
            value = graph.op("add", band[0], var)
            tests = [*(graph.op("ge", value, own) for own in lowers), *(graph.op("lt", value, own) for own in uppers)]
            return context.over(var, Facts(graph).needed(tests)), value, (build.ZERO, band[1])
        var = graph.variable(name, (extreme(graph, begin, False), extreme(graph, end, True)), context.variables)
        return context.over(var, in_range(graph, var, begin, end)), var, (begin, end)

    def block(self, block: ir.Block, values: _Values, context: Context) -> None:
        for statement in block:
            match statement:
                case ir.Let(var, value) | ir.Assign(var, value):
                    values[var] = self.value(value, values)
                case ir.Load(var, place) if self.is_plain(statement):
                    when = self.value(place.when, values)
                    load = self.load(place, values, context.under(when))
                    values[var] = self.graph.when([when], load)
                case ir.Load(var) | ir.Collective(var):
                    values[var] = self.unknown(var, context)
                case ir.Store() | ir.Reduce():
                    self.write(statement, values, context)
                case ir.If():
                    self.branch(statement, values, context)
                case ir.For():
                    self.loop(statement, values, context)

    def is_plain(self, load: ir.Load) -> bool:
        is_changing = load.place.memory.space in (ir.Space.PRIVATE, ir.Space.LOCAL)
        return not is_changing and not self.aliasing.follows_a_write(load)

    def unknown(self, var: ir.Var, context: Context) -> ir.Expr:
        return self.graph.unknown(var.type, context.variables, self.activity.holds(var))

    def load(self, place: ir.Place, values: _Values, context: Context) -> Node:
        graph, memory = self.graph, place.memory
        if (key := storage(memory)) not in self._memories:
            self._memories[key] = replace(memory, borders=())
            for extent in memory.extents:
                graph.trust(extent)
        if place.site is not None:
            self.sites.setdefault(memory.name, place.site)
        path = tuple(step if isinstance(step, str) else None for step in place.path)
        indices = (*place.indices, *(step for step in place.path if not isinstance(step, str)))
        source = Source(self._memories[key], memory.borders or (None,) * len(place.indices), path)
        node = graph.load(source, [self.value(own, values) for own in indices], scalar_at(memory.element, place.path))
        assert isinstance(node, Node)
        others = [var for var in context.variables if var not in node.free]
        if all(free(own) <= node.free for own in context.guards) and all(var.is_boxed for var in others):
            tests = (*context.guards, *(graph.op("lt", *var.edges) for var in others))
            graph.valid.setdefault(node, graph.node(build.all_of(tests)))
        return node

    def write(self, write: ir.Store | ir.Reduce, values: _Values, context: Context) -> None:
        memory = write.place.memory
        if memory.space != ir.Space.BUFFER or memory.name not in self._tracked or not write.value.type.is_float:
            return
        sites = self.aliasing.sites[memory.name]
        if any(isinstance(own.access, ir.Store) for own in sites) and self.aliasing.follows_a_write(write):
            raise UnsuitedError
        context = context.under(self.value(write.place.when, values))
        place, value = self.load(write.place, values, context), self.value(write.value, values)
        self.writes.append(Write(context, place, value, isinstance(write, ir.Store)))

    def branch(self, branch: ir.If, values: _Values, context: Context) -> None:
        graph, condition = self.graph, self.value(branch.condition, values)
        self._branches += 1
        if self._branches > _MAX_BRANCHES:
            raise UnsuitedError
        arms = dict(values), dict(values)
        for block, own, holds in zip(
            (branch.then, branch.otherwise), arms, (condition, graph.op("not", condition)), strict=True
        ):
            if holds != ir.FALSE:
                self.block(block, own, context.under(holds))
        for var in carried_by((branch,)):
            values[var] = graph.branch(condition, arms[0][var], arms[1][var])

    def loop(self, loop: ir.For, values: _Values, context: Context) -> None:
        """Each variable that it carries starts a turn as a mark, which must come out combined with a term."""
        graph, writes = self.graph, len(self.writes)
        marks = {var: Index(var.name, var.type) for var in carried_by(loop.body)}
        op = loop.fold.op if loop.fold else ""
        begin, end = self.value(loop.begin, values), self.value(loop.end, values)
        inner, position, bounds = self.enter(loop.var.name, begin, end, context, not op.startswith("arg"))
        turn, counter = {**values, **marks, loop.var: position}, inner.variables[-1]
        self.block(loop.body, turn, inner)
        ends_early, own_marks = bool(guard_of(loop)) or loop.end == FOREVER, set(marks.values())
        for write in self.writes[writes:]:
            if ends_early or not own_marks.isdisjoint(free(write.place, write.value, *write.context.guards)):
                raise UnsuitedError
        tests = list[ir.Expr]()
        if position is not counter:
            tests = Facts(graph).needed((graph.op("ge", position, begin), graph.op("lt", position, end)))
        results = {var: self.unknown(var, context) for var in marks}
        if loop.fold and op.startswith("arg"):
            best, where = loop.fold.totals
            term = self.searched(turn[best], marks[best], own_marks, op)
            if term is not None and values[where] == end and values[best] == identity(op[3:], best.type):
                results[where] = graph.usual_fold(op, counter, *bounds, term)
                results[best] = graph.usual_fold(op[3:], counter, *bounds, term)
        for var, mark in () if ends_early or op.startswith("arg") else marks.items():
            for name in (
                _ACCUMULATING if var.type.is_integer else _ACCUMULATING[:4] if var.type.is_float else ("and", "or")
            ):
                term = self.term(turn[var], mark, name)
                if (
                    term is not None
                    and own_marks.isdisjoint(free(term))
                    and not (name != "add" and self.is_varied(term))
                ):
                    total = graph.usual_fold(name, counter, *bounds, graph.when(tests, term, identity(name, var.type)))
                    results[var] = (
                        total if values[var] == identity(name, var.type) else graph.op(name, values[var], total)
                    )
                    break
        values.update(results)

    def _term(self, expr: ir.Expr, mark: Index, op: str) -> ir.Expr | None:
        """What is combined with the mark, if that is all that happens to it. Halves round at each step."""
        graph, nothing = self.graph, identity(op, mark.type)
        if expr is mark:
            return nothing
        if not isinstance(expr, Node) or expr.type != mark.type:
            return None
        if expr.type == I64 and op == "add" and graph.form(expr).coefficient(mark) == 1:
            return graph.of_form(graph.form(expr).without(mark))
        holders = [at for at, arg in enumerate(expr.args) if mark in free(arg)]
        if expr.name in ("branch", "select") and holders == [1, 2]:
            then, otherwise = (self.term(arg, mark, op) for arg in expr.args[1:])
            return None if then is None or otherwise is None else graph.branch(expr.args[0], then, otherwise)
        if expr.name == op and len(holders) == 1:
            added = expr.args[1 - holders[0]]
        elif (op, expr.name, holders) == ("add", "sub", [0]):
            added = graph.op("neg", expr.args[1])
        elif (op, expr.name, holders) == ("add", "fma", [2]):
            added = graph.op("mul", *expr.args[:2])
        else:
            return None
        rest = self.term(expr.args[holders[0]], mark, op)
        return None if rest is None else added if rest == nothing else graph.op(op, rest, added)

    def searched(self, best: ir.Expr, mark: Index, marks: set[Index], op: str) -> ir.Expr | None:
        """The term of an `argmin` or an `argmax`, or NaN where its filter fails."""
        if best is mark:
            return identity(op, mark.type) if mark.type.is_float else None
        if not isinstance(best, Node) or best.name != "branch":
            return None
        condition, then, otherwise = best.args
        if not marks.isdisjoint(free(condition)):
            return self.graph.plain()(then) if otherwise is mark and marks.isdisjoint(free(then)) else None
        first, second = (self.searched(own, mark, marks, op) for own in (then, otherwise))
        return None if first is None or second is None else self.graph.branch(condition, first, second)
