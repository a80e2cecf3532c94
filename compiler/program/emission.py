"""Writes a program of launches as host IR, with a guard for all that a launch, a slice or a swap demands."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations

from krn.compiler import formula
from krn.compiler.formula import Formula, describe, substituted
from krn.compiler.instance import Instance
from krn.compiler.program import host, trees
from krn.compiler.program.checks import Demand, Strength
from krn.compiler.program.facts import Facts, negated, op_of, parts_of
from krn.compiler.program.guards import division_guards, guards_of, is_empty, shape_guards, with_scalars
from krn.compiler.program.integers import formula_of, is_whole
from krn.compiler.program.names import Names
from krn.compiler.program.placement import Instances
from krn.compiler.program.regions import Region, are_disjoint, are_same
from krn.compiler.signature import AccessorParameter, Signature
from krn.dsl import tree
from krn.dsl.errors import CompileError, Diagnostic
from krn.dsl.limits import MAX_DIAGNOSTICS
from krn.dsl.source import Span
from krn.dsl.types import Scalar

_MAX_SUBSTITUTED_CHARACTERS = 400  # a longer formula gets a variable


class Emitter:
    def __init__(self, program: tree.Program, names: Names, signature: Signature, instance_of: Instances) -> None:
        """Raises `CompileError` for a guard that can never hold."""
        self.name, self.instance_of = program.name, instance_of
        self.kernels: dict[Instance, int] = {}
        self.temporaries: list[host.Temporary] = []
        self.constants: dict[str, host.Constant] = {}
        self.taken = {own.name for own in (*program.parameters, *program.symbols)}
        self.mutable: set[str] = set()
        self.meanings: dict[tree.Variable, Formula] = {}
        self.regions: dict[tree.Accessor, Region] = {}
        self.facts = Facts({})
        for own in (*program.symbols, *program.parameters):
            if isinstance(own, tree.Variable):
                self.declare(own, own.name, 0 if own in program.symbols else None)
        for own, described in zip(program.parameters, signature.parameters, strict=True):
            if isinstance(own, tree.Accessor) and isinstance(described, AccessorParameter):
                self.regions[own] = Region(own.name, described.dims, described.dims)
        self.known = {guard.condition for guard in guards_of(signature)}  # by earlier guards on all paths to here
        self.loops: host.Loops = ()
        self.is_conditional = False
        self.mistakes: list[Diagnostic] = []
        self.out: list[host.Statement] = []
        for cell in names.cells:
            self.allocate(cell, is_cell=True)
        self.statements(program.body)
        if self.mistakes:
            raise CompileError(list(dict.fromkeys(self.mistakes))[:MAX_DIAGNOSTICS])

    def fresh(self, name: str) -> str:
        self.taken.add(name := trees.unused_name(name, self.taken))
        return name

    def declare(self, variable: tree.Variable, name: str, least: int | None = None) -> str:
        self.meanings[variable] = name
        self.mutable |= {name} if variable.mutable else set()
        if isinstance(type_ := variable.type, Scalar) and is_whole(type_):
            ends = type_.lowest if least is None else least, type_.highest
            self.facts = replace(self.facts, ranges={**self.facts.ranges, name: ends})
        return name

    def is_stable(self, *formulas: Formula) -> bool:
        return self.mutable.isdisjoint(formula.names_in(*formulas))

    def value(self, node: tree.Expr) -> Formula:
        if not is_whole(node.type):
            return self.meanings[node.variable] if isinstance(node, tree.Name) else self.constant(node)
        found = formula_of(node, self.meanings.__getitem__)
        for guard in division_guards(found, node.span):
            self.demand(replace(guard, text=(f"{node.span.text} divides by zero",)))
        low, high = formula.bounds(found, {})
        return low if low == high else found

    def constant(self, node: tree.Expr) -> str:
        assert isinstance(node, tree.Constant)
        if (key := repr((node.type, node.value))) not in self.constants:
            self.constants[key] = host.Constant(self.fresh("constant"), node.type, node.value)
        return self.constants[key].name

    def demand(self, guard: host.Guard, callee: str = "", strength: Strength = "reached", hint: str = "") -> None:
        condition = self.facts.simplified(guard.condition)
        ways = parts_of(condition) if op_of(condition) == "or" else ()
        if condition == 1 or (condition != 0 and not self.known.isdisjoint((condition, *ways))):
            return
        prefix = f"{callee}: " if callee not in ("", self.name) else ""
        text = (prefix + guard.text[0], *guard.text[1:])
        is_mistake = strength != "assertion" and not (self.is_conditional and guard.kind != "assert")
        if is_mistake and self.facts.small().simplified(condition) == 0:
            values = (*map(describe, guard.values), "")
            message = "".join(piece + value for piece, value in zip(text, values, strict=True))
            self.mistakes.append(Diagnostic(message, guard.span, hint))
            return
        self.known |= {condition} if self.is_stable(condition) and strength != "assertion" else set()
        self.out.append(Demand(condition, text, guard.values, guard.span, guard.kind, self.loops, strength))

    @contextmanager
    def nested(self) -> Iterator[list[host.Statement]]:
        outer = self.out, self.known, self.facts, self.loops, self.is_conditional
        self.out, self.known = [], set(self.known)
        yield self.out
        self.out, self.known, self.facts, self.loops, self.is_conditional = outer

    def statements(self, block: tree.Block) -> None:
        for statement in block:
            self.statement(statement)
            if self.out and isinstance(self.out[-1], host.Jump):
                break

    def statement(self, node: tree.Statement) -> None:
        out = self.out
        match node:
            case tree.Let(_, variable):
                value = self.value(trees.initial_value(node))
                if variable.mutable or not self.is_stable(value) or len(repr(value)) > _MAX_SUBSTITUTED_CHARACTERS:
                    out.append(host.Set(self.declare(variable, self.fresh(variable.name)), value))
                else:
                    self.meanings[variable] = value
            case tree.Assign(span, tree.Name(_, type_, variable) as target, term, op):
                new = tree.Chain(span, type_, target, (tree.Link(span, type_, op, term),)) if op else term
                out.append(host.Set(str(self.meanings[variable]), self.value(new)))
            case tree.Fetch(_, variable, tree.Accessor() as cell):
                out.append(host.Fetch(self.declare(variable, self.fresh(variable.name)), self.regions[cell].buffer))
            case tree.Assert(span, condition, message):
                text = f"failed an assert{f': {message}' if message else ''}"
                self.demand(host.Guard(self.value(condition), (text,), (), span), strength="assertion")
            case tree.If():
                self.branch(node.arms, node.otherwise)
            case tree.For():
                self.counted_loop(node)
            case tree.While(_, condition, body):
                with self.nested() as inner:
                    if (ends := negated(self.facts.simplified(self.value(condition)))) != 0:
                        inner.append(host.If(ends, (host.Jump("break"),)))
                    self.statements(() if ends == 1 else body)
                out.append(host.Loop(tuple(inner)))
            case tree.Jump():
                out.append(host.Jump(node.kind))
            case tree.Buffer():
                out.append(host.Fill(self.allocate(node.accessor)))
            case tree.Fill():
                out.append(host.Fill(self.regions[node.accessor].buffer, node.value.value))
            case tree.Alias():
                self.alias(node)
            case tree.Swap():
                self.swap(node)
            case _:
                assert isinstance(node, tree.Launch)
                self.launch(node)

    def branch(self, arms: tuple[tuple[tree.Expr, tree.Block], ...], otherwise: tree.Block) -> None:
        if not arms:
            return self.statements(otherwise)
        holds = self.facts.simplified(self.value(arms[0][0]))
        if isinstance(holds, int):
            return self.statements(arms[0][1]) if holds else self.branch(arms[1:], otherwise)
        with self.nested() as then:
            self.is_conditional = True
            self.statements(arms[0][1])
        with self.nested() as rest:
            self.is_conditional = True
            self.branch(arms[1:], otherwise)
        self.out += [host.If(holds, tuple(then), tuple(rest))] * bool(then or rest)
        return None

    def counted_loop(self, node: tree.For) -> None:
        range_ = node.range
        begin, end, step = (
            self.value(range_.begin),
            self.value(range_.end),
            self.value(range_.step) if range_.step else 1,
        )
        runs = ("or", ("and", ("gt", step, 0), ("lt", begin, end)), ("and", ("lt", step, 0), ("gt", begin, end)))
        if self.facts.simplified(runs) == 0:
            return
        name = self.declare(range_.variable, self.fresh(range_.variable.name))
        with self.nested() as body:
            self.facts = self.facts.in_loop(name, begin, end, step, self.is_stable(begin, end))
            self.loops += ((range_.variable.name, name),)
            self.statements(node.body)
        loop, moves = host.For(name, begin, end, step, tuple(body)), self.facts.simplified(("ne", step, 0))
        self.out.append(loop if moves == 1 else host.If(moves, (loop,)))

    def dims(self, accessor: tree.Accessor) -> tuple[Formula, ...]:
        return tuple(self.value(dim) for dim in accessor.dims if dim)

    def allocate(self, accessor: tree.Accessor, is_cell: bool = False) -> str:
        name, dims = self.fresh(accessor.name), self.dims(accessor)
        for guard in shape_guards(accessor.name, dims, accessor.span):
            self.demand(
                replace(guard, text=(guard.text[0].partition(" length ")[0] + " length ", ""))
                if guard.values
                else guard
            )
        self.temporaries.append(host.Temporary(name, accessor.name, accessor.element, len(dims), is_cell))
        self.regions[accessor] = Region(name, dims, dims)
        self.out.append(host.Allocate(name, dims))
        return name

    def region(self, node: tree.Region) -> Region:
        assert isinstance(node.base, tree.Accessor)
        base = self.regions[node.base]
        if node.shape:
            return self.reshaped(base, node)
        if not node.subscripts:
            return base
        if base.is_reshaped:
            message = f"`{node.base.name}` is given a reshaped buffer, which cannot be sliced"
            self.mistakes.append(Diagnostic(message, node.span, "copy it into a `buffer` of that shape"))
            base = replace(base, is_reshaped=False)
        given = []
        for axis, (own, dim) in enumerate(zip(node.subscripts, base.dims, strict=True)):
            assert own.begin
            begin, end = self.value(own.begin), self.value(own.end) if own.end else None
            where = f" is out of bounds for axis {axis} of {node.base.name}, whose length is "
            if end is None:
                inside: Formula = ("and", ("ge", begin, 0), ("lt", begin, dim))
                guard = host.Guard(inside, ("index ", where, ""), (begin, dim), node.span)
            else:
                ordered = (1 if begin == 0 and end == dim else ("le", begin, end)), ("le", end, dim)
                guard = host.Guard(
                    ("and", ("ge", begin, 0), *ordered), ("slice ", "..", where, ""), (begin, end, dim), node.span
                )
            self.demand(replace(guard, kind="out-of-bounds"))
            given.append(host.Subscript(begin, end))
        return base.sliced(given)

    def reshaped(self, base: Region, node: tree.Region) -> Region:
        dims, size = tuple(map(self.value, node.shape)), _product(base.dims)
        fills = ("and", *(("ge", dim, 0) for dim in dims), ("eq", _product(dims), size))
        text = f"{node.span.text} has the shape (", *[", "] * (len(dims) - 1), "), but there are ", " elements"
        self.demand(host.Guard(fills, text, (*dims, size), node.span))
        return replace(base, dims=dims, is_reshaped=True)

    def agree(self, callee: str, parameter: str, dims: tuple[Formula, ...], given: Region, span: Span) -> None:
        for axis, (wanted, found) in enumerate(zip(dims, given.dims, strict=True)):
            if not self.facts.are_equal(wanted, found):
                text = f"{span.text} has the length ", f" on axis {axis}, but the parameter {parameter} needs ", ""
                self.demand(host.Guard(("eq", wanted, found), text, (found, wanted), span), callee, "always")

    def alias(self, node: tree.Alias) -> None:
        accessor, region = node.accessor, self.region(node.region)
        if accessor.mode != "push":
            self.agree(node.callee, accessor.name, dims := self.dims(accessor), region, node.span)
            region = replace(region, dims=dims)
        self.regions[accessor] = region
        for other in node.apart:
            if self.regions[other].buffer == region.buffer:
                self.keep_apart(
                    are_disjoint(self.regions[other], region), node.callee, other.name, accessor.name, node.span
                )

    def keep_apart(self, condition: Formula, callee: str, first: str, second: str, span: Span) -> None:
        text = f"{first} and {second} overlap in memory, and one of them is written"
        self.demand(host.Guard(condition, (text,), (), span), callee, hint="pass a copy of one")

    def swap(self, node: tree.Swap) -> None:
        first, second = self.regions[node.first], self.regions[node.second]
        for axis, dims in enumerate(zip(first.dims, second.dims, strict=True)):
            if not self.facts.are_equal(*dims):
                start = f"cannot swap unlike buffers: axis {axis} of {node.first.name} has the length "
                text = start, f", and that of {node.second.name} has ", ""
                self.demand(host.Guard(("eq", *dims), text, dims, node.span), strength="always")
        self.out += [host.Swap(first.buffer, second.buffer, first.is_reshaped or second.is_reshaped)] * (
            first.buffer != second.buffer
        )

    def launch(self, node: tree.Launch) -> None:
        kernel = node.callee
        assert isinstance(kernel, tree.Kernel)
        instance, scalars, regions, spans = self.instance_of(kernel), dict[str, Formula](), dict[str, Region](), {}
        for own, given in zip((*kernel.parameters, *kernel.symbols), (*node.arguments, *node.symbols), strict=True):
            if isinstance(given, tree.Region):
                regions[own.name], spans[own.name] = self.region(given), given.span
            elif given:
                scalars[own.name] = self.value(given)
        signature = instance.signature
        agreeing = {("ge", dim, 0) for own in signature.accessors for dim in own.dims}  # a real length is not negative
        lengths = {dim for region in regions.values() for dim in region.dims}
        guards = [guard for guard in guards_of(signature) if guard.condition not in agreeing]
        guards = [replace(with_scalars(guard, scalars), span=node.span) for guard in guards]
        for guard in guards:
            if guard.kind == "division-by-zero":
                self.demand(guard, kernel.name)
        for accessor in signature.accessors:
            if accessor.mode != "push":
                dims = tuple(substituted(dim, scalars) for dim in accessor.dims)
                self.agree(kernel.name, accessor.name, dims, regions[accessor.name], spans[accessor.name])
        self.known |= {("ge", length, 0) for length in lengths}
        for guard in guards:
            if guard.kind != "division-by-zero":
                self.demand(guard, kernel.name, "always")
        empty, aliased = substituted(is_empty(signature), scalars), False
        for first, second in combinations(signature.accessors, 2):
            one, other = regions[first.name], regions[second.name]
            if one.buffer == other.buffer and (one.is_reshaped or other.is_reshaped) and one != other:
                message = f"{kernel.name}: {first.name} and {second.name} are one buffer in two shapes"
                self.mistakes.append(Diagnostic(message, node.span, "pass a copy for one of them"))
            elif one.buffer == other.buffer and not first.mode == second.mode == "read":
                aliased |= self.overlap(instance, first, second, regions, empty, node.span)
        operands = tuple(
            host.Operand(name, own.buffer, own.subscripts, own.is_reshaped) for name, own in regions.items()
        )
        number = self.kernels.setdefault(instance, len(self.kernels))
        self.out.append(host.Launch(number, tuple(scalars.items()), operands, node.span, self.loops, aliased))

    def overlap(
        self,
        instance: Instance,
        first: AccessorParameter,
        second: AccessorParameter,
        regions: dict[str, Region],
        empty: Formula,
        span: Span,
    ) -> bool:
        """Whether two operands in one buffer may be the same elements. They may not overlap in any other way."""
        one, other, callee = regions[first.name], regions[second.name], instance.signature.name
        apart, same = (self.facts.simplified(own) for own in (are_disjoint(one, other), are_same(one, other)))
        is_plain = {first.mode, second.mode} <= {"read", "write", "readwrite"}
        if apart != 1 and same != 0 and is_plain and instance.own_elements(None, first.name, second.name):
            self.keep_apart(("or", apart, same), callee, first.name, second.name, span)
            return True
        if same == 1:
            message = f"{callee}: {first.name} and {second.name} are the same array, so they overlap, and a work-item "
            self.mistakes.append(Diagnostic(message + "may touch what another writes", span, "pass a second buffer"))
        else:
            self.keep_apart(("or", apart, ("and", same, empty)), callee, first.name, second.name, span)
        return False


def _product(factors: tuple[Formula, ...]) -> Formula:
    return ("mul", *factors) if len(factors) > 1 else factors[0] if factors else 1
