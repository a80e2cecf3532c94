"""Writes a program of floats together with its twin: Python that makes the same launches one at a time.

It is written for f32, and then given its type. `real` takes the part of a number that has an order.

Each `over` block and fold has a twin too, a kernel with the modes that a user would declare.
"""

import re
from contextlib import contextmanager
from random import Random
from textwrap import indent

import numpy as np

import krn
from krn.dsl.layout import dtype_of
from krn.dsl.types import NUMERICS

KERNELS = """\
fn parts(row: read f32[K], by: f32 = 0.5) -> (f32, f32) {
var total = 0.0;
for k in 0..K { total += by * row[k]; }
let ends = [real(row[0]), real(row[K - 1])];
return (0.01 * total, f32(sum(ends > 0.0 ? ends : sign(ends))));
}
kernel spread(a: read f32[N + 1], c: reduce(+) f32[M] border wrap, s: f32 = 0.125) over (i in 0..N) {
c[i - 3] += s * a[i + 1];
}
kernel smooth(a: read f32[H, W] border RULE, b: write f32[H, W], s: f32) over (y in 0..H, x in 0..W) {
b[y, x] = 0.5 * a[y, x] + sin(real(s)) * 0.1 * (a[y - 1, x] + a[y + 1, x] + a[y, x - 1] + a[y, x + 2]);
}
kernel blend(a: read f32[H, W], b: readwrite f32[H, W], s: f32) over (y in 0..H, x in 0..W) {
b[y, x] = (s - 0.3 * b[y, x]) * 0.1 + 0.7 * a[y, x];
}
kernel gather(a: read f32[H, W], b: write f32[H, W], at: read i64[H], d: i64) over (y in 0..H, x in 0..W) {
b[y, x] = a[at[y] + d, x];
}
kernel columns(a: read f32[H, W], c: reduce(+) f32[W]) over (y in 0..H, x in 0..W) { c[x] += 0.01 * a[y, x]; }
kernel dot(a: read f32[N], b: read f32[N], total: reduce(+) f32) over (i in 0..N) { total += a[i] * b[i]; }
kernel shift(a: read f32[N] border clamp, b: write f32[N], d: i64) over (i in 0..N) { b[i] = a[i + d]; }
"""
HEADER = (
    "u: readwrite f32[H, W] border wrap, v: readwrite f32[H, W] border clamp, w: readwrite f32[W], "
    "h: readwrite f32[3, H, W], at: read i64[H], rate: f32, steps: i64"
)
_PARAMETERS = ", ".join(re.findall(r"(\w+):", HEADER))
_GRID = "y in 0..H, x in 0..W"
# Its domain, its body, and the mode of the grid `A`. `B` is another grid, `S` a float, `K` a row and `T` a `var`.
_BLOCKS = [
    (_GRID, "A[y, x] = S * 0.1 + 0.5 * (B[y - 1, x] - B[y, x + 1]);", "write"),
    (_GRID, "A[y, x] = 0.5 * A[y, x] - 0.1 * B[y + 1, x] + w[x] * 0.01;", "readwrite"),
    ("y in K + 1..H, x in 0..W", "A[y, x] -= 0.1 * A[K, x];", "readwrite"),
    ("y in K..H, x in 0..min(y + 1, W)", "A[y, x] += 0.1 * B[y, x] * cos(real(S));", "readwrite"),
    ("y in 0..H", "A[y, 0] = 0.01 * sum(B[y, j] * w[j] for j in 0..W);", "write"),
    (_GRID, "A[y, x] = 0.5 * B[y, x]; T += 0.01 * B[y, x] * w[x];", "write"),
    (_GRID, "T = max(T, A[y, x]);", "read"),
    ("y in 0..H", "let (first, second) = parts(B[y]); A[y, 1] = first - second;", "write"),
    ("y in 0..H", "A[y + K / 2, 0] = f32(at[y]);", "write"),
]


