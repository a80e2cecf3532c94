"""Random affine updates against plain Python, and on ranks. `KRN_TEST_SEEDS` asks for more."""

import os
from itertools import product
from random import Random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import krn
from support.simulated_ranks import simulate

INDICES = [
    "{0}", "{0}", "{0} + 1", "{0} + {1}", "2 * {0} + {1}", "{0} - {1} + 20", "{0} / 3", "{0} % 4",
    "{0} / M", "{0} % M", "{0} * M + {1}", "20 - {0}", "2", "M", "{0} * {1} % 5", "({0} + 1) % M",
]  # fmt: skip
SIDE = 160
OPERATORS = {"+": lambda a, b: a + b, "min": min}


def case(seed):
    """A kernel's source, and its updates as Python."""
    random = Random(seed)
    axes = random.sample("ij", random.choice([1, 2, 2]))
    ranges = {axis: random.choice(["0..N", "0..M", "1..N", "0..3"]) for axis in axes}
    if len(axes) == 2 and random.random() < 0.2:
        ranges[axes[1]] = random.choice(["0..{0} + 1", "{0}..{0} + 3"]).format(axes[0])
    op, lines, updates = random.choice(["+", "+", "+", "min"]), [], []
    for _ in range(random.choice([1, 1, 2, 3])):
        loop = random.choice([None, "0..M", "0..M", "0..2", f"0..{axes[0]}", f"{axes[0]}..N"])
        names = axes + ["k"] * bool(loop)
        index = ", ".join(random.choice(INDICES).format(*random.choices(names, k=2)) for _ in range(2))
        term = random.choice(["x[{0}, {1}]", "x[{0}, 1] * x[2, {1}]"]).format(*random.choices(names, k=2))
        guard = random.choice(["1 == 1"] * 3 + ["{0} > 1", "{0} <= {1}", "x[{0}, {1}] > 0.0"])
        guard = guard.format(*random.choices(names, k=2))
        update = f"s[{index}] += {term};" if op == "+" else f"s[{index}] = min(s[{index}], {term});"
        lines.append(f"{f'for k in {loop}' if loop else 'if true'} {{ if {guard} {{ {update} }} }}")
        updates.append((loop or "0..1", guard, index.replace("/", "//"), term))
    domain = ", ".join(f"{axis} in {own}" for axis, own in ranges.items())
    head = f"kernel k(x: read f32[S, S], n: read u8[N], m: read u8[M], s: reduce({op}) f32[S, S]) over ({domain})"
    return f"{head} {{ {' '.join(lines)} }}", ranges, op, updates


def points(ranges, values):
    if not ranges:
        yield values
        return
    (name, bounds), *rest = ranges
    for value in range(*(eval(bound, values) for bound in bounds.split(".."))):
        yield from points(rest, values | {name: value})


@pytest.mark.filterwarnings("ignore::krn.UnsplitWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("KRN_TEST_SEEDS", "6"))))
def test_random_updates(backend, seed):
    source, ranges, op, updates = case(seed)
    kernel, rng = krn.compile(source).k, np.random.default_rng(seed)
    x, sizes = rng.integers(-9, 10, (SIDE, SIDE)).astype("f4"), {"N": rng.integers(2, 12), "M": rng.integers(1, 10)}
    lengths, found, wanted = [np.zeros(n, "u1") for n in sizes.values()], np.ones_like(x), np.ones_like(x)
    for values, (loop, guard, index, term) in product(points(list(ranges.items()), sizes | {"x": x}), updates):
        for own in (own for own in points([("k", loop)], values) if eval(guard, own)):
            wanted[eval(index, own)] = OPERATORS[op](wanted[eval(index, own)], eval(term, own))
    kernel(x, *lengths, found)
    assert_array_equal(found, wanted, source)

    def program(communicator):
        s = krn.buffer(np.ones_like(x), comm=communicator)
        kernel(krn.buffer(x / 7, comm=communicator), *lengths, s)
        return s.numpy().tobytes()

    assert simulate(3, program) == simulate(1, program) * 3, source
