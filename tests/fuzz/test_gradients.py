"""A few random derivatives. `python -m fuzz --gradients` tries more."""

import re
from collections import Counter

import pytest

from fuzz.findings import FindingError
from fuzz.gradients.generator import program
from fuzz.gradients.trial import try_program
from fuzz.interpreter import scalars
from fuzz.interpreter.slopes import SLOPES, slope
from fuzz.pieces import source_of
from krn.compiler.gradients.kernels import slopes
from krn.dsl.types import F64


def nonzero(seeds, target):
    return sum((try_program(source_of(program(seed)), seed, [target]) for seed in seeds), Counter())["nonzero gradient"]


def test_derivatives_agree_with_dual_numbers(backend):
    seeds = [38, 52] + [37, 39, 40, 41, 42, 44, 45, 54, 65, 66] * (backend != "opencl")  # whose compiler is slow
    assert nonzero(seeds, backend) == len(seeds)


@pytest.mark.parametrize("target", ["ranks", "export-cpu"])
def test_elsewhere(target):
    assert nonzero([38], target) == 1


@pytest.mark.parametrize("op", sorted(SLOPES.keys() - {"cast"}))
def test_the_references_slopes_are_those_of_its_functions(op):
    point, step = [-0.4 if op in ("lgamma", "cbrt", "abs") else 0.4, 1.3][: len(SLOPES[op])], 1e-6
    for at in range(len(point)):
        low, high = ([own + by * (k == at) for k, own in enumerate(point)] for by in (-step, step))
        difference = (scalars.apply(op, F64, *high) - scalars.apply(op, F64, *low)) / (2 * step)
        assert slope(op, at, point) == pytest.approx(difference, abs=1e-8)


def test_every_function_with_a_slope_is_drawn():
    drawn = set(re.findall(r"(\w+)\(", "".join(str(program(seed)) for seed in range(250))))
    assert SLOPES.keys() - drawn == {"cast", "neg", "add", "sub", "mul", "div"}


def test_a_wrong_rule_is_caught(monkeypatch):
    monkeypatch.setitem(slopes._FACTORS, "sinh", lambda x, y: slopes.mul(slopes.op("cosh", x), 1 + 1e-9))
    source = "kernel k(wrong: read f64[W], y: write f64[W]) over (x in 0..W) { y[x] = sinh(wrong[x]); }"
    with pytest.raises(FindingError, match="wrong vjp"):
        try_program(source, 1, ["cpu"])
