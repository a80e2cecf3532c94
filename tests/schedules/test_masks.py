"""The tests under which a thread loads for several of its points."""

import random
from itertools import product

import pytest

from krn.backends.cfamily.lowering.masks import Masks
from krn.compiler import build, ir
from krn.compiler.traverse import substitute
from krn.dsl.types import BOOL

ROWS, COLUMNS = ([ir.Var(f"{name}{k}", BOOL) for k in range(3)] for name in "rc")


def points(rows):
    return [build.all_of(pair) for pair in product(rows, COLUMNS)]


def test_a_product_is_factored_and_loses_what_is_known():
    rows = build.any_of(ROWS[:2])
    assert Masks(points(ROWS), False).any_of(points(ROWS[:2])) == build.all_of([rows, build.any_of(COLUMNS)])
    assert Masks(points(ROWS), True).any_of(points(ROWS[:2])) == rows
    assert Masks(points(ROWS), True).any_of(points(ROWS)) == ir.TRUE


@pytest.mark.parametrize("some_active", [False, True])
def test_any_masks_keep_their_meaning(some_active):
    draw, variables, active = random.Random(0), ROWS + COLUMNS, points([ir.TRUE, *ROWS[:2]])
    masks = Masks(active, some_active)
    for _ in range(100):
        own = [build.all_of(draw.sample(variables, draw.randint(1, 3))) for _ in range(draw.randint(0, 6))]
        plain, short = build.any_of(own), masks.any_of(own)
        for values in product((ir.FALSE, ir.TRUE), repeat=len(variables)):
            given = dict(zip(variables, values, strict=True))
            if not some_active or substitute(build.any_of(active), given) == ir.TRUE:
                assert substitute(short, given) == substitute(plain, given)
