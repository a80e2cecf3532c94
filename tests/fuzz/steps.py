"""Small kernels with integer parameters in their indices, bounds and guards, and many launches of each."""

import re
from random import Random

import numpy as np

from fuzz.interpreter import evaluate
from krn.compiler import formula
from krn.compiler.signature import SMALL
from krn.dsl import tree

# `@` is a position or a counter, `#` a scalar or a size, `$` a size, `?` a small number and `~` another index.
_INDICES = (
    "@", "@", "@", "@", "#", "?", "@ + #", "@ - #", "@ + ?", "# - @", "$ - 1 - @", "? * @ + #", "@ + @", "# - ? * @",
    "@ * # + @", "@ * # + #", "(@ + ?) * #", "(# * $ + @) * $ + @", "@ / #", "(~) / ?", "(~) % #", "(~) % ?", "(~) % $",
    "@ / # * # + @ % #", "@ + (1 << #)", "@ >> #", "@ << #", "(~) & #", "@ ^ #", "min(~, #)", "max(~, ?)", "abs(~)",
    "clamp(~, 0, $ - 1)", "(% ? ~ : ~)", "i64(i32(~))", "i64(u8(~))", "i64(i32(@) * i32(#))", "i64(u64(~) / u64(#))",
    "i64(at[@])", "i64(at[@]) * # + @", "@ * @", "# / ?", "# % #", "# * # + @", "# / # + @",
)  # fmt: skip
_GUARDS = (
    "~ < $", "~ >= 0", "@ < #", "@ >= #", "@ == #", "@ != #", "@ <= @", "# > ?", "# < #", "@ % 2 == 0", "~ < ~",
    "(@ + #) % ? == 0", "at[@] > 2",
)  # fmt: skip
_RANGES = ("0..$",) * 8 + (
    "s..$",
    "s + 1..$",
    "0..t",
    "0..s + 1",
    "s..t",
    "t..t + 3",
    "0..$ / 2",
    "1..$ - 1",
    "0..$ * $",
)
_LOOPS = ("0..$", "0..#", "0..@", "@..$", "#..$", "#..# + 2", "0..3", "@ * #..(@ + 1) * #", "0..i64(at[@])")
_DIMS = ("N",) * 5 + ("M",) * 4 + ("N * M", "N + 1", "2 * N", "N * M * K", "3", "(N + 1) / 2", "K")
_HUGE = (1 << 30, -(1 << 30), (1 << 30) + 1, (1 << 30) - 1, 1 << 32, (1 << 63) - 1, -(1 << 63), 1 << 62, 63, 64, 256)
LAUNCHES = 12


