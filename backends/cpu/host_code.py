"""The host IR as one LLVM function, so that a program's loops run without Python.

All of its state lies in an array of words. For what it cannot do, such as allocating or compiling, it stores where to
go on, and returns a `Stop`. It also stops every 65 ms, so that its caller can handle signals.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count
from typing import ClassVar

from krn.backends.cpu.host_formulas import DECLARATIONS, Formulas
from krn.backends.cpu.native import ROOM
from krn.compiler.formula import Formula
from krn.compiler.program import host
from krn.compiler.program.calls import Calls, extent
from krn.compiler.records import FAULT_OWNER
from krn.dsl.layout import size_of
from krn.dsl.types import Scalar

# A launch's table has the number of its entries, and the one that it took last. Each has a kernel's two functions, and
# then the facts that it serves.
COUNT, LAST = 0, 1
ENTRY_WORDS = 2
FUNCTION = "krn_program"
_SHORT_MICROS, _UNTIMED_TURNS = 64, 7


class Stop(IntEnum):
    DONE = 0
    INTERRUPTED = 1  # this and the next are as `krn_launch` has them
    OUT_OF_MEMORY = 2
    FAULT = 3
    NO_CODE = 4  # the launch's facts are not in its table; it starts over
    OUT_OF_RANGE = 5  # the caller must make this launch
    OTHER = 6  # the caller must do what the statement says


@dataclass(frozen=True)
class Call:
    """Of a launch. The first two are formulas of the program's variables, and the rest of the `integers`."""

    integers: Mapping[str, Formula]
    values: tuple[tuple[int, int, Formula], ...]  # each one's offset and size, and its formula or the name of its bytes
    in_range: Formula
    is_empty: Formula
    facts: tuple[Formula, ...]
    fields: tuple[Formula, ...]
    value_bytes: int


@dataclass
class Layout:
    """Which words of the state hold what."""

    RESUME: ClassVar = 0
    STATEMENT: ClassVar = 1  # the number of the one that it stopped at, or of its last launch
    LAUNCH_ID: ClassVar = 2  # of the last launch
    FAULTS: ClassVar = 3
    TIME: ClassVar = 4  # in microseconds, when it last looked
    TURNS_MADE: ClassVar = 5  # by an outermost loop
    TURNS: ClassVar = 6  # negative if they are not known
    UNTIMED: ClassVar = 7  # turns until it looks at the clock again

    words: int = 8
    variables: dict[str, int] = field(default_factory=dict)
    values: dict[str, int] = field(default_factory=dict)  # the first word of each one's bytes
    buffers: dict[str, int] = field(
        default_factory=dict
    )  # a pointer, a capacity in bytes, and a word that goes with them
    tables: dict[int, int] = field(default_factory=dict)  # a pointer for the `id` of each launch
    # The first words of what the last launch has worked out.
    integers: int = 0
    key: int = 0
    pointers: int = 0
    block_values: int = 0  # the rest of the argument block lies before them

    def take(self, words: int) -> int:
        self.words += words
        return self.words - words


