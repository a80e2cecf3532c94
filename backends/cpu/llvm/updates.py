"""Atomics and reductions into memory. Lanes may collide, so most go one lane at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial

from krn.backends.cpu.llvm.accesses import Accesses, Address
from krn.backends.cpu.llvm.operations import operate
from krn.backends.cpu.llvm.vectors import Mask, Value, Vectors, constant, stored_type
from krn.compiler import build, ir
from krn.compiler.binning import ADD_BINS
from krn.dsl.arithmetic import identity

_Update = Callable[[Address, Sequence[Value]], Value]
_MAX_UNROLLED_LANES = 16


class Updates:
    """Some lane is active at each call. Memory is `shared` if other threads can reach it."""

    def __init__(self, lanes: Vectors, hold: Callable[[Address, int], None] | None = None) -> None:
        """`hold` makes some adjacent elements the thread's own."""
        self.hold = hold
        self.lanes = lanes
        self.out = lanes.out
        self.accesses = Accesses(lanes)

    def atomic(self, op: str, address: Address, operands: Sequence[Value], mask: Mask | None, shared: bool) -> Value:
        """The old values."""
        if self.lanes.width == 1 or (address.stride == 0 and op == "load"):
            return self.one(op, address, operands, shared)
        if address.stride == 0 and op == "add" and address.type.is_integer:
            return self.add_together(address, operands[0], mask, shared)
        if address.stride == 1 and not shared:
            return self.in_place(op, address, operands, mask)
        return self.each_lane(address, operands, mask, shared, lambda at, values: self.one(op, at, values, shared))

    def reduce(self, op: str, address: Address, value: Value, mask: Mask | None, shared: bool) -> None:
        if address.stride == 0 and self.lanes.width > 1:
            self.one(op, address, [self.combined(op, value, mask)], shared)
        else:
            self.atomic(op, address, [value], mask, shared)

    def merged(self, op: str, a: Value, b: Value) -> Value:
        first, second = ir.Var("a", a.type), ir.Var("b", b.type)

        @cache
        def evaluate(expr: ir.Expr) -> Value:
            if isinstance(expr, ir.Op):
                return operate(self.lanes, expr.name, *map(evaluate, expr.args), type_=expr.type)
            return constant(expr.value, expr.type) if isinstance(expr, ir.Const) else a if expr is first else b

        return evaluate(build.combined(op, first, second))

    def neutral_where_idle(self, op: str, value: Value, mask: Mask | None) -> Value:
        neutral = self.lanes.vector(constant(identity(op, value.type), value.type))
        text = self.lanes.blend(mask, self.lanes.type_of(value.type), self.lanes.vector(value), neutral)
        return Value(value.type, text, None)

    def combined(self, op: str, value: Value, mask: Mask | None) -> Value:
        total, width = self.neutral_where_idle(op, value, mask), self.lanes.width
        distance = width // 2
        while distance:
            partners = (lane ^ distance for lane in range(width))
            swapped = self.lanes.shuffle(self.lanes.type_of(value.type), total.text, "poison", partners)
            total, distance = self.merged(op, total, Value(value.type, swapped, None)), distance // 2
        return self.lanes.lane(total, "0")

    def add_together(self, address: Address, value: Value, mask: Mask | None, shared: bool) -> Value:
        """One addition of the lanes' sum. Each lane sees what those before it added."""
        own = running = self.neutral_where_idle("add", value, mask)
        width, distance = self.lanes.width, 1
        while distance < width:
            earlier = (lane - distance if lane >= distance else width for lane in range(width))
            shifted = self.lanes.shuffle(self.lanes.type_of(value.type), running.text, "zeroinitializer", earlier)
            running, distance = operate(self.lanes, "add", running, Value(value.type, shifted, None)), 2 * distance
        old = self.one("add", address, [self.lanes.lane(running, str(width - 1))], shared)
        return operate(self.lanes, "add", old, operate(self.lanes, "sub", running, own))

    def updated(self, op: str, old: Value, operands: Sequence[Value]) -> Value:
        if op == "cas":
            seen, expected = (
                operate(self.lanes, "bitcast", own, type_=own.type.word) if own.type.is_float else own
                for own in (old, operands[0])
            )
            return operate(self.lanes, "select", operate(self.lanes, "eq", seen, expected), operands[1], old)
        return operands[0] if op == "exchange" else self.merged(op, old, operands[0])

    def in_place(self, op: str, address: Address, operands: Sequence[Value], mask: Mask | None) -> Value:
        if self.hold:
            self.hold(address, self.lanes.width if address.stride else 1)
        old = self.accesses.load(address, mask)
        if op != "load":
            self.accesses.store(address, self.updated(op, old, operands), mask)
        return old

    def one(self, op: str, address: Address, operands: Sequence[Value], shared: bool) -> Value:
        if not shared:
            return self.in_place(op, address, operands, None)
        type_, at = address.type, address.base
        element = stored_type(type_)
        if op == "load":
            return Value(type_, self.out.value(f"load atomic {element}, ptr {at} monotonic, align {address.size}"))
        if op == "cas":
            return self.from_bits(address, self.swap(address, *map(self.to_bits, operands))[0])
        if op == "exchange" or (type_.is_integer and op not in ("mul", ADD_BINS)):
            name = {"exchange": "xchg"}.get(op, f"u{op}" if op in ("min", "max") and not type_.is_signed else op)
            return Value(type_, self.out.value(f"atomicrmw {name} ptr {at}, {element} {operands[0].text} monotonic"))
        return self.retried(op, address, operands)

    def to_bits(self, value: Value) -> str:
        text = self.accesses.to_stored(value, wide=False)
        return self.out.value(f"bitcast {stored_type(value.type)} {text} to i{value.type.bits}")

    def from_bits(self, address: Address, bits: str) -> Value:
        text = self.out.value(f"bitcast i{address.type.bits} {bits} to {stored_type(address.type)}")
        return self.accesses.from_stored(address.type, text, wide=False)

    def swap(self, address: Address, expected: str, new: str) -> tuple[str, str]:
        """The old bits, and whether they were as expected."""
        bits = f"i{address.type.bits}"
        pair = self.out.value(f"cmpxchg ptr {address.base}, {bits} {expected}, {bits} {new} monotonic monotonic")
        old, swapped = (self.out.value(f"extractvalue {{ {bits}, i1 }} {pair}, {field}") for field in (0, 1))
        return old, swapped

    def retried(self, op: str, address: Address, operands: Sequence[Value]) -> Value:
        again, done = self.out.name("retry"), self.out.name("updated")
        self.out.enter(again)
        bits = f"i{address.type.bits}"
        seen = self.out.value(f"load atomic {bits}, ptr {address.base} monotonic, align {address.size}")
        old = self.from_bits(address, seen)
        new = self.to_bits(self.updated(op, old, operands))
        self.out.go_on_if(self.out.value(f"icmp ne {bits} {new}, {seen}"), done)
        self.out.branch(self.swap(address, seen, new)[1], done, again)
        self.out.start(done)
        return old

    def each_lane(
        self, address: Address, operands: Sequence[Value], mask: Mask | None, shared: bool, update: _Update
    ) -> Value:
        element, lanes, out = stored_type(address.type), self.lanes, self.out
        results = out.slot(lanes.of(element))
        out.do(f"store {lanes.of(element)} zeroinitializer, ptr {results}")
        columns = [*([address.offsets] if address.offsets else []), *operands]

        def visit(number: str, values: list[Value]) -> None:
            if address.offsets:
                offset = f"i{address.offsets.type.bits} {values.pop(0).text}"
            else:
                offset = f"i64 {out.value(f'mul i64 {number}, {address.stride}')}"
            at = out.value(f"getelementptr {element}, ptr {address.base}, {offset}")
            old = self.accesses.to_stored(update(Address(address.type, at, 0), values), wide=False)
            out.do(f"store {element} {old}, ptr {out.value(f'getelementptr {element}, ptr {results}, i64 {number}')}")

        if mask is None and (lanes.width <= _MAX_UNROLLED_LANES or not shared):
            spilled = [self.spill(value) if lanes.target.is_amd else partial(self.lane, value) for value in columns]
            for number in map(str, range(lanes.width)):
                visit(number, [lane(number) for lane in spilled])
        else:
            self.loop_over_active(mask, columns, visit)
        return self.accesses.from_stored(address.type, out.value(f"load {lanes.of(element)}, ptr {results}"), wide=True)

    def loop_over_active(
        self, mask: Mask | None, columns: Sequence[Value], visit: Callable[[str, list[Value]], None]
    ) -> None:
        out = self.out
        spilled = list(map(self.spill, columns))
        waiting = out.slot("i64")
        out.do(f"store i64 {self.lanes.bits(mask)}, ptr {waiting}")
        turn, done = out.name("lane"), out.name("lanes.done")
        out.enter(turn)
        bits = out.value(f"load i64, ptr {waiting}")
        number = out.call("i64", "llvm.cttz.i64", ("i64", bits), ("i1", "true"))
        visit(number, [lane(number) for lane in spilled])
        rest = out.value(f"and i64 {bits}, {out.value(f'sub i64 {bits}, 1')}")
        out.do(f"store i64 {rest}, ptr {waiting}")
        out.branch(out.value(f"icmp ne i64 {rest}, 0"), turn, done)
        out.start(done)

    def lane(self, value: Value, number: str) -> Value:
        return value if value.is_uniform else self.lanes.lane(value, number)

    def spill(self, value: Value) -> Callable[[str], Value]:
        """Gives a lane's value by its number, through memory.

        The loads are volatile, or LLVM would extract from the register. AMD's processors then make each update wait for
        the one before, and a histogram takes ten times as long.
        """
        if value.is_uniform:
            return lambda number: value
        element = stored_type(value.type)
        column = Address(value.type, self.out.slot(self.lanes.of(element)), 1)
        self.accesses.store(column, value, None)

        def lane(number: str) -> Value:
            text = self.out.value(f"load volatile {element}, ptr {self.accesses.moved(column, number)}")
            return self.accesses.from_stored(value.type, text, wide=False)

        return lane
