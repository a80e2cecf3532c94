"""Follows a program's host IR without memory or data, and counts what its steps would do.

A loop is followed until its turns repeat, and the rest is multiplied out. A long one whose turns all differ is sampled.
One whose count depends on data is taken to make one turn, and what each further turn adds is kept apart.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import count, islice, pairwise
from random import Random
from typing import Any, TypeAlias

from krn.compiler.arguments import capacity
from krn.compiler.boxes import Shape
from krn.compiler.formula import Formula, closure, names_in
from krn.compiler.program import host
from krn.compiler.program.calls import Calls, extent
from krn.runtime.compiled.launch_shape import LaunchShape
from krn.runtime.launching.arrangement import Arrangement
from krn.runtime.launching.setting import Setting
from krn.runtime.launching.slots import Integers, Slot
from krn.runtime.programs.linking import Link, Variables, is_integral
from krn.runtime.programs.starting import Start
from krn.runtime.ranks.world import SOLO

LAUNCH, WAIT = "launch", "wait"
Tally: TypeAlias = dict[Hashable, int | Fraction]  # how often each of those two, and each effect of a stage, occurs

_BUDGET = 200_000  # for an outermost loop, in units of `Stage.work`
_SHARES = 16  # a loop inside another has this much less
_LEAD_IN = 6  # turns, after which a loop's plans have settled
_LONGEST_PERIOD = 64
_LEAST_SAMPLES = 6
_MOST_LISTED = 1 << 21  # turns of a loop that must be followed to find its end


class Stage:
    """Is told what a program does to its buffers. Each method that returns something gives the effects to count."""

    def __init__(self) -> None:
        self.work = 0  # how long this has taken, where following a launch costs 1

    def state(self) -> Hashable:
        """All that the effects of later steps depend on."""
        return None

    def allocate(self, name: str, shape: Shape) -> None: ...

    def free(self, name: str) -> None: ...

    def swap(self, first: str, second: str) -> None: ...

    def fill(self, name: str, pattern: bytes) -> None: ...

    def fetch(self, name: str) -> Iterable[Hashable]:
        return ()

    def launch(self, link: Link, integers: Integers) -> Iterable[Hashable]:
        """It has work."""
        return ()


@dataclass
class Outcome:
    total: Tally = field(default_factory=dict)
    each_turn: dict[int, Tally] = field(default_factory=dict)  # by the `id` of each loop whose count depends on data
    first: dict[int, Integers] = field(default_factory=dict)  # by the `id` of each launch: the first that had work
    is_sampled: bool = False
    has_guessed: bool = False  # which way a branch goes that depends on data: the one with more launches
    left_out: set[int] = field(default_factory=set)  # the lines of steps whose sizes depend on data

    @property
    def is_decided(self) -> bool:
        """Whether the arguments alone decide what runs."""
        return not (self.each_turn or self.has_guessed or self.left_out)


@dataclass
class _Running:
    """A loop under way."""

    budget: int
    is_open: bool = False  # data may end it
    must_leave: bool = False  # the next `break` that depends on data is taken


class Rehearsal:
    def __init__(self, launch_shape: LaunchShape, setting: Setting, scalars: Mapping[str, Any], on_ranks: bool) -> None:
        """Raises `LaunchError` as the call would. `scalars` has the known arguments, and the stacks' capacities."""
        specialization, program = launch_shape.specialization, launch_shape.specialization.program
        assert program is not None
        self.launch_shape, self.calls = launch_shape, Calls(program)
        kinds = dict.fromkeys(self.calls.elements, "store" if on_ranks else "pointer")
        kinds |= {own.name: "stack" for own in program.signature.accessors if own.mode == "push"}
        slots = tuple(Slot(kinds[own.name], at) for at, own in enumerate(program.signature.accessors))  # type: ignore[arg-type]
        outer = Arrangement(specialization, setting, SOLO, slots)
        self.links = {id(own): Link(outer, self.calls, own, kinds) for own in self.calls.launches}
        known = {name for name, type_ in specialization.value_block.fields if is_integral(type_) and name in scalars}
        given = {name: int(scalars[name]) for name in known} | launch_shape.values
        given |= {name: scalars[name] for name in map(capacity, kinds) if name in scalars}
        start = Start(self.calls, specialization.title)
        self._start = start.variables(given, launch_shape.shapes)
        self._formulas = {id(own): self._formula_of(own) for own in self.calls.statements}
        self._closures = {key: closure(formula) for key, formula in self._formulas.items()}
        self._needed = self._needed_names()
        inputs = (*program.signature.symbols, *(name for name, _ in specialization.value_block.fields))
        self.missing = [name for name in inputs if name in self._needed and name not in self._start]
        with suppress(KeyError):
            start.check(self._start)

    def _formula_of(self, statement: host.Statement) -> Formula:
        match statement:
            case host.Launch():
                return ("tuple", *self.links[id(statement)].integers)
            case host.For(_, begin, end, step):
                return ("tuple", begin, end, step)
            case host.Allocate(_, dims):
                return ("tuple", *dims)
            case host.Set(_, formula) | host.If(formula) | host.Guard(formula):
                return formula
        return 0

    def _needed_names(self) -> frozenset[str]:
        """Those that control flow, shapes and domains depend on. A counter that is only stored is not among them."""
        statements = self.calls.statements
        found = names_in(*(self._formulas[id(own)] for own in statements if not isinstance(own, host.Set | host.Guard)))
        sets = [own for own in statements if isinstance(own, host.Set)]
        while more := names_in(*(own.value for own in sets if own.name in found)) - found:
            found |= more
        return found

    def stepping(self, kernel: int) -> dict[str, int]:
        """As a run gives it to `LaunchForm.sizes`."""
        longest = max((self._start[symbol] for symbol in self.launch_shape.signature.symbols), default=0)
        launches = (own for own in self.calls.launches if own.kernel == kernel)
        return {name: longest for own in launches for name in self.calls.stepping(own)}

    def run(self, stage: Stage) -> Outcome:
        walk = _Walk(self, stage, dict(self._start), self._closures, self._needed)
        walk.block(self.calls.program.body, walk.outcome.total)
        return walk.outcome


