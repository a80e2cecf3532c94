"""Programs as users write them are fused, and keep their bits."""

import re
from pathlib import Path

import numpy as np
import pytest
from fuzz.fusion.forcing import forced

import krn
from krn.compiler.formula import evaluate
from krn.dsl.layout import dtype_of

SOURCE = Path(__file__).with_name("applications.krn")
SIZES = {"D": 13, "H": 23, "W": 41, "N": 301}
NOT_TIME_TILED = {"opening": "pipelined", "standardise": "merged"}


def result(name, **options):
    program, random, given = krn.load(SOURCE, **options)[name], np.random.default_rng(0), {}
    for own in program.specialize().signature.accessors:
        shape, dtype = [evaluate(dim, SIZES) for dim in own.dims], dtype_of(own.element)
        given[own.name] = np.array(random.random(shape) * (0.3 if dtype.kind == "f" else 1.5), dtype)
    program(**given, steps=23)
    return {name: array.tobytes() for name, array in given.items()}


@pytest.mark.parametrize("name", re.findall(r"^program (\w+)", SOURCE.read_text(), re.MULTILINE))
def test_fusion_keeps_the_bits(name):
    with forced(depth=3, tile=8) as mechanisms:
        found = result(name)
    assert NOT_TIME_TILED.get(name, "time-tiled") in mechanisms
    assert found == result(name, fuse=False)
