"""Random kernels of loops: folds, products, recurrences and best-so-far, under guards and over triangular domains."""

import re
from random import Random

import numpy as np

SIDE = 40  # of every array; loops and axes are shorter
SHORT_FACTORS = {"f32": [("f16", "f16"), ("bf16", "i8")], "i32": [("i8", "i8"), ("u8", "i8"), ("i16", "u8")]}
# `mixed` is not associative, so that any change of order shows.
_HEAD = """struct Pair { count: T[1], value: T }
fn mixed(a: Pair, b: Pair) -> Pair {
    if a.count[0]RE > b.count[0]RE { return Pair(a.count + b.count, a.value - b.value); }
    return Pair(a.count + b.count, b.value + a.value);
}
kernel k(a: read T[S, S], b: read T[S, S] border zero, c: read T[S, S, 3], v: read T[S], at: read i32[S],
    n: read u8[N], m: read u8[M], l: read u8[L], p: read u8[P], y: readwrite T[S, S, P], z: readwrite T[S, S, P, S],
    found: readwrite i64[S, S, P], count: reduce(+) i64, bins: reduce(+) i64[S], sums: reduce(+) T[S, S],
    total: reduce(+) T)"""


def head_for(type_):
    return re.sub(r"\bT\b", type_, _HEAD).replace("RE", ".re" * (type_[0] == "c"))


def source(seed):
    return _Kernel(Random(seed)).text()


def arguments(seed, dtype):
    random, rng = Random(seed), np.random.default_rng(seed)
    lengths = {name: random.choice([1, 2, 5, 8, 13, 17, 32, 37]) for name in "nml"} | {"p": random.choice([1, 3])}

    def values(*shape):
        drawn = rng.normal(size=shape) * 3
        drawn = drawn + 2j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else drawn
        data = drawn.astype(dtype)
        return np.asfortranarray(data) if random.random() < 0.1 else data

    at = rng.integers(0, SIDE, SIDE).astype("i4")
    if random.random() < 0.3:
        at[rng.integers(0, 16, 2)] = [-1, SIDE]
    return {name: np.zeros(length, "u1") for name, length in lengths.items()} | {
        "a": values(SIDE, SIDE),
        "b": values(SIDE, SIDE),
        "c": values(SIDE, SIDE, 3),
        "v": values(SIDE),
        "at": at,
        "y": values(SIDE, SIDE, lengths["p"]),
        "z": np.zeros((SIDE, SIDE, lengths["p"], SIDE), dtype),
        "found": np.zeros((SIDE, SIDE, lengths["p"]), "i8"),
        "count": np.zeros((), "i8"),
        "bins": np.zeros(SIDE, "i8"),
        "sums": np.ones((SIDE, SIDE), dtype),
        "total": np.ones((), dtype),
    }


