"""A few random programs. `python -m fuzz --programs` tries more."""

from collections import Counter

import pytest

from fuzz.programs.trial import source, try_program


def tried(seeds, *targets):
    return sum((try_program(source(seed), seed, targets) for seed in seeds), Counter())


@pytest.mark.slow
def test_the_host_ir_keeps_the_meaning():
    assert tried(range(0, 40, 2), "analysis")["analysis"] >= 36


def test_programs_equal_their_launches(backend):
    counts = tried([1, 3, 4], backend)
    assert counts[backend] == 6


@pytest.mark.slow
@pytest.mark.parametrize("seed", [5, 15])
def test_on_ranks(seed):
    assert tried([seed], "ranks")["ranks"] == 2


@pytest.mark.slow
def test_exported():
    assert tried([7], "export-cpu")["export-cpu"] == 2
