"""Writes programs of integers, whose results are exact in any order, and which have no races."""

from contextlib import contextmanager
from random import Random

import numpy as np

LIBRARY = """\
kernel mix(a: read i64[N] border wrap, b: write i64[N], k: i64) over (i in 0..N) { b[i] = (a[i - 1] + a[i] * k) % 101; }
kernel bump(a: readwrite i64[N], k: i64, n: i64) over (i in 0..min(n, N)) { a[i] += k; }
kernel add(a: read i64[N], total: reduce(+) i64) over (i in 0..N) { total += a[i]; }
kernel put(from: read i64, to: write i64) { to = from + 1; }
kernel flip(a: read i64[R, C], b: write i64[C, R], k: i64 = 2) over (r in 0..R, c in 0..C) { b[c, r] = a[r, c] + k; }
program turn(a: readwrite i64[N], k: i64) { buffer b: i64[N]; mix(a, b, k); swap(a, b); }
fn larger(a: i64, b: i64) -> i64 { return a > b ? a : b; }
fn step(x: inout i64) -> i64 { x += 1; return x; }
"""
HEADER = "(a: readwrite i64[N] border wrap, b: readwrite i64[N], h: readwrite i64[3, N], k: i64, out: readwrite i64)"


def arguments(seed):
    random = np.random.default_rng(seed)
    n = int(random.integers(1, 12))
    shapes = {"a": n, "b": n, "h": (3, n), "out": ()}
    return {name: np.array(random.integers(-5, 9, shape)) for name, shape in shapes.items()} | {"k": seed % 4}


def generate(seed):
    """The program is `p`. It has `HEADER`, with N > 0."""
    random = Random(seed)
    inner = _Writer(random, may_call=False).block(random.randint(2, 5))
    outer = _Writer(random, may_call=True).block(random.randint(3, 8))
    return f"{LIBRARY}program inner{HEADER} {inner}\nprogram p{HEADER} {outer}\n"