def arguments(seed, type_):
    def filled(shape):
        parts = random.random((2, *shape)) - 0.4
        return (parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)

    dtype = dtype_of(NUMERICS[type_])
    random = np.random.default_rng(seed)
    rows, columns = random.integers(2, random.choice([6, 40, 300]), 2)
    shapes = {"u": (rows, columns), "v": (rows, columns), "w": (columns,), "h": (3, rows, columns)}
    given = {name: filled(shape) for name, shape in shapes.items()}
    return given | {"at": random.integers(0, rows, rows), "rate": dtype.type(0.3), "steps": int(random.integers(5))}


class Pair:
    """The program is `p`, with the parameters of `HEADER`."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.pick, self.count, self.depth = self.random.choice, 0, 0
        self.type = self.pick(["f32"] * 3 + ["f64", "f16", "bf16", "c64", "c128"])
        self.is_complex = self.type[0] == "c"
        self.source, self.python = (
            KERNELS.replace("RULE", self.pick(["clamp", "wrap", "mirror", "zero", "fill(2)"])),
            "",
        )
        for self.program in ("inner", "p"):
            self.grids, self.floats, self.vars, self.counters = {"u": "wrap", "v": "clamp"}, ["rate"], [], []
            text, python = self.block(self.random.randint(*(1, 3) if self.program == "inner" else (3, 6)))
            self.source += f"program {self.program}({HEADER}) {text}\n"
            self.python += f"def {self.program}({_PARAMETERS}):\n    H, W = u.shape\n{python}"
        part = getattr(NUMERICS[self.type], "part", self.type)
        self.source = self.source.replace("f32", self.type)
        self.source += f"fn real(x: {self.type}) -> {part} {{ return x{'.re' * self.is_complex}; }}\n"

    def run_twin(self, module, given):
        """Raises the `KernelFault` of a launch, with the variables of the loops around it."""
        loops = {}

        def counted(name, values):
            try:
                for loops[name] in values:
                    yield loops[name]
            finally:
                loops.pop(name, None)

        def launch(name, **passed):
            try:
                module[name](**passed)
                krn.sync()
            except krn.KernelFault as fault:
                raise krn.KernelFault(**fault.to_dict() | {"loops": dict(loops)}) from None

        names = {
            "np": np,
            "f32": dtype_of(NUMERICS[self.type]).type,
            "real": np.real,
            "counted": counted,
            "launch": launch,
        }
        exec(self.python, names)
        with np.errstate(all="ignore"):
            names["p"](**given)

    def name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    @contextmanager
    def scope(self):
        outer = self.grids, self.floats, self.vars, self.counters
        self.grids, self.floats, self.vars, self.counters = (own.copy() for own in outer)
        yield
        self.grids, self.floats, self.vars, self.counters = outer

    # Each of these gives the program's text and the twin's. An integer's two are the same.

    def integer(self, length):
        return f"({self.pick([*self.counters, 'steps', '1', 'at[0]'])} + {self.random.randint(0, 2)}) % {length}"

    def float(self, depth=1):
        if depth and self.random.random() < 0.6:
            (a, x), (b, y), op = (
                self.float(0),
                self.float(0),
                self.pick("+-" if self.is_complex else "+-*"),
            )  # NumPy may fuse
            return f"{a} {op} {b}", f"{x} {op} {y}"
        element = f"{self.pick(list(self.grids))}[{self.integer('H')}, 0]"
        own = self.pick([*self.floats, *self.vars, *self.vars, element, f"f32({self.integer(3)})", "f32(0.7)"])
        return own, f"f32({own})"

    def condition(self):
        if self.random.random() < 0.3:
            return (f"{self.integer(2)} == 0",) * 2
        return tuple(f"real({own}) < 0.25" for own in self.float())

    def block(self, count):
        self.depth += 1
        with self.scope():
            pairs = [self.statement() for _ in range(count)]
            pairs += [(f"w[0] = {name};", f"w[0] = {name}") for name in (self.floats + self.vars)[-1:]]
        self.depth -= 1
        return "{\n" + "".join(f"{own}\n" for own, _ in pairs) + "}", indent(
            "".join(f"{own}\n" for _, own in pairs), "    "
        )

    def statement(self):
        kinds = [self.launch, self.over] * 3 + [self.scalar, self.fold, self.swap, self.buffer] * 1
        return self.pick(kinds + [self.loop, self.loop, self.branch] * (self.depth < 3))()

    def launch(self):
        (a, b), (value, twin) = self.random.sample(list(self.grids), 2), self.float()
        layer, part = f"h[{self.integer(3)}]", self.pick(["", "", "[1..H - 1, ..]", f"[.., {self.integer('W')}..W]"])
        row, column, is_faulty = (
            f"{a}[{self.integer('H')}]",
            f"{b}[.., {self.integer('W')}]",
            self.random.random() < 0.3,
        )
        calls = [
            f"smooth(a = {a}{part}, b = {b}{part}, s = $)",
            f"smooth(a = {layer}, b = {b}, s = $)",
            f"blend(a = {a}, b = {self.pick([a, b, layer])}, s = $)",
            f"gather(a = {a}, b = {b}, at = at, d = {self.integer(2) if is_faulty else 0})",
            f"columns(a = {self.pick([a, layer])}, c = w)",
            f"shift(a = {row}, b = w, d = {self.integer(5)} - 2)",
            f"shift(a = {a}[.., 0], b = {column}, d = 1)",
            f"spread(a = {row}, c = w)",
            f"shift(a = {a}.reshaped(H * W), b = {b}.reshaped(H * W), d = {self.integer(5)} - 2)",
            f"smooth(a = {a}.reshaped(W, H), b = {b}.reshaped(W, H), s = $)",
            f"blend(a = {self.pick([a, layer])}, b = {b}.reshaped(H, W), s = $)",
            "columns(a = h.reshaped(3 * H, W), c = w)",
            *(f"dot(a = {row}, b = w, total = {total})" for total in self.vars),
        ]
        if self.program == "p" and self.random.random() < 0.25:
            text = f"inner({a}, {b}, w, h, at, $, {self.integer(3)})"
            if self.random.random() < 0.5:
                text = text.replace(f"{a}, {b}, w, h", "h[0], h[2], w, g")
            twin = f"g = np.zeros_like(h); {text.replace('$', twin)}"
            return f"{{ buffer g: f32[3, H, W]; {text.replace('$', value)}; }}", twin
        call = self.pick(calls)
        name, _, rest = call.replace("..", ":").replace("reshaped", "reshape").replace("$", twin).partition("(")
        return f"{call.replace('$', value)};", f"launch({name!r}, {rest}"

    def twin_kernel(self, domain, body, modes):
        """Declares it, and gives its launch."""
        used, name = set(re.findall(r"\w+", f"{domain} {body}")), self.name("twin")
        declared = {own: f"read f32[H, W] border {rule}" for own, rule in self.grids.items()}
        declared |= {"w": "read f32[W]", "at": "read i64[H]"} | dict.fromkeys(self.floats + self.vars, "f32")
        declared |= dict.fromkeys([*self.counters, "steps"], "i64") | modes
        parameters = [own for own in declared if own in used]
        header = ", ".join(f"{own}: {declared[own]}" for own in parameters)
        self.source += f"kernel {name}({header}) over ({domain}) {{\n{body}\n}}\n"
        passed = (f"{own}={own}" + "[()]" * (own in self.vars and own not in modes) for own in parameters)
        return f"launch({name!r}, {', '.join(passed)})"

    def over(self):
        blocks = [own for own in _BLOCKS if self.vars or "T" not in own[1]]
        blocks = [own for own in blocks if not (self.is_complex and "max(T" in own[1])]
        domain, body, mode = self.pick(blocks)
        (a, b), row, total = self.random.sample(list(self.grids), 2), self.name("k"), self.pick(self.vars or [""])
        words = {"A": a, "B": b, "K": row, "T": total, "S": self.pick(self.floats + self.vars)}
        modes = {a: f"{mode} f32[H, W]" + f" border {self.grids[a]}" * (mode == "read"), row: "i64"}
        modes |= {total: f"reduce({'max' if 'max(T' in body else '+'}) f32"} if "T" in body else {}
        domain, body = (re.sub(r"\b[ABKST]\b", lambda found: words[found[0]], own) for own in (domain, body))
        start = f"{row} = {self.integer('H')}"
        return f"let {start};\nover ({domain}) {{\n{body}\n}}", f"{start}; {self.twin_kernel(domain, body, modes)}"

    def fold(self):
        (a, b), name = self.random.sample(list(self.grids), 2), self.name("s")
        term = self.pick([f"0.01 * {a}[y, x] * {b}[y, x]", f"0.01 * ({a}[y + 1, x] - {self.pick(self.floats)})"])
        fold, update, op, start = self.pick([
            ("sum", f"{name} += {term};", "+", 0), ("min", f"{name} = min({name}, {term});", "min", "np.inf"),
        ][: 2 - self.is_complex])  # fmt: skip
        launch = self.twin_kernel(_GRID, update, {name: f"reduce({op}) f32"})
        self.floats.append(name)
        return (
            f"let {name} = {fold}({term} for {_GRID});",
            f"{name} = np.array(f32({start})); {launch}; {name} = {name}[()]",
        )

    def scalar(self):
        (value, twin), name, kind = self.float(), self.name("s"), self.random.randrange(4)
        if kind == 0:
            place = self.pick([f"{self.pick(list(self.grids))}[{self.integer('H')}, 1]", *self.vars])
            return f"{place} = {value};", f"{place}{'[...]' * (place in self.vars)} = {twin}"
        if kind == 1:
            self.floats.append(name)
            return f"let {name} = {value};", f"{name} = {twin}"
        self.vars.append(name)
        return f"var {name} = {value};", f"{name} = np.array({twin})"

    def swap(self):
        a, b = self.random.sample(list(self.grids), 2)
        return f"swap({a}, {b});", f"{a}[...], {b}[...] = {b}.copy(), {a}.copy()"

    def buffer(self):
        self.grids[name := self.name("g")] = self.pick(["zero", "mirror", "fill(-1)"])
        return f"buffer {name}: f32[H, W] border {self.grids[name]};", f"{name} = np.zeros_like(u)"

    def branch(self):
        condition, twin = self.condition()
        if self.random.random() < 0.4:
            jump = self.pick(["return", *["break", "continue"] * 2 * bool(self.counters)])
            return f"if {condition} {{ {jump}; }}", f"if {twin}: {jump}"
        (then, first), (otherwise, second) = self.block(2), self.block(1)
        return f"if {condition} {then} else {otherwise}", f"if {twin}:\n{first}else:\n{second}"

    def loop(self):
        name, end, (condition, twin) = self.name("t"), self.pick(["steps", "3", self.integer(4)]), self.condition()
        with self.scope():
            self.counters.append(name)
            body, python = self.block(self.random.randint(1, 3))
        if self.random.random() < 0.7:
            body = body[:-1] + "swap(u, v);\n}"
            python += "    u[...], v[...] = v.copy(), u.copy()\n"
            return f"for {name} in 0..{end} {body}", f"for {name} in counted({name!r}, range({end})):\n{python}"
        text = f"var {name} = 0;\nwhile {name} < 3 && {condition} {{ {name} += 1; {body} }}"
        return text, f"{name} = 0\nwhile {name} < 3 and {twin}:\n    {name} += 1\n{python}"
