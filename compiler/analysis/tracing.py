"""Follows a work-item through a kernel, and notes each access and requirement with its guard."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from krn.compiler import ir
from krn.compiler.analysis.algebra import Algebra, between, comparison
from krn.compiler.analysis.model import MAX_CONDITIONS, Access, Axis, Guard, Model, Obligation
from krn.compiler.analysis.plain import is_plainly_true
from krn.compiler.analysis.terms import (
    ALWAYS,
    NEVER,
    Condition,
    Form,
    Variable,
    all_of,
    any_of,
    at_least,
    bounds_of,
    conjuncts,
    either,
    negation,
    number,
)
from krn.compiler.formula import Values
from krn.compiler.interval_arithmetic import Interval, whole
from krn.compiler.linear import Linear
from krn.compiler.signature import SMALL
from krn.compiler.traverse import MemoryAccess, accesses_in, assigned_in, exits_of
from krn.dsl.layout import size_of
from krn.dsl.types import BOOL, Scalar

Value = Form | Condition
_MAX_PATHS = 8  # that are told apart where they join
_NEAREST_FACTS = 64
_KINDS: dict[type, Literal["load", "store", "atomic", "reduce"]] = {
    ir.Load: "load", ir.Store: "store", ir.Update: "store", ir.Atomic: "atomic", ir.Reduce: "reduce",
}  # fmt: skip


def trace(kernel: ir.Kernel, shaping: Collection[str], values: Values | None = None) -> Model:
    """For the launches that have these `values`, and their other `shaping` scalars within ±2^30. The rest are data."""
    return _Tracer(kernel, shaping, values or {}).model()


@dataclass(frozen=True)
class _Path:
    guard: Guard
    variables: dict[ir.Var, Value]  # the mutable ones; one that is missing may hold anything

    def under(self, *conditions: Condition) -> _Path | None:
        both = all_of(conditions)
        return None if both == NEVER else _Path(self.guard + conjuncts(both), dict(self.variables))


class _Tracer:
    def __init__(self, kernel: ir.Kernel, shaping: Collection[str], values: Values) -> None:
        self.kernel, self.algebra = kernel, Algebra()
        self.constants: dict[ir.Var, Value] = {}
        self.path = _Path((), {})
        self.exits: list[tuple[ir.Label, _Path]] = []
        self.loaded: dict[ir.Memory, dict[Hashable, Value]] = {}
        self.stored: set[ir.Memory] = set()
        self.accesses: list[Access] = []
        self.obligations: list[Obligation] = []
        self.ranges: dict[str, Interval] = {}
        for scalar in kernel.scalars:
            low, high = whole(scalar.type) if scalar.type.is_integer else (0, 0)
            low = 0 if scalar in kernel.sizes else low
            if scalar.name in shaping and scalar.name in values:
                self.constants[scalar] = number(values[scalar.name])
            elif scalar.name in shaping:
                self.ranges[scalar.name] = max(low, -SMALL), min(high, SMALL)
                self.constants[scalar] = self.algebra.scalar(scalar.name, self.ranges[scalar.name])
            elif scalar.type.is_integer:
                self.constants[scalar] = self.algebra.unknown((low, high))
        self.symbols = tuple(self.integer(size) for size in kernel.sizes if size.name in shaping)
        self.extents = {memory: tuple(map(self.integer, memory.extents)) for memory in kernel.buffers}
        limits = [(self.integer(axis.begin), self.integer(axis.end)) for axis in kernel.axes]
        self.counters: dict[Variable, tuple[Form, Form]] = {}
        self.domain: Guard = ()
        self.axes = tuple(self.axis(index, *bounds) for index, bounds in enumerate(limits))

    def axis(self, index: int, begin: Form, end: Form) -> Axis:
        own, free = self.kernel.axes[index], self.algebra.free
        if self.kernel.group:
            size = self.kernel.group[index]
            groups = self.algebra.quotient(end - begin, size)
            axis = Axis(begin, end, free((0, max(bounds_of(groups)[1], 1) - 1)), local := free((0, size - 1)), size)
            self.domain += between(axis.unit.form, number(0), groups)
            self.domain += between(local.form, number(0), number(size))
            self.constants |= {own.group_id: axis.unit.form, own.local_id: local.form}
        else:
            first = bounds_of(begin)[0]
            axis = Axis(begin, end, free((first, max(first, bounds_of(end)[1] - 1))), None, 1)
            self.domain += between(axis.position, begin, end)
        self.constants[own.var], self.counters[axis.unit] = axis.position, (begin, end)
        return axis

    def model(self) -> Model:
        self.block(self.kernel.body, _Path((), {}))
        for accumulator in self.kernel.accumulators:
            self.block(accumulator.merge, _Path((self.algebra.maybe(),), {}))
        accesses, obligations = tuple(self.accesses), tuple(self.obligations)
        return Model(
            self.axes, self.domain, self.extents, self.symbols, accesses, obligations, self.ranges, self.counters
        )

    # Expressions

    def anything(self, type_: Scalar) -> Value:
        return self.algebra.maybe() if type_ == BOOL else self.algebra.unknown(whole(type_))

    def integer(self, expr: ir.Expr) -> Form:
        value = self.value(expr)
        return value if isinstance(value, Linear) else self.algebra.select(value, number(1), number(0))

    def condition(self, expr: ir.Expr) -> Condition:
        value = self.value(expr)
        return comparison("ne", value, number(0)) if isinstance(value, Linear) else value

    def value(self, expr: ir.Expr) -> Value:
        """Of an integer or a bool."""
        if isinstance(expr, ir.Const):
            return (ALWAYS if expr.value else NEVER) if expr.type == BOOL else number(int(expr.value))
        if isinstance(expr, ir.Var):
            known = self.path.variables if expr.mutable else self.constants
            if expr not in known:
                known[expr] = self.anything(expr.type)
            return known[expr]
        if expr.name == "select":
            return self.select(self.condition(expr.args[0]), *map(self.value, expr.args[1:]))
        if expr.args[0].type.is_float:
            return self.anything(expr.type)
        if expr.type == BOOL:
            return self.algebra.limited(self.logic(expr))
        operands = list(map(self.integer, expr.args))
        return self.algebra.operation(expr.name, expr.type, operands, [arg.type for arg in expr.args])

    def logic(self, expr: ir.Op) -> Condition:
        match expr.name:
            case "cast" | "bitcast":
                return self.condition(expr.args[0])
            case "not":
                return negation(self.condition(expr.args[0]))
            case "and" | "or":
                return (all_of if expr.name == "and" else any_of)(map(self.condition, expr.args))
            case "eq" | "ne" | "lt" | "le" | "gt" | "ge" | "inside" | "xor":
                return comparison("ne" if expr.name == "xor" else expr.name, *map(self.integer, expr.args))
        return self.algebra.maybe()

    def select(self, condition: Condition, a: Value, b: Value) -> Value:
        if isinstance(a, Linear) or isinstance(b, Linear):
            assert isinstance(a, Linear) and isinstance(b, Linear)
            return self.algebra.select(condition, a, b)
        if a == b or b == NEVER:
            return a if a == b else self.algebra.limited(all_of([condition, a]))
        return self.algebra.limited(either(condition, a, b))

    # Statements

    def block(self, block: ir.Block, start: _Path | None) -> _Path | None:
        """The path that falls through, if any does."""
        path = start
        for statement in block:
            if path is None:
                break
            self.path = path
            path = self.statement(statement, path)
        return path

    def set(self, var: ir.Var, value: Value) -> None:
        (self.path.variables if var.mutable else self.constants)[var] = value

    def statement(self, statement: ir.Statement, path: _Path) -> _Path | None:
        match statement:
            case ir.Let(var, value) | ir.Assign(var, value) if not var.type.is_float:
                assert var.mutable or isinstance(statement, ir.Let)
                self.set(var, self.value(value))
            case ir.Require():
                self.require(statement, path)
            case ir.Load() | ir.Store() | ir.Atomic() | ir.Reduce():
                self.access(statement, path)
            case ir.If():
                condition, before = self.condition(statement.condition), len(self.exits)
                then = self.block(statement.then, path.under(condition))
                otherwise = self.block(statement.otherwise, path.under(negation(condition)))
                return self.join(path.guard, [then, otherwise], is_complete=len(self.exits) == before)
            case ir.Scope(label, body):
                before = len(self.exits)
                end = self.block(body, path)
                inner = self.exits[before:]
                self.exits[before:] = outer = [each for each in inner if each[0] is not label]
                ends = [*(own for target, own in inner if target is label), end]
                return self.join(path.guard, ends, is_complete=not outer)
            case ir.Exit(label):
                self.exits.append((label, path))
                return None
            case ir.For() | ir.Loop():
                return self.loop(statement, path)
        return path

    def join(self, start: Guard, ends: Sequence[_Path | None], is_complete: bool) -> _Path | None:
        """`is_complete` says that all who were at `start` come to one of the ends."""
        paths = [path for path in ends if path]
        if len(paths) < 2:
            return _Path(start if is_complete else paths[0].guard, paths[0].variables) if paths else None
        routes = [self.route(path.guard[len(start) :]) for path in paths]
        variables = {}
        for var, value in paths[-1].variables.items():
            others = [path.variables.get(var) for path in paths[:-1]]
            if all(other is value for other in others):
                variables[var] = value
            elif None not in others and len(paths) <= _MAX_PATHS:
                for route, other in reversed(list(zip(routes, others, strict=False))):
                    value = self.select(route, other or value, value)
                variables[var] = value
        return _Path(start if is_complete else start + conjuncts(self.algebra.limited(any_of(routes))), variables)

    def route(self, guard: Guard) -> Condition:
        """The arms of a long `else if` have long guards, which are not worth reading."""
        return self.algebra.maybe() if len(guard) > MAX_CONDITIONS else self.algebra.limited(all_of(guard))

    def loop(self, loop: ir.For | ir.Loop, path: _Path) -> _Path | None:
        limits: Guard = ()
        if isinstance(loop, ir.For):
            begin, end = self.integer(loop.begin), self.integer(loop.end)
            if at_least(begin, end) == ALWAYS:
                return path
            counter = self.algebra.free((bounds_of(begin)[0], bounds_of(end)[1] - 1))
            self.constants[loop.var], limits = counter.form, between(counter.form, begin, end)
            self.counters[counter] = begin, end
        # What one iteration changes, the next may see.
        assigned, labels = assigned_in(loop.body), exits_of(loop.body)
        around = _Path(path.guard, {var: value for var, value in path.variables.items() if var not in assigned})
        self.note_stores(each.place.memory for each in accesses_in(loop.body) if not isinstance(each, ir.Load))
        before = len(self.exits)
        self.block(loop.body, around.under(*limits, self.algebra.maybe() if labels else ALWAYS))
        # Which iteration leaves the loop, and how, is not followed.
        taken = dict.fromkeys(label for label, _ in self.exits[before:])
        self.exits[before:] = [(label, left) for label in taken if (left := around.under(self.algebra.maybe()))]
        return around.under(self.algebra.maybe() if taken else ALWAYS) if isinstance(loop, ir.For) else None

    def require(self, statement: ir.Require, path: _Path) -> None:
        facts = self.domain + path.guard[-_NEAREST_FACTS:]
        parts = conjuncts(self.condition(statement.condition))
        condition = all_of(part for part in parts if not is_plainly_true(part, facts))
        self.set(statement.var, condition)
        if condition != ALWAYS:
            self.obligations.append(Obligation(statement.site, condition, path.guard))

    def note_stores(self, memories: Iterable[ir.Memory]) -> None:
        for memory in memories:
            self.stored.add(memory)
            # One array may be passed for two accessors.
            for other, loads in self.loaded.items():
                if other.space == memory.space == ir.Space.BUFFER and size_of(other.element) == size_of(memory.element):
                    loads.clear()

    def access(self, statement: MemoryAccess, path: _Path) -> None:
        place, memory = statement.place, statement.place.memory
        if memory.space == ir.Space.PRIVATE:
            return
        indices, when = tuple(map(self.integer, place.indices)), self.condition(place.when)
        steps = tuple(step if isinstance(step, str) else self.integer(step) for step in place.path)
        if place.site is not None and when != NEVER:
            kind, guard = _KINDS[type(statement)], path.guard + conjuncts(when)
            update = statement.op if isinstance(statement, ir.Update) else None
            self.accesses.append(Access(kind, memory, place.site, indices, steps, guard, memory in self.stored, update))
        if not isinstance(statement, ir.Load):
            self.note_stores([memory])
        elif not memory.writable and not statement.var.type.is_float:
            # So that `if at[i] < N` guards `x[at[i]]`.
            loads, key = self.loaded.setdefault(memory, {}), (indices, steps, when)
            if key not in loads:
                loads[key] = self.entry(memory, statement.var.type)
            self.set(statement.var, loads[key])

    def entry(self, memory: ir.Memory, type_: Scalar) -> Value:
        if memory.space != ir.Space.TABLE or type_ == BOOL:
            return self.anything(type_)
        return self.algebra.unknown((int(min(0, *memory.values)), int(max(0, *memory.values))))