def _add(total: Tally, tallies: Iterable[Tally], times: int | Fraction = 1) -> None:
    for tally in tallies:
        for effect, number in tally.items():
            total[effect] = total.get(effect, 0) + number * times


def _jumps(block: host.Block) -> Iterator[str]:
    """Those that leave the block."""
    for own in block:
        if isinstance(own, host.Jump):
            yield own.kind
        for inner in host.blocks_of(own):
            yield from (kind for kind in _jumps(inner) if isinstance(own, host.If) or kind == "return")


class _Walk:
    """A variable that depends on data has no entry. Without a tally, steps only set the variables."""

    def __init__(
        self,
        rehearsal: Rehearsal,
        stage: Stage,
        variables: Variables,
        closures: Mapping[int, Callable[[Variables], Any]],
        needed: frozenset[str],
    ) -> None:
        self.outcome, self._calls, self._links = Outcome(), rehearsal.calls, rehearsal.links
        self._stage, self._variables, self._closures, self._needed = stage, variables, closures, needed
        self._in_order, self._random = sorted(needed), Random(0)
        self._loops = [_Running(_BUDGET * _SHARES)]
        sets = Counter(own.name for own in self._calls.statements if isinstance(own, host.Set | host.Fetch))
        self._carried = {  # from one turn to the next
            id(loop): [name for name in self._set_in(loop.body) if sets[name] > 1] for loop in self._calls.loops
        }
        self._may_end = {id(loop) for loop in self._calls.loops if set(_jumps(loop.body)) - {"continue"}}

    def _set_in(self, block: host.Block) -> list[str]:
        return sorted({own.name for own in host.walk(block) if isinstance(own, host.Set | host.Fetch)} & self._needed)

    def _forget(self, block: host.Block) -> None:
        for name in self._set_in(block):
            self._variables.pop(name, None)

    def _value(self, statement: host.Statement) -> Any:
        try:
            return self._closures[id(statement)](self._variables)
        except KeyError:
            return None

    def _set(self, name: str, value: int | None) -> None:
        if value is None:
            self._variables.pop(name, None)
        else:
            self._variables[name] = +value

    def block(self, block: host.Block, tally: Tally | None) -> str | None:
        """Gives the kind of a jump that is under way."""
        for own in block:
            jump = None
            if isinstance(own, host.Launch):
                if tally is not None:
                    self._count(tally, LAUNCH, *self._launch(own))
            elif isinstance(own, host.Set):
                if own.name in self._needed:
                    self._set(own.name, self._value(own))
            elif isinstance(own, host.If):
                jump = self._branch(own, tally)
            elif isinstance(own, host.For | host.Loop):
                jump = self._loop(own, tally)
            elif isinstance(own, host.Jump):
                jump = own.kind
            elif isinstance(own, host.Guard):
                jump = "return" if self._value(own) == 0 else None
            elif tally is not None:
                self._touch(own, tally)
            if jump:
                return jump
        return None

    def _count(self, tally: Tally, *effects: Hashable) -> None:
        self._stage.work += 1
        for effect in effects:
            tally[effect] = tally.get(effect, 0) + 1

    def _launch(self, launch: host.Launch) -> Iterable[Hashable]:
        link = self._links[id(launch)]
        if (integers := self._value(launch)) is None:
            self.outcome.left_out.add(launch.span.line)
        elif link.arrangement.has_work(integers):
            self.outcome.first.setdefault(id(launch), integers)
            return self._stage.launch(link, integers)
        return ()

    def _touch(self, statement: host.Statement, tally: Tally) -> None:
        match statement:
            case host.Fetch(name, cell):
                self._set(name, None)
                self._count(tally, WAIT, *self._stage.fetch(cell))
            case host.Allocate(name, dims):
                shape = self._value(statement)
                for axis in range(len(dims)):
                    self._set(extent(name, axis), shape and shape[axis])
                self._stage.allocate(name, (0,) * len(dims) if shape is None else shape)
            case host.Free(name):
                self._stage.free(name)
            case host.Fill(name):
                self._stage.fill(name, self._calls.filling(statement))
            case host.Swap(first, second):
                self._stage.swap(first, second)

    def _branch(self, branch: host.If, tally: Tally | None) -> str | None:
        if (holds := self._value(branch)) is not None:
            return self.block(branch.then if holds else branch.otherwise, tally)
        sides, loop = [branch.then, branch.otherwise], self._loops[-1]
        ends = {"break", "return"} if len(self._loops) > 1 else set()
        leaving = [side for side in sides if not ends.isdisjoint(_jumps(side))]
        loop.is_open |= bool(leaving)
        if len(leaving) == 1 and isinstance(leaving[0][-1], host.Jump):
            sides = leaving if loop.must_leave else [side for side in sides if side is not leaving[0]]
        else:
            self.outcome.has_guessed = True
        chosen = max(sides, key=lambda side: (not any(_jumps(side)), _launches_in(side)))
        jump = self.block(chosen, tally)
        for side in sides if len(sides) > 1 else ():
            self._forget(side)
        return jump

    def _loop(self, loop: host.For | host.Loop, tally: Tally | None) -> str | None:
        if tally is None and not self._carried[id(loop)] and "return" not in _jumps(loop.body):
            return None
        running, values = _Running(self._loops[-1].budget // _SHARES), None
        if isinstance(loop, host.For):
            bounds = self._value(loop)
            values, running.is_open = bounds and range(*bounds), bounds is None
        self._loops.append(running)
        jump = self._turns(loop, values, tally)
        self._loops.pop()
        if running.is_open:
            self._forget(loop.body)
        return jump if jump == "return" else None

    def _turn(self, loop: host.For | host.Loop, value: int | None, tally: Tally | None) -> str | None:
        """Gives the jump that ends the loop."""
        if isinstance(loop, host.For):
            self._set(loop.name, value)
        self._stage.work += tally is not None
        jump = self.block(loop.body, tally)
        return None if jump == "continue" else jump

    def _turns(self, loop: host.For | host.Loop, values: range | None, total: Tally | None) -> str | None:
        running, stage = self._loops[-1], self._stage
        length = None if values is None else max(0, -((values.start - values.stop) // values.step))
        limit, tallies, seen = stage.work + running.budget, list[Tally](), dict[Hashable, int]()
        costs = [0, 0]
        for done in count(1) if length is None else range(1, length + 1):
            before, value = stage.work, None if values is None else values[done - 1]
            if total is None:
                if (jump := self._turn(loop, value, None)) or running.is_open or done > _MOST_LISTED:
                    return jump
                continue
            jump = self._turn(loop, value, tally := Tally())
            _add(total, [tally])
            if jump:
                return jump
            period, costs = 0, [costs[1], stage.work - before]
            if done <= _LONGEST_PERIOD:
                key = stage.state(), tuple(map(self._variables.get, self._in_order)), frozenset(tally.items())
                period = done - seen.setdefault(key, done)
            tallies = [*tallies[-_LONGEST_PERIOD:], tally] if done <= _LONGEST_PERIOD or running.is_open else [tally]
            if running.is_open or (period and length is None):
                if period or done >= 2 * _LEAD_IN or done == length:
                    return self._leave_open(loop, done, tallies[-(period or _LEAD_IN) :], total)
            elif period and length is not None and (length - done) % period == 0:
                _add(total, tallies[-period:], (length - done) // period)
                return None
            elif period:
                seen[key] = done
            elif done >= _LEAD_IN and stage.work + min(costs) * (done if length is None else length - done) > limit:
                samples = max(_LEAST_SAMPLES, (limit - stage.work) // (2 * max(costs)))
                if length is None or length - done > 2 * samples + 2:
                    return self._sample(loop, values and values[done:], samples, tallies, total)
        return None

    def _leave_open(self, loop: host.For | host.Loop, done: int, steady: Sequence[Tally], total: Tally) -> str | None:
        """What the first turns did beyond a steady one stays in the total."""
        running, each = self._loops[-1], self.outcome.each_turn.setdefault(id(loop), {})
        each.clear()
        _add(each, steady, Fraction(1, len(steady)))
        _add(total, [each], 1 - done)
        running.is_open = running.must_leave = True
        if isinstance(loop, host.Loop):  # the test that ends it
            self._forget(loop.body)
            jump = self._turn(loop, None, last := Tally())
            _add(total, [last] * bool(jump))
        return None

    def _sample(
        self, loop: host.For | host.Loop, values: range | None, samples: int, latest: Sequence[Tally], total: Tally
    ) -> str | None:
        """Of the remaining turns: one from each of some equal stretches, after the one before it, and then the last."""
        names, starts = self._carried[id(loop)], list[tuple[Any, ...]]()
        length = 0 if values is None else -((values.start - values.stop) // values.step)
        if names or id(loop) in self._may_end or values is None:
            for value in islice(count() if values is None else values, _MOST_LISTED):
                starts.append(tuple(map(self._variables.get, names)))
                if self._turn(loop, value, None):
                    break
            else:
                if len(starts) != length:
                    return self._leave_open(loop, 1, latest, total)
            length = len(starts)

        def turn(at: int, tally: Tally) -> str | None:
            for name, value in zip(names, starts[at] if starts else (), strict=True):
                self._set(name, value)
            return self._turn(loop, None if values is None else values[at], tally)

        samples, last = min(samples, length - 1), -1
        for begin, end in pairwise((length - 1) * k // max(samples, 1) for k in range(samples + 1)):
            self.outcome.is_sampled |= end - begin > 1
            if (at := self._random.randrange(begin, end)) > last + 1:
                turn(at - 1, {})
            turn(last := at, tally := Tally())
            _add(total, [tally], end - begin)
        if length - 2 > last:
            turn(length - 2, {})
        return turn(length - 1, total)


def _launches_in(block: host.Block) -> int:
    return sum(isinstance(own, host.Launch) for own in host.walk(block))
