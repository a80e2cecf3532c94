"""Turns the host IR into closures, which run it from Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

from krn.compiler.formula import closure
from krn.compiler.program import host
from krn.compiler.program.calls import Calls, extent
from krn.runtime.programs.frames import PROGRESS, Cycle, Frame, Step
from krn.runtime.programs.linking import Link, Variables
from krn.runtime.programs.speculation import Gate, Speculation

_FOR_EVER = 1 << 128


class Interpreter:
    def __init__(self, calls: Calls, links: Mapping[int, Link], gate: Gate | None = None) -> None:
        """`links` has one for the `id` of each launch. With a `gate`, the host runs ahead of predictable loops."""
        self._gate = gate
        self._calls, self._links, self._depth = calls, links, 0
        inside = [own for loop in calls.loops for own in host.walk(loop.body)]
        self._moving = calls.swapped | {own.buffer for own in inside if isinstance(own, host.Allocate)}

    def block(self, block: host.Block) -> Step:
        steps = list(map(self._statement, block))

        def run(frame: Frame) -> str | None:
            for step in steps:
                if jump := step(frame):
                    return jump
            return None

        return steps[0] if len(steps) == 1 else run

    def _statement(self, statement: host.Statement) -> Step:
        match statement:
            case host.Launch():
                return self._launch(self._links[id(statement)])
            case host.Set(name, value):
                value_of = closure(value)
                return lambda frame: frame.variables.__setitem__(name, +value_of(frame.variables))
            case host.Guard():
                holds = closure(statement.condition)
                return lambda frame: None if holds(frame.variables) else frame.fail(statement, frame.variables)
            case host.Swap(first, second):
                return lambda frame: frame.memory.swap(first, second)
            case host.If(condition, then, otherwise):
                holds, yes, no = closure(condition), self.block(then), self.block(otherwise)
                return lambda frame: (yes if holds(frame.variables) else no)(frame)
            case host.For() | host.Loop():
                return self._loop(statement)
            case host.Jump(kind):
                return lambda _: kind
            case host.Fill(name):
                shape_of = closure(("tuple", *(extent(name, axis) for axis in range(self._calls.axes[name]))))
                pattern = self._calls.filling(statement)
                return lambda frame: frame.queue.fill(frame.memory, name, shape_of(frame.variables), pattern)
            case host.Allocate(name, dims):
                return self._allocate(name, closure(("tuple", *dims)))
            case host.Fetch(name, cell):
                return lambda frame: frame.variables.__setitem__(name, frame.queue.fetch(frame.memory, cell))
        return partial(_free, statement.buffer, statement.buffer not in self._moving)

    def _allocate(self, name: str, shape_of: Callable[[Variables], tuple[int, ...]]) -> Step:
        extents = [extent(name, axis) for axis in range(self._calls.axes[name])]

        def run(frame: Frame) -> None:
            shape = shape_of(frame.variables)
            if frame.memory.must_replace(name, shape):
                frame.queue.flush()
            frame.variables.update(zip(extents, shape, strict=True))
            frame.memory.allocate(name, shape)

        return run

    def _launch(self, link: Link) -> Step:
        shapes = {name: closure(own) for name, own in self._calls.shapes(link.launch).items()}

        def run(frame: Frame) -> None:
            variables, memory = frame.variables, frame.memory
            if shapes and memory.has_shapes:
                for name, shape_of in shapes.items():
                    memory.reshape(name, shape_of(variables))
            frame.queue.launch(link, link.arguments(variables, memory.operands), link.where(variables))

        def run_again(frame: Frame) -> None:
            if (arguments := frame.constant.get(link)) is None:
                arguments = frame.constant[link] = link.arguments(frame.variables, frame.memory.operands)
            frame.queue.launch(link, arguments, link.where(frame.variables))

        buffers = {operand.buffer for operand in link.launch.operands}
        is_constant = self._depth and self._calls.varying.isdisjoint(link.names) and self._moving.isdisjoint(buffers)
        return run_again if is_constant and not shapes else run

    def _loop(self, loop: host.For | host.Loop) -> Step:
        is_outermost, self._depth = not self._depth, self._depth + 1
        body, self._depth = self.block(loop.body), self._depth - 1
        name = loop.name if isinstance(loop, host.For) else "loop.turn"
        bounds = closure(("tuple", loop.begin, loop.end, loop.step)) if isinstance(loop, host.For) else None

        gate = self._gate if any(loop is own for own in self._calls.predictable) else None
        period, launches = self._calls.period(loop), sum(isinstance(own, host.Launch) for own in loop.body)

        def run(frame: Frame) -> str | None:
            values = range(_FOR_EVER) if bounds is None else range(*bounds(frame.variables))
            report = PROGRESS.get() if is_outermost else None
            total = None if bounds is None else max(0, -((values.start - values.stop) // values.step))

            def make_turns(part: range) -> str | None:
                variables, turn = frame.variables, frame.queue.turn
                for variables[name] in part:
                    if report:
                        report((variables[name] - values.start) // values.step, total)
                    if (jump := body(frame)) and jump != "continue":
                        return jump
                    turn()
                return None

            def make_cycle() -> None:
                for frame.variables[name] in values[:period]:
                    body(frame)

            done = 0
            if period and total:
                for done in frame.queue.repeat(Cycle(make_cycle, period, period * launches), total // period):
                    if report:
                        report(done * period, total)
            left = values[done * period :]
            jump = make_turns(left) if gate is None else Speculation(gate, frame, make_turns).run(left)
            return None if jump == "break" else jump

        return run


def _free(buffer: str, is_constant: bool, frame: Frame) -> None:
    if frame.memory.keeps(buffer):
        return
    frame.queue.flush()
    if is_constant:
        frame.constant.clear()  # which would keep its memory
    frame.memory.free(buffer)
