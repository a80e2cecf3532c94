"""Slicings against NumPy's views."""

import random
from types import SimpleNamespace

import numpy as np
from numpy.testing import assert_array_equal

from krn.compiler.boxes import slices
from krn.compiler.formula import evaluate
from krn.compiler.signature import Footprint
from krn.compiler.slices import slice_address
from krn.runtime.planning.slicing import Slicing, Sweep, in_store

SHAPE = (11, 4, 13)
NUMBERS = np.arange(np.prod(SHAPE)).reshape(SHAPE)
ACCESSOR = SimpleNamespace(whole_axes=0)


def sliced(choose, array):
    def item(n):
        some = slice(choose.choice([None, choose.randint(0, n)]), None, choose.choice([1, 1, 2, 3, -1, -2, 5]))
        return choose.randrange(n) if n and choose.random() < 0.25 else some

    index = tuple(map(item, array.shape))
    return array[(*index, ...)], Slicing.of(range(n)[own] for n, own in zip(array.shape, index, strict=True))


def test_composition_and_overlap():
    choose = random.Random(0)
    for _ in range(1000):
        (outer, first), (other, second) = sliced(choose, NUMBERS), sliced(choose, NUMBERS)
        view, inner = sliced(choose, outer)
        both = first.then(inner)
        assert both.shape == view.shape
        assert_array_equal(NUMBERS[np.ix_(*both.ranges)].reshape(view.shape), view)
        assert both.meets(second) == np.isin(view, other).any()


def test_addresses_reach_just_what_a_block_holds():
    choose = random.Random(1)
    for _ in range(300):
        view, slicing = sliced(choose, NUMBERS)
        box = tuple(tuple(sorted(choose.sample(range(n + 1), 2))) for n in SHAPE)
        block, address = NUMBERS[slices(box)].ravel(), slicing.address(ACCESSOR, SHAPE, box)
        if (held := slicing.within(box)) is None:
            assert not np.isin(view, block).any() and (0 in address.extents or address.offset == 0)
            continue
        assert held == tuple((at, at + n) for at, n in zip(address.origins, address.extents, strict=True))
        places = address.offset + sum(
            at * n for at, n in zip(np.indices(address.extents), address.strides, strict=True)
        )
        assert_array_equal(block[places], view[slices(held)])
        assert np.size(places) == np.isin(view, block).sum()
        values = dict(zip("abcxyz", slicing.begins + slicing.steps, strict=True))
        spans = [(begin, end - begin) for begin, end in box]
        formulas = slice_address(ACCESSOR, slicing.pattern(SHAPE), "abc", "xyz", view.shape, SHAPE, spans)
        assert evaluate(formulas.offset, values) == address.offset


def test_footprints_claim_only_what_is_exact():
    box = ((1, 4),)
    footprint = Footprint((box,), (box,), (box,), ((7, box),))
    row, hull = ((2, 3), (5, 8)), ((2, 3), (3, 8))
    assert in_store(footprint, Slicing((2, 8), (0, -1), (5,)), (9, 9)) == Footprint((row,), (row,), (row,), ((7, row),))
    stepped = Footprint((hull,), (hull,), (), ((7, ((2, 3), (3, 4))),))
    assert in_store(footprint, Slicing((2, 1), (0, 2), (4,)), (9, 9)) == stepped
    swept = ((2, 7), (1, 4))
    assert in_store(footprint, Sweep.of([(2, 6), 0], (0, 1), (9,)), (9, 9)) == Footprint((swept,), (swept,))
