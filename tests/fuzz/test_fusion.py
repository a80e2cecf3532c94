"""A few random stencil programs. `python -m fuzz --fusion` tries more."""

from collections import Counter

import pytest

from fuzz.fusion.generator import RECORDED, program
from fuzz.fusion.trial import try_program
from fuzz.pieces import source_of


def mechanisms(seeds, target):
    counts = sum((try_program(source_of(program(seed)), seed, [target]) for seed in seeds), Counter())
    assert counts[target] == len(seeds)
    return {name for name in ("merged", "pipelined", "time-tiled") if counts[f"{target} {name}"]}


def test_fusion_keeps_the_bits_and_the_fault(backend):
    seeds = [5, 18, 24] + [0, 4, 13, 15] * (backend != "opencl")  # whose compiler is slow
    assert mechanisms(seeds, backend) == {"merged", "pipelined", "time-tiled"}


def test_a_recording():
    assert RECORDED in source_of(program(26))
    assert "time-tiled" in mechanisms([26], "cpu")


@pytest.mark.slow
def test_on_ranks():
    assert mechanisms([5, 18, 24], "ranks") == {"merged", "pipelined", "time-tiled"}


@pytest.mark.slow
def test_exported():
    assert "time-tiled" in mechanisms([15], "export-cpu")
