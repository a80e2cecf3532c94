"""Radix sort against NumPy's stable sort."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import krn
from krn import stdlib
from krn.stdlib.tiles import TILE
from support.vectors import at_any_length, awkward, ordinary


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u8", "f4", "f8"])
@at_any_length
def test_sort_keeps_every_bit(backend, dtype, length, seed):
    keys = awkward(dtype, length, seed)
    expected = keys[np.argsort(keys, kind="stable")]
    result = stdlib.sort(keys)
    assert_array_equal(result, expected, strict=True)
    assert result.tobytes() == expected.tobytes()


@at_any_length
def test_values_follow_their_keys_in_stable_order(backend, length, seed):
    keys, values = awkward("f4", length, seed), ordinary("i8", length, seed)
    order = np.argsort(keys, kind="stable")
    sorted_keys, moved = stdlib.sort_by_key(keys, values)
    assert_array_equal(sorted_keys, keys[order])
    assert_array_equal(moved, values[order])
    assert_array_equal(stdlib.argsort(keys), order)


@pytest.mark.parametrize("length", [TILE * TILE // 16, TILE * TILE // 16 + 1])
def test_counts_that_fill_a_tile_of_their_own(backend, length):
    keys = ordinary("u2", length, 0)
    assert_array_equal(stdlib.sort(keys), np.sort(keys))


@pytest.mark.parametrize("span", [1, 2048, 2049, 1 << 23])
def test_the_cpu_sorts_chunks_by_the_bits_that_differ(span):
    keys = ordinary("i8", 100_001, span) % span - span // 2
    assert_array_equal(stdlib.argsort(keys), np.argsort(keys, kind="stable"))


@pytest.mark.parametrize("key", [0, 2**16 - 1])
def test_equal_keys_fill_every_counter(backend, key):
    keys = np.full(2 * TILE + 7, key, "u2")
    assert_array_equal(stdlib.sort(keys), keys)


@pytest.mark.parametrize("fields", [[("a", "u1"), ("b", "i2")], [("a", "u1"), ("b", "f8"), ("c", "f8", 9)]])
def test_values_may_be_structs_and_inputs_are_unchanged(backend, fields):
    keys, values = awkward("f4", 3000, 0), np.zeros(3000, np.dtype(fields, align=True))
    values["b"] = np.arange(3000)
    inputs = krn.buffer(keys), krn.buffer(values)
    _, moved = stdlib.sort_by_key(*inputs)
    assert_array_equal(moved.numpy(), values[np.argsort(keys, kind="stable")])
    assert_array_equal(inputs[0].numpy(), keys)
    assert_array_equal(inputs[1].numpy(), values)