class _Kernel:
    def __init__(self, random):
        self.random, self.names, self.values = random, 0, []
        self.type = random.choice(["f32", "f32", "f32", "f64", "f64", "i32", "i32", "f16", "bf16", "c64", "c128"])
        self.is_complex = self.type[0] == "c"

    def real(self, value):
        """What has an order."""
        return f"({value}).re" if self.is_complex else value

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, letter):
        self.names += 1
        return f"{letter}{self.names}"

    def text(self):
        domain, opening, axes = self.pick(
            ("", "", ""),
            ("i in 0..N", "", "i"),
            ("i in 0..N", "", "i"),
            ("i in 0..N, j in 0..M", "", "ij"),
            ("i in 0..N, j in 0..M", "", "ij"),
            ("i in 0..N, j in 0..N", "", "ij"),
            ("j in 1..M, i in 0..N", "", "ij"),
            ("i in 0..N, j in 0..i + 1", "", "ij"),
            ("i in 0..N, j in i..M", "", "ij"),
            ("i in 0..N, j in max(0, i - 3)..min(M, i + L)", "", "ij"),
            ("h in 0..P, i in 0..N, j in 0..M", "", "hij"),
            ("i in 0..N, j in 0..M, h in 0..P", "", "hij"),
            ("f in 0..N * M", "let i = f / M; let j = f % M;", "ij"),
        )
        body = self.block(list(axes), 2)
        head = head_for(self.type) + (f" over ({domain})" if domain else "")
        return f"{head} {{\n{opening}\n{body}\n}}\n"

    def own(self, axes):
        return ", ".join(axis if axis in axes else "0" for axis in "ijh")

    def block(self, axes, depth):
        known = len(self.values)
        lines = [self.statement(axes, depth) for _ in range(self.pick(1, 1, 2, 2, 3))]
        terms = " + ".join(self.values[known:] or [self.load(axes, [])])
        lines.append(f"y[{self.own(axes)}] {self.pick('=', '+=')} {terms};")
        del self.values[known:]
        text = "\n".join(lines)
        return f"if {self.guard(axes)} {{\n{text}\n}}" if axes and self.chance(0.25) else text

    def guard(self, variables):
        a, b = self.pick(*variables), self.pick(*variables, "L", "3")
        return self.pick(
            f"{a} <= {b}", f"{a} > {b} + 2", f"{a} != {b}", f"{self.real(f'v[{a}]')} > 0", f"{a} + {b} < 20"
        )

    def index(self, variables):
        var = self.pick(*variables) if variables else "1"
        return self.pick(*[var] * 12, f"{var} + 1", f"{var} - 1", f"at[{var}]", f"38 - {var}")

    def load(self, axes, counters):
        """One that follows a counter, and at most one axis."""
        indices = [self.index(counters or axes), self.index([self.pick(*axes)] if axes else [])]
        self.random.shuffle(indices)
        first, second = indices
        return self.pick(
            *[f"a[{first}, {second}]"] * 4, f"b[{first}, {second}]", f"c[{first}, {second}, 1]", f"v[{first}]"
        )

    def term(self, axes, counters):
        sides = self.random.sample(axes, min(2, len(axes))) if self.chance(0.75) else axes[:1]
        a, b = self.load(sides[:1], counters), self.load(sides[-1:], counters)
        if sides[1:] and self.chance(0.25):  # a symmetric product
            b = re.sub(rf"\b{sides[0]}\b", sides[1], a)
        if self.values and self.chance(0.25):
            a = f"({a} - {self.pick(*self.values)})"
        if self.type in SHORT_FACTORS and self.chance(0.3):  # which matrix and dot-product instructions take
            first, second = self.pick(*SHORT_FACTORS[self.type])
            return f"{self.type}({first}({a})) * {self.type}({second}({b}))"
        others = f"abs({a} - {b})", f"max({a}, {b})"
        if self.is_complex:
            others = f"conj({a}) * {b}", f"{a} * {b}.im", f"{a} / {b}", f"{self.type}(abs({a}), arg({b}))"
        return self.pick(a, f"{a} * {b}", f"{a} * {b}", f"{a} * {b}", *others)

    def range(self, axes):
        counter, axis = self.name("k"), self.pick(*axes or ["2"])
        bounds = self.pick(*["0..L"] * 6, "1..L", "0..30", f"{axis}..L", f"0..{axis} + 1", f"at[{axis}] % 7..L", "0..M")
        return counter, f"{counter} in {bounds}"

    def fold(self, axes):
        counter, ranges = self.range(axes)
        counters = [counter]
        if self.chance(0.25):
            counters.append(self.name("k"))
            ranges += f", {counters[-1]} in {self.pick('0..P', '0..3', '0..L', f'0..{counter}')}"
        term = self.term(axes, counters)
        if self.chance(0.1):
            term = self.fold([*axes, counter])
        condition = f" if {self.guard([*axes, counter, counter])}" if self.chance(0.2) else ""
        forms = [f"sum({term} for {ranges}{condition})"] * 3
        forms += [f"{self.type}({op}({self.real(term)} for {ranges}{condition}))" for op in ("max", "min")]
        rare = (
            f"prod({term} for {ranges}{condition})",
            f"{self.type}({self.pick('any', 'all')}({self.real(term)} > 1 for {ranges}{condition}))",
            f"fold(mixed, Pair([0], v[6]), Pair([1], {term}) for {ranges}{condition}).value",
        )
        return self.pick(*forms, self.pick(*rare))

    def statement(self, axes, depth):
        own, name = self.own(axes), self.name("s")
        counter, bounds = self.range(axes)
        inner, zero = [*axes, counter], f"{self.type}(0)"
        kind = self.pick(*["fold"] * 5, "for", "memory", "recurrence", "best", "row", "axis", "position", "reduce")
        kind = self.pick(kind, kind, kind, kind, self.pick("history", "outer", "twice", "sums", "sums"))
        if kind == "axis" and depth and (free := [axis for axis in "ij" if axis not in axes]):
            return f"for {free[0]} in 0..{self.pick('M', 'N')} {{\n{self.block([*axes, free[0]], depth - 1)}\n}}"
        term = self.term(axes, [counter])
        costly = term if self.type == "i32" else f"{'sqrt' if self.is_complex else 'sin'}({term})"
        fixed = [*axes, "1"] if "at[" in bounds else inner  # a float sum's order is free at an index from data
        text = {
            "history": f"for {bounds} {{ z[{own}, {counter} + 2] = {term} - z[{own}, {counter} + {self.pick(0, 1)}]; }}"
            f" let {name} = v[6];",
            "outer": f"for {bounds} {{ let f = {self.load(axes, [counter])}; for e in 0..M {{"
            f" z[{own}, e] += f * {self.load(['e'], [counter])}; }} }} let {name} = v[7];",
            "twice": f"let {name} = sum({costly} for {bounds});"
            f" for {bounds} {{ z[{own}, {counter}] = {costly} * {name}; }}",
            "for": f"var {name} = v[1]; for {bounds} {{ {name} += {term}; }}",
            "memory": f"{self.pick('', f'y[{own}] = {zero};')} for {bounds} {{ y[{own}] += {term}; }}"
            f" let {name} = v[2];",
            "recurrence": f"var {name} = {zero}; for {bounds} {{ {name} = {term} - {name};"
            f" z[{own}, {counter}] = {name}; }}",
            "best": f"var {name} = v[0]; var w{name} = -1; for {bounds} {{ let d = {self.fold(inner)};"
            f" if {self.real('d')} < {self.real(name)} {{ {name} = d; w{name} = {counter}; }} }}"
            f" found[{own}] = w{name};",
            "row": f"for {bounds} {{ z[{own}, {counter}] += {self.pick(term, self.fold(inner))}; }} let {name} = v[3];",
            "position": f"found[{own}] += {self.pick('argmin', 'argmax')}("
            f"{self.real(self.pick(term, self.fold(inner)))} for {bounds}); let {name} = v[4];",
            "reduce": f"for {bounds} {{ count += i64({self.real(term)}); bins[{self.index(inner)}] += 1; }}"
            f" let {name} = v[5];",
            "sums": f"for {bounds} {{ total += {term};"
            f" sums[{self.pick(*fixed)}, {self.pick('0', *fixed)}] += {term}; }} let {name} = v[5];",
        }.get(kind, f"let {name} = {self.fold(axes)};")
        self.values.append(name)
        return text