class HostCode(Formulas):
    def __init__(self, calls: Calls, launches: Mapping[int, Call], values: Mapping[str, int], kept_bytes: int) -> None:
        """`values` has the size of each that is no integer. A temporary of more than `kept_bytes` is freed."""
        super().__init__()
        self._calls, self._launches, self._kept_bytes = calls, launches, kept_bytes
        self._places = {id(statement): number for number, statement in enumerate(calls.statements)}
        self._labels, self._resumes = count(), ["start"]
        self._loops: list[tuple[str, str]] = []  # where `continue` and `break` go
        self.layout = layout = Layout()
        layout.values = {name: layout.take(-(-size // 8)) for name, size in values.items()}
        layout.buffers = {name: layout.take(3) for name in calls.elements}
        layout.tables = {key: layout.take(1) for key in launches}
        described = launches.values()
        layout.integers = layout.take(max((len(own.integers) for own in described), default=0))
        layout.key = layout.take(max((len(own.facts) for own in described), default=0))
        layout.pointers = layout.take(1 + max((len(own.operands) for own in calls.launches), default=0))
        layout.take(1 + max((len(own.fields) for own in described), default=0))
        layout.block_values = layout.take(1 + max((own.value_bytes for own in described), default=0) // 8)
        for name, axes in calls.axes.items():
            for axis in range(axes):
                self._place_of(extent(name, axis))
        self._block(calls.program.body)

    @property
    def text(self) -> str:
        cases = " ".join(f"i64 {number}, label %{label}" for number, label in enumerate(self._resumes))
        return "\n".join(
            [
                ROOM,
                DECLARATIONS,
                "declare i32 @gettimeofday(ptr, ptr)",
                "declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)",
                "declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)",
                f"define i32 @{FUNCTION}(ptr %state, ptr %launch, ptr %interrupted, ptr %context) nounwind {{",
                "entry:",
                "  %time = alloca { i64, i32 }, align 16",
                "  %resume = load i64, ptr %state",
                f"  switch i64 %resume, label %start [ {cases} ]",
                "start:",
                *self.lines,
                "  ret i32 0",
                "}",
            ]
        )

    # The state

    def _at(self, word: object, base: str = "%state") -> str:
        return self.value(f"getelementptr i64, ptr {base}, i64 {word}")

    def _load(self, word: object, type_: str = "i64", base: str = "%state") -> str:
        return self.value(f"load {type_}, ptr {self._at(word, base)}")

    def _store(self, word: object, value: object, base: str = "%state") -> None:
        self.lines.append(f"  store i64 {value}, ptr {self._at(word, base)}")

    def _place_of(self, variable: str) -> int:
        if variable not in self.layout.variables:
            self.layout.variables[variable] = self.layout.take(1)
        return self.layout.variables[variable]

    def _formula(self, formula: Formula) -> str:
        return self.evaluate(formula, lambda name: self._load(self._place_of(name)))

    # Control

    def _label(self) -> str:
        return f"b{next(self._labels)}"

    def _jump(self, label: str) -> None:
        """What follows is not reached."""
        self.lines += [f"  br label %{label}", f"{self._label()}:"]

    def _enter(self, label: str) -> None:
        self.lines += [f"  br label %{label}", f"{label}:"]

    def _leave_if(self, condition: str, label: str) -> None:
        self.lines += [f"  br i1 {condition}, label %{label}, label %{(onward := self._label())}", f"{onward}:"]

    @contextmanager
    def _when(self, condition: str) -> Iterator[None]:
        then, after = self._label(), self._label()
        self.lines += [f"  br i1 {condition}, label %{then}, label %{after}", f"{then}:"]
        yield
        self._enter(after)

    def _stop(self, statement: host.Statement, stop: object = Stop.OTHER.value, resume: str | None = None) -> None:
        """Goes on at `resume`, or else here."""
        onward = self._label()
        self._resumes.append(resume or onward)
        self._store(Layout.RESUME, len(self._resumes) - 1)
        self._store(Layout.STATEMENT, self._places[id(statement)])
        self.lines += [f"  ret i32 {stop}", f"{onward}:"]

    # Statements

    def _block(self, block: host.Block) -> None:
        for statement in block:
            self._statement(statement)

    def _statement(self, statement: host.Statement) -> None:
        buffers = self.layout.buffers
        match statement:
            case host.Set(name, value):
                self._store(self._place_of(name), self._formula(value))
            case host.Fetch(name, cell):
                self._store(self._place_of(name), self._fetched(cell))
            case host.Guard(condition):
                with self._when(self.test("eq", self._formula(condition), 0)):
                    self._stop(statement)
            case host.Allocate(name, dims):
                for axis, length in enumerate(list(map(self._formula, dims))):
                    self._store(self._place_of(extent(name, axis)), length)
                with self._when(self.test("sgt", self._bytes_of(name), self._load(buffers[name] + 1))):
                    self._stop(statement)
            case host.Free(name):
                with self._when(self.test("sgt", self._load(buffers[name] + 1), self._kept_bytes)):
                    self._stop(statement)
            case host.Fill(name):
                self._fill(self._load(buffers[name], "ptr"), self._bytes_of(name), self._calls.filling(statement))
            case host.Swap(first, second):
                for one, other in ((buffers[first] + word, buffers[second] + word) for word in range(3)):
                    here, there = self._load(one), self._load(other)
                    self._store(one, there)
                    self._store(other, here)
            case host.Launch():
                self._launch(statement, self._launches[id(statement)])
            case host.If(condition, then, otherwise):
                after = self._label()
                with self._when(self.test("ne", self._formula(condition), 0)):
                    self._block(then)
                    self._jump(after)
                self._block(otherwise)
                self._enter(after)
            case host.For() | host.Loop():
                self._loop(statement)
            case host.Jump("return"):
                self.lines += ["  ret i32 0", f"{self._label()}:"]
            case host.Jump(kind):
                self._jump(self._loops[-1][kind == "break"])

    def _fill(self, pointer: str, size: str, pattern: bytes) -> None:
        if len(set(pattern)) == 1:
            self.lines.append(f"  call void @llvm.memset.p0.i64(ptr {pointer}, i8 {pattern[0]}, i64 {size}, i1 false)")
            return
        before, head, body, after = (self._label() for _ in range(4))
        self._enter(before)
        self._enter(head)
        offset = self.value(f"phi i64 [ 0, %{before} ], [ %{head}.next, %{body} ]")
        self.lines += [f"  br i1 {self.test('slt', offset, size)}, label %{body}, label %{after}", f"{body}:"]
        target = self.value(f"getelementptr i8, ptr {pointer}, i64 {offset}")
        self.lines.append(f"  store i{8 * len(pattern)} u0x{pattern[::-1].hex()}, ptr {target}, align 1")
        self.lines += [f"  %{head}.next = add i64 {offset}, {len(pattern)}", f"  br label %{head}", f"{after}:"]

    def _bytes_of(self, buffer: str) -> str:
        lengths = (extent(buffer, axis) for axis in range(self._calls.axes[buffer]))
        return self._formula(("mul", size_of(self._calls.elements[buffer]), *lengths))

    def _fetched(self, cell: str) -> str:
        type_ = self._calls.elements[cell]
        assert isinstance(type_, Scalar)
        bits = 8 * size_of(type_)
        value = self.value(f"load i{bits}, ptr {self._load(self.layout.buffers[cell], 'ptr')}")
        if type_.kind == "bool":
            return self.value(f"zext i1 {self.value(f'icmp ne i8 {value}, 0')} to i64")
        return value if bits == 64 else self.value(f"{'s' if type_.is_signed else 'z'}ext i{bits} {value} to i64")

    def _loop(self, loop: host.For | host.Loop) -> None:
        head, turned, after = self._label(), self._label(), self._label()
        left, step = self.layout.take(1), self.layout.take(1)
        if isinstance(loop, host.For):
            begin, end, stride = map(self._formula, (loop.begin, loop.end, loop.step))
            self._store(self._place_of(loop.name), begin)
            self._store(step, stride)
            self._store(left, turns := self._turns(begin, end, stride))
        if not self._loops:
            self._store(Layout.TURNS_MADE, 0)
            self._store(Layout.TURNS, turns if isinstance(loop, host.For) else -1)
        self._enter(head)
        if isinstance(loop, host.For):
            self._leave_if(self.test("eq", self._load(left), 0), after)
        self._loops.append((turned, after))
        self._block(loop.body)
        self._loops.pop()
        self._enter(turned)
        if isinstance(loop, host.For):
            self._add(self._place_of(loop.name), self._load(step))
            self._add(left, -1)
        if not self._loops:
            self._add(Layout.TURNS_MADE, 1)
        self._stop_on_tick(loop)
        self._jump(head)
        self._enter(after)

    def _add(self, word: int, amount: object) -> str:
        self._store(word, total := self.op("add", self._load(word), amount))
        return total

    def _turns(self, begin: str, end: str, step: str) -> str:
        """As a u64."""
        rises = self.test("sgt", step, 0)
        low, high = self.select(rises, begin, end), self.select(rises, end, begin)
        pace = self.select(rises, step, self.op("sub", 0, step))
        last = self.op("udiv", self.op("sub", self.op("sub", high, low), 1), pace)
        return self.select(self.test("slt", low, high), self.op("add", last, 1), 0)

    def _stop_on_tick(self, loop: host.Statement) -> None:
        """While turns are short, it looks at the clock only after every few of them."""
        with self._when(self.test("slt", self._add(Layout.UNTIMED, -1), 0)):
            self.value("call i32 @gettimeofday(ptr %time, ptr null)")
            micros = self.value(f"zext i32 {self._load(1, 'i32', '%time')} to i64")
            now, last = (
                self.op("add", self.op("mul", self._load(0, base="%time"), 1000000), micros),
                self._load(Layout.TIME),
            )
            self._store(Layout.TIME, now)
            self._store(
                Layout.UNTIMED,
                self.select(self.test("ult", self.op("sub", now, last), _SHORT_MICROS), _UNTIMED_TURNS, 0),
            )
            with self._when(self.test("ne", self.op("lshr", self.op("xor", now, last), 16), 0)):
                self._stop(loop)

    def _launch(self, launch: host.Launch, call: Call) -> None:
        layout, start, done = self.layout, self._label(), self._label()
        self._enter(start)
        integers = {name: self._formula(formula) for name, formula in call.integers.items()}
        for number, value in enumerate(integers.values()):
            self._store(layout.integers + number, value)
        self._put_values(call)

        def formula(own: Formula) -> str:
            return self.evaluate(own, integers.__getitem__)

        with self._when(self.test("eq", formula(call.in_range), 0)):
            self._stop(launch, Stop.OUT_OF_RANGE.value, done)
        with self._when(self.test("ne", formula(call.is_empty), 0)):
            self._add(Layout.LAUNCH_ID, 1)
            self._jump(done)
        kernel = self._kernel_for(launch, list(map(formula, call.facts)), start)
        block = layout.block_values - len(call.fields) - 1
        for number, value in enumerate((self._add(Layout.LAUNCH_ID, 1), *map(formula, call.fields))):
            self._store(block + number, value)
        for number, word in enumerate((*(layout.buffers[own.buffer] for own in launch.operands), Layout.FAULTS)):
            self._store(layout.pointers + number, self._load(word))
        arguments = f"ptr {kernel}, ptr {self._at(block)}, ptr {self._at(layout.pointers)}"
        status = self.value(f"call i32 %launch({arguments}, ptr %interrupted, ptr %context)")
        with self._when(self.value(f"icmp ne i32 {status}, 0")):
            self._stop(launch, status, done)
        with self._when(self.test("ne", self._load(FAULT_OWNER, base=self._load(Layout.FAULTS, "ptr")), 0)):
            self._stop(launch, Stop.FAULT.value, done)
        self._enter(done)

    def _put_values(self, call: Call) -> None:
        for offset, size, formula in call.values:
            target = self.value(f"getelementptr i8, ptr %state, i64 {8 * self.layout.block_values + offset}")
            if formula in self.layout.values:
                source = self._at(self.layout.values[str(formula)])
                self.lines.append(
                    f"  call void @llvm.memcpy.p0.p0.i64(ptr {target}, ptr {source}, i64 {size}, i1 false)"
                )
            else:
                value = self._formula(formula)
                value = value if size == 8 else self.value(f"trunc i64 {value} to i{8 * size}")
                self.lines.append(f"  store i{8 * size} {value}, ptr {target}")

    def _kernel_for(self, launch: host.Launch, facts: list[str], start: str) -> str:
        """Searches the table from the entry that it took last, round to that again."""
        table = self._load(self.layout.tables[id(launch)], "ptr")
        entries, last = self._load(COUNT, base=table), self._load(LAST, base=table)
        before, search, onward, found = (self._label() for _ in range(4))
        self._enter(before)
        self._enter(search)
        tried = self.value(f"phi i64 [ 0, %{before} ], [ %{search}.more, %{onward} ]")
        with self._when(self.test("eq", tried, entries)):
            for number, fact in enumerate(facts):
                self._store(self.layout.key + number, fact)
            self._stop(launch, Stop.NO_CODE.value, start)
            self.lines += ["  unreachable", f"{self._label()}:"]
        ahead = self.op("add", last, tried)
        taken = self.select(self.test("slt", ahead, entries), ahead, self.op("sub", ahead, entries))
        entry = self._at(self.op("add", self.op("mul", taken, len(facts) + ENTRY_WORDS), 2), table)
        differs = "0"
        for at, fact in enumerate(facts, start=ENTRY_WORDS):
            differs = self.op("or", differs, self.op("xor", fact, self._load(at, base=entry)))
        self.lines += [f"  br i1 {self.test('eq', differs, 0)}, label %{found}, label %{onward}", f"{onward}:"]
        self.lines += [f"  %{search}.more = add i64 {tried}, 1", f"  br label %{search}", f"{found}:"]
        self._store(LAST, taken, table)
        return entry
