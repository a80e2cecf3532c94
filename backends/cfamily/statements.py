"""The body of one function as lines of C."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import groupby
from math import isfinite, prod

from krn.backends.cfamily import cooperation
from krn.backends.cfamily.entry import (
    THREAD,
    WARP,
    AddressOf,
    Instruction,
    Rolled,
    Shuffle,
    Unrolled,
    WarpBarrier,
    Wide,
    underlying,
)
from krn.backends.cfamily.expressions import Binding, Code, Expressions, choice, infix
from krn.backends.cfamily.names import Names, comment, directive
from krn.backends.cfamily.unit import unsigned
from krn.compiler import build, ir
from krn.compiler.intervals import floor_of
from krn.compiler.signature import SMALL
from krn.compiler.traverse import MemoryAccess, assigned_in, is_seldom, place_expressions, variables_in
from krn.dsl.types import BOOL, I32, Array, Scalar, Struct, Type

Lines = Iterator[str]
_LANES = "xyzw"


def holds_bits(table: ir.Memory) -> bool:
    """Infinities and NaNs are not constants in every dialect, so a table with any is written as integers."""
    return table.space == ir.Space.TABLE and not all(map(isfinite, table.values))


def constant_size(memory: ir.Memory) -> int:
    return max(1, prod(build.integer_value(extent) or 0 for extent in memory.extents))


def _wide_access(statement: ir.Statement) -> Wide | None:
    memory = statement.place.memory if isinstance(statement, MemoryAccess) else None
    return memory if isinstance(memory, Wide) else None


def _indented(lines: Lines) -> Lines:
    return (f"    {line}" for line in lines)


class Statements:
    def __init__(self, expressions: Expressions, names: Names, memories: dict[ir.Memory, str], threads: int) -> None:
        self.expressions = expressions
        self.text = expressions.text
        self.unit = expressions.unit
        self.names = names
        self.memories = memories
        self.threads = threads
        self.invariant = set(expressions.names)  # the variables that are the same in all of a block's threads
        self.invariant.discard(THREAD)
        self.slots: dict[Scalar, str] = {}  # the local arrays that collectives need
        self.returns: frozenset[ir.Label] = frozenset()
        self.jumps: dict[ir.Label, str] = {}  # how to leave for a label from inside the innermost loop
        self.labels: dict[ir.Label, str] = {}
        self.last_comment = ""

    def function(self, body: ir.Block) -> list[str]:
        return list(_indented(self.block(body, frozenset(), "return")))

    # Memory

    def index(self, place: ir.Place) -> str:
        """A place's indices are followed by their strides. The element exists, so these sums cannot overflow."""
        axes = len(place.indices) // 2
        terms = []
        for index, stride in zip(place.indices[:axes], place.indices[axes:], strict=True):
            if build.integer_value(index) != 0:
                term = self.offset(index)
                terms.append(term if build.integer_value(stride) == 1 else infix("mul", term, self.offset(stride)))
        return reduce(lambda a, b: infix("add", a, b), terms).text if terms else "0"

    def offset(self, index: ir.Expr) -> Code:
        """A last constant is added plainly, since compilers then fold it into the instruction."""
        match index:
            case ir.Op("add" | "sub", (base, ir.Const(step) as constant)) if abs(step) < SMALL:
                return infix(index.name, self.expressions.code(base), self.expressions.code(constant))
        return self.expressions.code(index)

    def element(self, place: ir.Place) -> str:
        memory = underlying(place.memory)
        name = self.unit.table(memory) if memory.space == ir.Space.TABLE else self.memories[memory]
        return name if memory.space == ir.Space.ARGUMENT and not memory.extents else f"{name}[{self.index(place)}]"

    def place(self, place: ir.Place) -> str:
        text = self.element(place)
        type_: Type = place.memory.element
        for step in place.path:
            if isinstance(step, str):
                assert isinstance(type_, Struct)
                text += f".{self.unit.record(type_).members[step].name}"
                type_ = type_.field(step)
            else:
                assert isinstance(type_, Array)
                text += f"[{self.text(step)}]"
                type_ = type_.indexed(1)
        return text

    def guarded(self, place: ir.Place, statement: str) -> str:
        return statement if place.when == ir.TRUE else f"if ({self.text(place.when)}) {statement}"

    def or_zero(self, place: ir.Place, value: Code, type_: Scalar) -> str:
        zero = self.expressions.code(build.const(0, type_))
        return (value if place.when == ir.TRUE else choice(self.expressions.mask(place.when), value, zero)).text

    def loaded(self, place: ir.Place, type_: Scalar) -> str:
        value = Code(self.place(place))
        if holds_bits(place.memory):
            value = self.expressions.bitcast(value, unsigned(type_), type_)
        return self.or_zero(place, infix("ne", value, Code("0")) if type_ == BOOL else value, type_)

    def wide(self, memory: Wide, accesses: Sequence[ir.Statement]) -> Lines:
        dialect, first = self.unit.dialect, accesses[0]
        assert isinstance(first, MemoryAccess)
        scalar = self.unit.stored(memory.element)
        vector = f"{dialect.vectors[scalar]}{memory.lanes}" if memory.lanes > 1 else scalar

        def literal(values: list[str]) -> str:
            return dialect.vector_literal.format(vector, ", ".join(values)) if memory.lanes > 1 else values[0]

        pointer, address = f"{dialect.pointers[memory.space.value]}{vector}*", f"&{self.element(first.place)}"
        if isinstance(first, ir.Store):
            values = [self.text(store.value) for store in accesses if isinstance(store, ir.Store)]
            yield self.guarded(first.place, f"*({pointer}){address} = {literal(values)};")
            return
        name, value = self.names.fresh(f"{memory.name}_x{memory.lanes}"), f"*(const {pointer}){address}"
        if first.place.when == ir.TRUE:
            yield f"const {vector} {name} = {value};"
        else:
            yield f"{vector} {name} = {literal([f'({scalar})0'] * memory.lanes)};"
            yield self.guarded(first.place, f"{name} = {value};")
        for load in accesses:
            assert isinstance(load, ir.Load)
            lane = load.place.path[0]
            assert isinstance(lane, ir.Const)
            lane_name = f"{name}.{_LANES[int(lane.value)]}" if memory.lanes > 1 else name
            self.expressions.names[load.var] = lane_name

    def atomic(self, op: str, place: ir.Place, type_: Scalar, operands: Sequence[ir.Expr]) -> str:
        address, texts = f"&{self.place(place)}", list(map(self.text, operands))
        shared_address = variables_in(*place_expressions(place)[:-1]) <= self.invariant
        if op == "add" and type_.is_integer and type_.bits >= 32 and shared_address and self.unit.dialect.shuffles:
            return cooperation.warp_add(self.unit, type_, address, texts[0])
        return cooperation.atomic(self.unit, op, type_, place.memory.space, address, texts)

    def lane_mask(self, lanes: int) -> str:
        return f"{(1 << lanes) - 1:#x}u" + (f" << ({self.text(THREAD)} & {WARP - lanes})" if lanes < WARP else "")

    def collective(self, statement: ir.Collective) -> str:
        type_ = statement.value.type
        if isinstance(statement, Shuffle):
            assert isinstance(statement.value, ir.Op)
            value, distance = map(self.text, statement.value.args)
            carried, mask = type_ if type_.bits >= 32 else I32, self.lane_mask(statement.lanes)
            shuffle = self.unit.helper("shuffle", "shuffle", carried)
            return f"({type_}){shuffle}({mask}, ({carried})({value}), {distance})"
        function, value = cooperation.collective(self.unit, statement, self.threads), self.text(statement.value)
        if self.unit.dialect.shuffles:
            return f"{function}({value})"
        if type_ not in self.slots:
            self.slots[type_] = self.names.fresh("slots")
        return f"{function}({value}, {self.slots[type_]})"

    # Statements

    def declare(self, var: ir.Var) -> str:
        self.expressions.names[var] = self.names.fresh(var.name)
        return f"{self.unit.scalar(var.type)} {self.expressions.names[var]}"

    def define(self, var: ir.Var, value: str) -> str:
        return f"{'' if var.mutable else 'const '}{self.declare(var)} = {value};"

    def block(self, block: ir.Block, ending: frozenset[ir.Label], jump: str | None) -> Lines:
        """The end of the block is also that of the scopes `ending`, and `jump` is a statement that goes there."""
        runs = [(memory, list(run)) for memory, run in groupby(block, _wide_access)]
        for run_number, (memory, run) in enumerate(runs, 1):
            if memory:
                yield from self.wide(memory, run)
                continue
            for number, statement in enumerate(run, 1):
                last = run_number == len(runs) and number == len(run)
                yield from self.statement(statement, ending if last else frozenset(), jump if last else None)

    def statement(self, statement: ir.Statement, ending: frozenset[ir.Label], jump: str | None) -> Lines:
        match statement:
            case ir.Let(var, value):
                self.learn(var, value)
                yield self.define(var, self.text(value))
            case ir.Assign(var, value):
                yield f"{self.text(var)} = {self.text(value)};"
            case ir.Allocate(memory):
                self.memories[memory] = self.names.fresh(memory.name)
                yield f"{self.unit.stored(memory.element)} {self.memories[memory]}[{constant_size(memory)}];"
            case AddressOf(var, place) if place.memory.space == ir.Space.PRIVATE:
                self.expressions.names[var] = f"&{self.place(place)}"
            case AddressOf(var, place):
                space = "shared" if place.memory.space == ir.Space.LOCAL else "global"
                yield self.define(var, f"({var.type})__cvta_generic_to_{space}(&{self.place(place)})")
            case ir.Load(var, place):
                if place.memory.space == ir.Space.ARGUMENT:
                    self.expressions.arguments.add(var)
                yield self.define(var, self.loaded(place, var.type))
            case ir.Store(place, value):
                yield self.guarded(place, f"{self.place(place)} = {self.text(value)};")
            case ir.Atomic(var, op, place, operands):
                call = Code(self.atomic(op, place, var.type, operands), Binding.UNARY)
                yield self.define(var, self.or_zero(place, call, var.type))
            case ir.Reduce(op, place, value):
                yield self.guarded(place, f"(void){self.atomic(op, place, value.type, [value])};")
            case ir.If():
                yield from self.branches(statement, ending, jump)
            case ir.For() | ir.Loop():
                yield from self.loop(statement, ending)
            case ir.Scope():
                yield from self.scope(statement, ending, jump)
            case ir.Exit(label):
                yield f"{self.exit(label)};"
            case WarpBarrier():
                yield f"{self.unit.dialect.warp_barrier.format(self.lane_mask(statement.lanes))};"
            case ir.Barrier():
                yield f"{self.unit.dialect.barrier};"
            case Instruction(var, value=value):
                function = self.unit.instruction(statement.macro, dict(statement.options))
                text = self.expressions.call(function, *value.args if isinstance(value, ir.Op) else ()).text
                yield self.define(var, text) if statement.has_result else f"{text};"
            case ir.Collective(var):
                yield self.define(var, self.collective(statement))
            case ir.Line(span):
                text = comment(f"{span.line}: {span.source.line(span.line).strip()}")
                if text != self.last_comment:
                    yield text
                    if self.unit.dialect.line_directives:
                        yield directive(span)
                self.last_comment = text
            case ir.Require():
                raise AssertionError("the checks pass replaces each Require")

    def learn(self, var: ir.Var, value: ir.Expr) -> None:
        if var.mutable:
            return
        if var.type.is_integer:
            self.expressions.known.setdefault(var, self.expressions.bounds(value))
        elif var.type.is_float:
            self.expressions.floors[var] = floor_of(value, self.expressions.floors)
        if variables_in(value) <= self.invariant:
            self.invariant.add(var)

    def branches(self, statement: ir.If, ending: frozenset[ir.Label], jump: str | None) -> Lines:
        condition = self.text(statement.condition)
        yield f"if (KRN_RARELY({condition})) {{" if is_seldom(statement) else f"if ({condition}) {{"
        yield from _indented(self.block(statement.then, ending, jump))
        if statement.otherwise:
            yield "} else {"
            yield from _indented(self.block(statement.otherwise, ending, jump))
        yield "}"

    def loop(self, statement: ir.For | ir.Loop, ending: frozenset[ir.Label]) -> Lines:
        if isinstance(statement, ir.Loop):
            yield "for (;;) {"
        else:
            var, begin, end = statement.var, statement.begin, statement.end
            first = self.expressions.bounds(begin)[0]
            self.expressions.known[var] = (first, max(first, self.expressions.bounds(end)[1] - 1))
            start, limit = f"{self.declare(var)} = {self.text(begin)}", self.expressions.code(end)
            if variables_in(end) & assigned_in(statement.body):
                name = self.names.fresh(f"{var.name}_end")
                start, limit = f"{start}, {name} = {limit.text}", Code(name)
            if isinstance(statement, Unrolled | Rolled):
                yield "#pragma unroll" + " 1" * isinstance(statement, Rolled)
            yield f"for ({start}; {infix('lt', self.expressions.code(var), limit).text}; ++{self.text(var)}) {{"
        outer, self.jumps = self.jumps, dict.fromkeys(ending, "break")
        yield from _indented(self.block(statement.body, frozenset(), "continue"))
        self.jumps = outer
        yield "}"

    def scope(self, statement: ir.Scope, ending: frozenset[ir.Label], jump: str | None) -> Lines:
        label = statement.label
        if jump == "return":
            self.returns |= {label}
        elif jump:
            self.jumps[label] = jump
        lines = list(self.block(statement.body, ending | {label}, jump))
        if label in self.labels:  # the braces keep a `goto` from passing a declaration
            lines = ["{", *_indented(iter(lines)), "}", f"{self.labels.pop(label)}:;"]
        yield from lines

    def exit(self, label: ir.Label) -> str:
        if label in self.jumps:
            return self.jumps[label]
        if label in self.returns:
            return "return"
        if label not in self.labels:
            self.labels[label] = self.names.fresh(f"after_{label.name}")
        return f"goto {self.labels[label]}"
