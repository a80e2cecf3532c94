"""Compares a random program's lowering with its source. `python -m fuzz.programs.trial FIRST LAST` tries many seeds."""

import sys
from collections import Counter
from pathlib import Path

import numpy as np

import krn
from fuzz.findings import require
from fuzz.memory import Memory
from fuzz.programs.generator import generate
from fuzz.programs.lowered import Lowered
from fuzz.programs.source import RefusedError, run_source
from krn.dsl.limits import deep_recursion
from krn.dsl.loading import source_from_text
from krn.dsl.module import check_source


def arguments(seed):
    random = np.random.default_rng(seed)
    n = int(random.integers(1, 6))
    shapes = {"a": n, "b": n, "h": (3, n), "out": ()}
    return {name: random.integers(-5, 9, shape) for name, shape in shapes.items()} | {
        "k": int(random.integers(4)),
        "N": n,
    }


def outcome(run, given):
    """The accessors' contents, or None after a fault or a refusal."""
    given = {name: own if isinstance(own, int) else Memory.of(name, own) for name, own in given.items()}
    try:
        with deep_recursion():
            run(given)
    except RefusedError:
        return None
    return {name: [own.cells[at] for at in sorted(own.cells)] for name, own in given.items() if isinstance(own, Memory)}


def try_lowering(seed):
    try:
        typed = check_source(source_from_text(generate(seed)), Path()).kernel("p", {}, {})
        lowered = Lowered(typed)
    except krn.CompileError as error:
        require(any(word in str(error) for word in ("out of bounds", "by zero")), "sound program refused", error)
        return Counter(refused=1)
    counts = Counter()
    for given in map(arguments, range(3 * seed, 3 * seed + 3)):
        expected, found = outcome(lambda own: run_source(typed, own), given), outcome(lowered.run, given)
        require(found == expected, "wrong result", f"{found} for {expected}, from {given}")
        counts["faulted" if found is None else "ran"] += 1
    return counts


if __name__ == "__main__":
    total = Counter()
    for number in range(*map(int, sys.argv[1:])):
        try:
            total += try_lowering(number)
        except Exception as error:
            print(number, type(error).__name__, str(error)[:400])
    print(dict(total))
