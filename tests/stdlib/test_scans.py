"""Prefix sums and compaction against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import krn
from krn import stdlib
from krn.stdlib.tiles import TILE
from support.machine import ROOT
from support.vectors import at_any_length, ordinary


@pytest.mark.parametrize("dtype", ["u1", "i4", "f4", "f8"])
@at_any_length
def test_scans(backend, dtype, length, seed):
    x = ordinary(dtype, length, seed)
    inclusive, exclusive = stdlib.inclusive_scan(x), stdlib.exclusive_scan(x)
    assert inclusive.dtype == exclusive.dtype == dtype
    expected = np.cumsum(np.append(x.dtype.type(0), x), dtype="f8" if x.dtype.kind == "f" else dtype)
    tolerance = 20 * np.finfo(dtype).eps if x.dtype.kind == "f" else 0
    assert_allclose(inclusive, expected[1:], rtol=tolerance + 1e-13)
    assert_allclose(exclusive, expected[:-1], rtol=tolerance + 1e-13)


@pytest.mark.parametrize("length", [TILE * TILE - 1, TILE * TILE, TILE * TILE + 1])
def test_three_levels_of_tiles(backend, length):
    x = ordinary("i4", length, 0)
    assert np.array_equal(stdlib.inclusive_scan(x), np.cumsum(x, dtype="i4"))
    assert stdlib.sum(x) == x.sum()


def test_a_huge_element_does_not_spoil_the_sums_before_it(backend):
    x = np.ones(3 * TILE, "f4")
    x[TILE + 100] = np.inf
    assert_array_equal(stdlib.inclusive_scan(x), np.cumsum(x))
    assert_array_equal(stdlib.exclusive_scan(x)[1:], np.cumsum(x)[:-1])


def test_bools_are_counted_and_dtype_widens(backend):
    flags, small = ordinary("?", 5000, 0), ordinary("i4", 5000, 0)
    assert_array_equal(stdlib.inclusive_scan(flags), np.cumsum(flags), strict=True)
    assert_array_equal(stdlib.inclusive_scan(small, "i64"), np.cumsum(small), strict=True)


def test_scan_in_place_and_into_a_strided_array(backend):
    x = ordinary("i4", 5000, 0)
    expected, buffer, wide = np.cumsum(x, dtype="i4"), krn.buffer(x), np.zeros((5000, 2), "i4")
    assert stdlib.inclusive_scan(buffer, out=buffer) is buffer
    stdlib.inclusive_scan(x.astype(">i4"), out=wide[:, 1])
    stdlib.inclusive_scan(x, out=x)
    for result in (buffer.numpy(), wide[:, 1], x):
        assert_array_equal(result, expected)


@at_any_length
def test_compact(backend, length, seed):
    x, keep = ordinary("f4", length, seed), ordinary("?", length, seed + 1)
    assert_array_equal(stdlib.compact(x, keep), x[keep], strict=True)


@pytest.mark.parametrize("kept", [True, False])
def test_compact_keeps_all_structs_or_none(backend, kept):
    x = np.zeros(TILE + 5, np.dtype([("tag", "u1"), ("position", "f8", 2)], align=True))
    x["tag"], x["position"] = ordinary("u1", len(x), 0), ordinary("f8", (len(x), 2), 0)
    keep = np.full(len(x), kept)
    assert_array_equal(stdlib.compact(krn.buffer(x), keep).numpy(), x[keep])


def test_the_sums_of_more_tiles_than_two_levels_hold(backend):
    sums = ordinary("i4", TILE**2 + 1, 0)
    scan_sums = krn.load(ROOT / "stdlib/kernels/scan.krn").scan_sums
    assert_array_equal(scan_sums(sums), sums.cumsum(dtype="i4") - sums)


def test_a_program_scans_in_the_type_of_its_output(backend):
    scans = krn.compile("""import std.scan;
        program scans(x: read f32[N], keep: read bool[N], sums: write f32[N], places: write i32[N]) {
            scan.inclusive(x, sums);
            scan.exclusive(keep, places);
        }""").scans
    x = ordinary("f4", 2 * TILE + 5, 0)
    keep = x > np.median(x)
    sums, places = scans(x, keep)
    assert_array_equal(sums, stdlib.inclusive_scan(x))
    assert_array_equal(places, np.cumsum(keep) - keep)
