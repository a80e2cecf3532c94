"""Control flow. A uniform branch stays a branch; where lanes part, each side runs under a mask.

Lanes that leave early wait at a join. When the last active lane has left, control goes to the nearest join at which
some may be waiting. So no code runs without an active lane, and uniform loads and stores need no test.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from krn.backends.cpu.llvm.blending import with_overwrites
from krn.backends.cpu.llvm.operations import operate
from krn.backends.cpu.llvm.records import Records
from krn.backends.cpu.llvm.squares import transpose
from krn.backends.cpu.llvm.state import UNIFORM, State
from krn.backends.cpu.llvm.sums import ThreadSum
from krn.backends.cpu.llvm.vectors import Mask, Value, Vectors, constant, scalar_type
from krn.backends.cpu.lowering.cost import own_cost
from krn.backends.cpu.lowering.plan import Lanes
from krn.backends.cpu.lowering.reductions import SettleSum, StartSum
from krn.backends.cpu.lowering.transposes import Square
from krn.compiler import build, ir
from krn.compiler.linear import linear
from krn.compiler.nest.interleaving import Shares
from krn.compiler.nest.order import distances
from krn.compiler.nest.strides import buffer_accesses
from krn.compiler.traverse import exits_of, is_seldom, walk
from krn.compiler.uniformity import variation
from krn.dsl.types import I32, I64

_FUEL = 1 << 21  # about how many cycles pass between two questions whether to stop
_MAX_UNBRANCHED_COST = 12
_MAX_UNPOLLED_TRIPS = 1 << 16
_MAX_STEPPED = 12  # accesses in a body
_MAX_SINGLY = 64  # accesses in a body; with more, loads lane by lane would take long to compile


@dataclass(frozen=True)
class _Join:
    block: str
    entered: Mask | None
    arrivals: str | None  # a slot that gathers the lanes, if some of those that entered may not come


class Control:
    def __init__(self, state: State, stop: str | None) -> None:
        """`stop` is the block to go to when the launch is cancelled. Without it, loops run to their end."""
        self.state = state
        self.out = state.out
        self._stop = stop
        self._fuel = self.out.slot("i64")
        self.out.do(f"store i64 {_FUEL}, ptr {self._fuel}")
        self._scopes: dict[ir.Label, _Join] = {}
        self._resume: list[str] = []

    @property
    def lanes(self) -> Vectors:
        return self.state.lanes

    def block(self, block: ir.Block) -> None:
        statements = list(with_overwrites(block))
        records = Records(self.state, statements)
        for position, statement in enumerate(statements):
            match statement:
                case ir.Load() | ir.Store() if records.takes(position, statement):
                    pass
                case Lanes():
                    self.lanes_loop(statement)
                case Square():
                    transpose(self.state, statement)
                case StartSum(memory):
                    self.state.sums[memory] = ThreadSum(self.state, statement, _run_to_the_end)
                case SettleSum(memory):
                    self.state.sums[memory].settle()
                case ir.If():
                    self.branch(statement)
                case ir.For():
                    self.counted_loop(statement)
                case ir.Loop(body):
                    with self.repeated(self.loses_lanes(body), polled_cost=own_cost(body)):
                        self.block(body)
                    self.out.start(self.out.name("unreachable"))
                case ir.Scope():
                    self.scope(statement)
                case ir.Exit(label):
                    self.exit(label)
                case ir.Line(span):
                    self.out.mark(span)
                case ir.Barrier() | ir.Collective() | ir.Require():
                    raise AssertionError(f"{type(statement).__name__} in a schedule")
                case _:
                    self.state.simple(statement)

    # Joins

    def loses_lanes(self, block: ir.Block) -> bool:
        divergent = self.state.variation.divergent_labels
        return bool(divergent) and not divergent.isdisjoint(exits_of(block))

    def open_join(self, statement: ir.Statement) -> _Join:
        arrivals = self.out.slot(self.lanes.mask_type) if self.loses_lanes((statement,)) else None
        if arrivals:
            self.out.do(f"store {self.lanes.mask_type} zeroinitializer, ptr {arrivals}")
        return _Join(self.out.name("join"), self.state.mask, arrivals)

    def arrive(self, join: _Join, mask: Mask | None) -> None:
        if join.arrivals:
            type_ = self.lanes.mask_type
            before = self.out.value(f"load {type_}, ptr {join.arrivals}")
            after = self.out.value(f"or {type_} {before}, {self.lanes.kept(mask).text}")
            self.out.do(f"store {type_} {after}, ptr {join.arrivals}")

    def close_join(self, join: _Join) -> None:
        self.out.enter(join.block)
        self.state.mask = join.entered
        if join.arrivals:
            self.go_on_with(Mask(self.out.value(f"load {self.lanes.mask_type}, ptr {join.arrivals}")))

    def go_on_with(self, mask: Mask) -> None:
        self.out.go_on_if(self.lanes.any(mask), self._resume[-1])
        self.state.mask = mask

    @contextmanager
    def resuming_at(self, block: str) -> Iterator[None]:
        self._resume.append(block)
        yield
        self._resume.pop()

    def scope(self, statement: ir.Scope) -> None:
        join = self._scopes[statement.label] = self.open_join(statement)
        if statement.label in self.state.variation.divergent_labels:
            with self.resuming_at(join.block):
                self.block(statement.body)
        else:
            self.block(statement.body)
        self.arrive(join, self.state.mask)
        self.close_join(join)

    def exit(self, label: ir.Label) -> None:
        join = self._scopes[label]
        self.arrive(join, self.state.mask)
        self.out.jump(self._resume[-1] if label in self.state.variation.divergent_labels else join.block)
        self.out.start(self.out.name("unreachable"))

    # Branches

    def branch(self, statement: ir.If) -> None:
        condition = self.state.evaluate(statement.condition)
        if condition.is_uniform:
            self.uniform_branch(statement, condition.text)
            return
        entered, lanes = self.state.mask, self.lanes
        taken = lanes.kept(lanes.restrict(entered, lanes.vector(condition)))
        arms = [(statement.then, taken), (statement.otherwise, lanes.without(entered, taken))]
        if (early := _only_exit(statement.then)) and not statement.otherwise:
            self.arrive(self._scopes[early], taken)
            self.go_on_with(arms[1][1])
            return
        join = self.open_join(statement)
        for body, mask in arms:
            self.state.mask = mask
            rare = is_seldom(statement) and body is statement.then
            if not rare and _runs_without_lanes(body):
                self.block(body)
                self.arrive(join, mask)
                continue
            after = self.out.name("arm.done")
            self.out.go_on_if(lanes.any(mask), after, rare)
            with self.resuming_at(after):
                self.block(body)
            self.arrive(join, self.state.mask)
            self.out.enter(after)
        self.close_join(join)

    def uniform_branch(self, statement: ir.If, condition: str) -> None:
        join, otherwise = self.open_join(statement), self.out.name("else")
        self.out.go_on_if(condition, otherwise, is_seldom(statement))
        self.block(statement.then)
        self.arrive(join, self.state.mask)
        self.out.jump(join.block)
        self.out.start(otherwise)
        self.state.mask = join.entered
        self.block(statement.otherwise)
        self.arrive(join, self.state.mask)
        self.close_join(join)

    # Loops

    @contextmanager
    def repeated(self, carries_mask: bool, polled_cost: int | None) -> Iterator[None]:
        type_ = self.lanes.mask_type
        slot = self.out.slot(type_) if carries_mask else None
        if slot:
            self.out.do(f"store {type_} {self.lanes.kept(self.state.mask).text}, ptr {slot}")
        head = self.out.name("loop")
        self.out.enter(head)
        if slot:
            self.state.mask = Mask(self.out.value(f"load {type_}, ptr {slot}"))
        yield
        if slot:
            self.out.do(f"store {type_} {self.lanes.kept(self.state.mask).text}, ptr {slot}")
        if polled_cost is not None and self._stop:
            self.poll(polled_cost, self._stop)
        self.out.jump(head)

    def poll(self, cost: int, stop: str) -> None:
        left = self.out.value(f"sub i64 {self.out.value(f'load i64, ptr {self._fuel}')}, {max(cost, 1)}")
        self.out.do(f"store i64 {left}, ptr {self._fuel}")
        with self.out.only_if(self.out.value(f"icmp slt i64 {left}, 0"), rare=True):
            self.out.do(f"store i64 {_FUEL}, ptr {self._fuel}")
            # `preserve_all` would spare the loop some spills, but LLVM ends such a function with `vzeroupper`.
            stops = self.out.call("i1", "krn_poll", ("ptr", "%worker"))
            self.out.go_on_if(self.out.value(f"xor i1 {stops}, true"), stop)

    def counted_loop(self, loop: ir.For) -> None:
        begin, end = self.state.evaluate(loop.begin), self.state.evaluate(loop.end)
        known = (begin.bounds[0], max(begin.bounds[0], end.bounds[1] - 1))
        counter = ir.Var(loop.var.name, loop.var.type, mutable=True)
        counter_type = scalar_type(counter.type) if begin.is_uniform else self.lanes.type_of(counter.type)
        slot = self.out.slot(counter_type)
        self.out.do(f"store {counter_type} {begin.text if begin.is_uniform else self.lanes.vector(begin)}, ptr {slot}")
        parts = not (begin.is_uniform and end.is_uniform)
        join = self.open_join(loop)
        resume = join.block if parts else self._resume[-1] if self._resume else ""
        cost = own_cost(loop.body) * _polled_trips(loop.body) if _may_run_long(loop) else None
        with self.resuming_at(resume), self.repeated(parts or join.arrivals is not None, cost):
            text = self.out.value(f"load {counter_type}, ptr {slot}")
            at = Value(
                counter.type,
                text,
                0 if begin.is_uniform else None,
                (known[0], max(known[0], end.bounds[1], begin.bounds[1])),
            )
            self.leave_unless(operate(self.lanes, "lt", at, end), join)
            self.state.define(loop.var, replace(at, known=known))
            self.block(loop.body)
            following = operate(self.lanes, "add", replace(at, known=known), constant(1, counter.type))
            self.out.do(f"store {counter_type} {following.text}, ptr {slot}")
        self.out.start(self.out.name("unreachable"))
        self.close_join(join)

    def leave_unless(self, condition: Value, join: _Join) -> None:
        if condition.is_uniform:
            with self.out.only_if(self.out.value(f"xor i1 {condition.text}, true")):
                self.arrive(join, self.state.mask)
                self.out.jump(join.block)
                self.out.start(self.out.name("unreachable"))
            return
        staying = self.lanes.kept(self.lanes.restrict(self.state.mask, condition.text))
        self.arrive(join, self.lanes.without(self.state.mask, staying))
        self.go_on_with(staying)

    def lanes_loop(self, loop: Lanes) -> None:
        state, out, outside = self.state, self.out, self.lanes
        assert outside.width == 1 and state.variation is UNIFORM
        begin, end = state.evaluate(loop.begin), state.evaluate(loop.end)
        known = (begin.bounds[0], max(begin.bounds[0], end.bounds[1] - 1))
        slot, done = out.slot("i64"), out.name("lanes.done")
        out.do(f"store i64 {begin.text}, ptr {slot}")
        accesses = len(list(buffer_accesses(loop.body)))
        gathers = not outside.target.has_slow_gathers or loop.is_ragged or accesses > _MAX_SINGLY
        state.lanes = Vectors(out, outside.target, loop.width, loop.mask_bits, gathers)
        shares = loop.shares or Shares((), (), (), (), ())
        seeds = (loop.var, loop.lane, *shares.own, *shares.others)
        state.variation = variation(loop.body + shares.merge, seeds) if loop.width > 1 else UNIFORM
        for own, start in zip(shares.own, shares.starts, strict=True):
            state.define(own, state.evaluate(start))
        out.go_on_if(out.value(f"icmp slt i64 {begin.text}, {end.text}"), done)
        peels = loop.peels and loop.width > 1
        last = out.name("lanes.last")
        if loop.second:
            following, final = out.slot("i64"), out.value(f"sub i64 {end.text}, {loop.width}")
            out.do(f"store i64 {state.evaluate(loop.second).text}, ptr {following}")
        with self.repeated(carries_mask=False, polled_cost=None):
            first = out.value(f"load i64, ptr {slot}")
            left = out.value(f"sub i64 {end.text}, {first}")
            if peels:
                out.go_on_if(out.value(f"icmp uge i64 {left}, {loop.width}"), last)
            # If it saw the counter, LLVM would step a pointer for each row, though they do not fit in registers.
            at = out.opaque(first) if accesses > _MAX_STEPPED else first
            self.one_vector(loop, Value(I64, at, 0, known), None if loop.whole or peels else left)
            if loop.second:
                aligned = out.value(f"load i64, ptr {following}")
                out.do(f"store i64 {out.intrinsic('smin', 'i64', aligned, final)}, ptr {slot}")
                out.do(f"store i64 {out.value(f'add i64 {aligned}, {loop.width}')}, ptr {following}")
                out.go_on_if(out.value(f"icmp slt i64 {first}, {final}"), done)
            else:
                out.do(f"store i64 {out.value(f'add i64 {first}, {loop.width}')}, ptr {slot}")
                out.go_on_if(out.value(f"icmp ugt i64 {left}, {loop.width}"), done)
        if peels:
            out.start(last)
            self.one_vector(loop, Value(I64, first, 0, known), left)
            out.jump(done)
        out.start(done)
        self.combine(shares)
        state.lanes, state.variation = outside, UNIFORM

    def one_vector(self, loop: Lanes, first: Value, left: str | None) -> None:
        """With a count of the iterations that are `left`, lanes past it are idle."""
        state, lanes, step = self.state, self.lanes, int(loop.width > 1)
        state.define(loop.lane, Value(I64, "0", step, (0, loop.width - 1)))
        state.define(loop.var, Value(I64, first.text, step, first.known))
        if step and left:
            count = self.out.intrinsic("umin", "i64", left, str(loop.width))
            within = operate(lanes, "lt", Value(I32, "0", 1), lanes.low_half(Value(I64, count)))
            state.mask = lanes.kept(lanes.mask(within.text))
        self.block(loop.body)
        state.mask = None

    def combine(self, shares: Shares) -> None:
        state, lanes = self.state, self.lanes
        # Whether any lane has failed takes one instruction, and no shuffles.
        failed = (
            shares.may_fail and lanes.width > 1 and lanes.any(lanes.mask(lanes.vector(state.evaluate(shares.own[-1]))))
        )
        for distance in distances(lanes.width) if shares.own else ():
            for own, other in zip(shares.own, shares.others, strict=True):
                picks = (lane ^ distance for lane in range(lanes.width))
                text = lanes.shuffle(lanes.type_of(own.type), lanes.vector(state.evaluate(own)), "poison", picks)
                state.define(other, Value(own.type, text, None))
            self.block(shares.merge)
        for own, result in zip(shares.own, shares.results, strict=True):
            value = state.evaluate(own)
            value = Value(own.type, failed) if failed and own is shares.own[-1] else value
            state.define(result, value if value.is_uniform else lanes.lane(value, "0"))


def _run_to_the_end(state: State, block: ir.Block) -> None:
    Control(state, None).block(block)


def _only_exit(block: ir.Block) -> ir.Label | None:
    statements = [statement for statement in block if not isinstance(statement, ir.Line)]
    return statements[0].label if len(statements) == 1 and isinstance(statements[0], ir.Exit) else None


def _runs_without_lanes(block: ir.Block) -> bool:
    """Whether it is harmless, and cheaper than a test."""
    harmless = all(isinstance(statement, ir.Let | ir.Assign | ir.Line) for statement in block)
    return harmless and own_cost(block) <= _MAX_UNBRANCHED_COST


def _may_run_long(loop: ir.For) -> bool:
    """An innermost loop is short if its count is, or if it walks through memory."""
    if any(isinstance(statement, ir.For | ir.Loop) for statement in walk(loop.body)):
        return True
    trips = build.integer_value(build.sub(loop.end, loop.begin))
    if trips is not None:
        return trips > _MAX_UNPOLLED_TRIPS
    return not any(
        isinstance(statement, ir.Load | ir.Store)
        and statement.place.when == ir.TRUE
        and any(linear(index).coefficient(loop.var) == 1 for index in statement.place.indices)
        for statement in loop.body
    )


def _polled_trips(body: ir.Block) -> int:
    """A guess at how much longer the loops without a poll make a body."""
    unpolled = any(isinstance(statement, ir.For) and not _may_run_long(statement) for statement in walk(body))
    return 256 if unpolled else 1