class _Writer:
    def __init__(self, random, may_call):
        self.random, self.pick, self.may_call = random, random.choice, may_call
        self.lets, self.vars, self.buffers, self.spans = ["k", "N"], [], ["a", "b"], []
        self.count = self.depth = self.loops = 0

    def name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    @contextmanager
    def scope(self, *lets):
        outer = self.lets, self.vars, self.buffers, self.spans
        self.lets, self.vars, self.buffers, self.spans = self.lets + list(lets), *map(list, outer[1:])
        yield
        self.lets, self.vars, self.buffers, self.spans = outer

    def one_of(self, *choices):
        return self.pick(choices)()

    def index(self, length, depth=1):
        return self.value(0) if self.random.random() < 0.02 else f"{self.value(depth - 1)} % {length}"

    def value(self, depth=2):
        if depth <= 0:
            return self.pick([*self.lets[-4:], *self.vars, *self.vars, "k", str(self.random.randint(0, 4))])
        return self.one_of(
            lambda: self.value(0),
            lambda: self.value(0),
            lambda: f"({self.value(depth - 1)} {self.pick('+-+*')} {self.value(depth - 1)})",
            lambda: f"({self.value(depth - 1)} / {self.pick(['2', 'N', f'({self.value(0)} * 2 + 1)'])})",
            lambda: f"({self.condition(depth - 1)} ? {self.value(depth - 1)} : {self.value(depth - 1)})",
            lambda: f"{self.pick(self.buffers)}[{self.index('N', depth)}]",
            lambda: f"{self.pick(self.spans)}[0]" if self.spans else "out",
            lambda: self.fold(depth),
        )

    def fold(self, depth):
        i, j, buffer = self.name("x"), self.name("y"), self.pick(self.buffers)
        range_ = self.pick(
            ["0..N", "0..N", "N - 1..-1 step -2", f"0..N step {self.value(0)} % 3", f"{self.index('N')}..N"]
        )
        with self.scope(i):
            term, test = f"{buffer}[{i}] + {self.value(depth - 1)}", self.pick(["", "", f" if {self.condition(0)}"])
        return self.pick([
            f"sum({term} for {i} in {range_}{test})",
            f"(max({term} for {i} in {range_}{test}) % 7)",
            f"{self.pick(['argmin', 'argmax'])}({term} for {i} in {range_}{test})",
            f"fold(larger, {self.value(0)}, {term} for {i} in {range_}{test})",
            f"sum({term} + {j} for {i} in {range_}, {j} in 0..{self.pick([i, '2', f'{buffer}[{i}] % 2'])}{test})",
            f"i64(any({term} > 3 for {i} in {range_}{test}))",
            f"sum([{term}, {i}] for {i} in {range_})[{self.index(2)}]",
        ])  # fmt: skip

    def condition(self, depth=2):
        if depth > 0 and self.random.random() < 0.3:
            return f"({self.condition(depth - 1)} {self.pick(['&&', '||'])} {self.condition(depth - 1)})"
        return f"{self.value(depth)} % 3 {self.pick(['<', '==', '!=', '>='])} {self.value(0)} % 2"

    def block(self, count, *lets):
        self.depth += 1
        with self.scope(*lets):
            lines = [self.statement() for _ in range(count)]
            lines += [
                f"out = out * 3 + {name};" for name in self.vars[-2:] + self.lets[-1:] if self.random.random() < 0.5
            ]
        self.depth -= 1
        return "{\n" + "\n".join(lines) + "\n}"

    def statement(self):
        simple = [self.declaration] * 3 + [self.assignment] * 3 + [self.over, self.launch] * 2 + [self.other]
        return self.one_of(*simple, *[self.branch, self.loop] * 2 * (self.depth < 3))

    def declaration(self):
        keyword, value = self.pick(["let", "let", "var"]), self.value(self.pick([0, 1, 1, 2]))
        (self.lets if keyword == "let" else self.vars).append(name := self.name("v"))
        return f"{keyword} {name} = {value};"

    def place(self):
        return self.pick([*self.vars, *self.vars, "out", f"{self.pick(self.buffers)}[{self.value(0)} % N]"])

    def assignment(self):
        return f"{self.place()} {self.pick(['=', '+=', '-='])} {self.value(self.pick([0, 1, 2]))};"

    def over(self):
        i, (target, source) = self.name("x"), self.random.sample(self.buffers, 2)
        total, end = self.pick([*self.vars, "out"]), self.pick(["N", "N", self.index("N"), self.index("N")])
        with self.scope(i):
            self.vars = [name for name in self.vars if name != total]
            term = f"{source}[{i}{' - 1' * (source == 'a')}] + {self.value(0)}"
        body = self.pick([
            f"{target}[{i}] = {term};",
            f"{target}[{i}] += {term};",
            f"{total} += {term};",
            f"{total} = max({total}, {term}); {target}[{i}] = 1;",
            f"{target}[({term}) % N] -= 1;",
            f"if {i} == 0 {{ {total} = {term}; }}",
            f"for j in 0..({term}) % 3 {{ h[j, {i}] += 1; }}",
        ])  # fmt: skip
        return f"over ({i} in 0..{end}) {{ {body} }}"

    def launch(self):
        first, second = self.random.sample(self.buffers, 2)
        row, value, scalar = f"h[{self.index(3)}]", self.value(1), self.pick([*self.vars, "out"])
        part = self.pick([first, row, f"{first}[{self.index('N')}..N]", f"h[.., {self.index('N')}]", *self.spans])
        launches = [
            f"mix({first}, {second}, {value});",
            f"mix({self.pick([row, first])}, k = {value}, b = {second});",
            f"bump({part}, {value}, {self.value(1)});",
            f"add({part}, {scalar});",
            f"put({value}, {self.place()});",
            f"swap({first}, {second});",
        ]
        rows = self.pick(["1", "N", "2 - N % 2", "2"])  # the last does not always divide N
        launches += self.random.sample([
            f"bump(h.reshaped(3 * N), {value}, {self.value(1)});",
            f"flip({first}.reshaped({rows}, N / ({rows})), {second}.reshaped(N / ({rows}), {rows}));",
            f"{{ buffer g: i64[N, 3]; flip(h, g, {value}); flip(g.reshaped(3, N), h.reshaped(N, 3)); }}",
            f"turn({self.pick(['h.reshaped(3 * N)', f'{first}.reshaped(N)'])}, {value});",
            f"add(h.reshaped(3 * N), {scalar});",
        ], 3)  # fmt: skip
        if self.may_call:
            launches += [f"inner({first}, {second}, h, {value}, {scalar});"] * 2
            launches += [f"{{ buffer g: i64[3, N]; inner(h[0], h[1 + {self.value(0)} % 2], g, {value}, {scalar}); }}"]
        return self.pick(launches)

    def other(self):
        if (kind := self.random.randrange(5)) == 0:
            text = f"let {self.name('s')} = {self.pick(['b[', f'h[{self.index(3)}, '])}{self.index('N')}..N];"
            self.spans.append(text.split()[1])
            return text
        if kind == 1 and self.vars:
            return f"out += step({self.pick(self.vars)}) + {self.value(1)};"
        if kind == 2:
            return f"assert({self.value(1)} != 4);"
        self.buffers.append(name := self.name("t"))
        return f"buffer {name}: i64[N];"

    def branch(self):
        if self.random.random() < 0.4:
            return (
                f"if {self.condition()} {{ {self.pick(['return', *['break', 'continue'] * 2 * bool(self.loops)])}; }}"
            )
        arms = [f"if {self.condition()} {self.block(self.random.randint(1, 2))}" for _ in range(self.pick([1, 1, 2]))]
        return " else ".join(arms + [self.block(1)] * self.pick([0, 1]))

    def loop(self):
        t, count, test = self.name("t"), self.random.randint(1, 4), self.pick(["", f" && {self.condition()}"])
        range_ = self.pick(["0..3", "0..k", "2..-1 step -1", f"0..{self.index(4)}", f"0..3 step {self.value(0)} % 3"])
        self.loops += 1
        body = self.block(count, t)
        self.loops -= 1
        return self.pick([f"for {t} in {range_} {body}", f"var {t} = 0; while {t} < 3{test} {{ {t} += 1; {body} }}"])