class _Writer:
    def __init__(self, random):
        self.random, self.pick = random, random.choice
        self.positions = ["i", "j"][: self.pick((0, 1, 1, 1, 1, 2, 2, 2))]
        self.ranks = {name: self.pick((1, 1, 2)) for name in "abc"}
        self.forms = _INDICES[: self.pick((4, 14, 18, len(_INDICES), len(_INDICES)))]

    def filled(self, text, depth=1):
        def one(match):
            match match[0]:
                case "@":
                    return self.pick(self.positions or ["0"])
                case "#" | "$":
                    return self.pick("NM" + "ssttt" * (match[0] == "#"))
                case "?":
                    return self.pick("1223")
                case "~":
                    return self.filled(self.pick(self.forms if depth else _INDICES[:14]), 0)
            return f"({self.guard(0)} ? "

        return re.sub(r"\(% \? |[@#$?~]", one, text)

    def guard(self, depth=1):
        first = self.filled(self.pick(_GUARDS), depth)
        return f"{first} {self.pick(('&&', '||'))} {self.guard(0)}" if self.random.random() < 0.25 else first

    def place(self, name):
        is_own = name != "a" and len(self.positions) >= self.ranks[name] and self.random.random() < 0.4
        indices = self.positions[: self.ranks[name]] if is_own else [self.filled("~") for _ in range(self.ranks[name])]
        return f"{name}[{', '.join(indices)}]"

    def statement(self, depth):
        kind = self.pick(("store", "store", "update", "read") + ("if", "else", "for", "inside", "leave") * bool(depth))
        if kind in ("if", "else"):
            text = f"if {self.guard()} {{ {self.statement(depth - 1)} }}"
            return text + f" else {{ {self.statement(depth - 1)} }}" * (kind == "else")
        if kind == "leave":
            return f"if {self.guard()} {{ return; }}"
        if kind == "inside":
            index = self.filled("~")
            rest = ", 0" * (self.ranks["a"] - 1)
            return f"if {index} >= 0 && {index} < {self.filled('$')} {{ {self.place('b')} = a[{index}{rest}]; }}"
        if kind == "for":
            begin, end = self.filled(self.pick(_LOOPS)).split("..")
            self.positions.append(counter := f"p{depth}")
            body = self.statement(depth - 1)
            self.positions.pop()
            return f"for {counter} in {begin}..{end} {{ {body} }}"
        target, op = ("c", "+=") if kind == "update" else ("b", "=")
        return f"{self.place(target)} {op} {self.place('a' if kind != 'read' else self.pick('abc'))} + 1;"

    def kernel(self):
        ranges = [f"{name} in {self.filled(self.pick(_RANGES))}" for name in self.positions]
        if len(ranges) == 2 and self.random.random() < 0.2:
            ranges[1] = "j in " + self.pick(("i..N", "0..i + 1", "i + clamp(s, -3, 3)..M"))
        domain = f"over ({', '.join(ranges)})" * bool(ranges)
        if len(ranges) == 1 and self.random.random() < 0.15:
            domain = f"over (i in {self.pick(('0..round_up(N, 2)', 's..s + 4', '0..2 * t'))}) group (2)"
        dims = {name: ", ".join(self.pick(_DIMS) for _ in range(rank)) for name, rank in self.ranks.items()}
        border = self.pick(("",) * 6 + tuple(f" border {rule}" for rule in ("zero", "clamp", "wrap", "mirror")))
        body = "\n    ".join(self.statement(2) for _ in range(self.pick((1, 1, 2, 3))))
        return (
            f"kernel k(shape: read u8[N, M, K], at: read i8[N] border zero, a: read i32[{dims['a']}]{border},\n"
            f"    b: readwrite i32[{dims['b']}], c: readwrite i32[{dims['c']}], s: i64, t: i64)\n"
            f"{domain} {{\n    {body}\n}}\n"
        )


def source(seed):
    return _Writer(Random(seed)).kernel()


def scalars(random):
    def step():
        return random.choice(_HUGE) if random.random() < 0.08 else random.choice((-3, -1, 0, 0, 1, 1, 2, 2, 3, 4, 7))

    size = random.choice((1, 2, 4, 5))
    return {name: random.choice((size, size, size, 0, 1, 2, 3, 6)) for name in "NMK"} | {"s": step(), "t": step()}


def is_quick(signature, known):
    """Whether the domain is small enough to interpret."""
    return all(formula.evaluate(("sub", end, begin), known) <= 40 for begin, end in signature.domain)


def ranges_around(signature, known, random):
    ranges = {}
    for name in sorted(signature.shaping):
        widths, chance = ((0, 1, 2), 0.1) if name in signature.symbols else ((0, 1, 2, 5, 2 * SMALL), 0.6)
        if abs(known[name]) <= SMALL and random.random() < chance:
            low, high = known[name] - random.choice(widths), known[name] + random.choice(widths)
            ranges[name] = max(low, -SMALL), min(high, SMALL)
    return ranges


def arguments(kernel, known, random):
    generator, given = np.random.default_rng(random.getrandbits(32)), dict(known)
    symbols = {symbol: known[symbol.name] for symbol in kernel.symbols}
    for parameter in kernel.parameters:
        if isinstance(parameter, tree.Accessor):
            shape = tuple(evaluate(dim, symbols) for dim in parameter.dims)
            dtype = {"shape": "u1", "at": "i1"}.get(parameter.name, "i4")
            given[parameter.name] = generator.integers(-1, 5, shape).astype(dtype)
        else:
            given[parameter.name] = np.int64(known[parameter.name])
    return given
