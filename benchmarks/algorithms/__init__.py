"""Scan and sort. Each peer makes the same keys on its device: the integers below their count, shuffled."""

from functools import partial

import numpy as np
from numpy.testing import assert_array_equal

from benchmarks.harness.timing import timed

# PyTorch's sort always makes the indices too, so `argsort` is the case in which both do the same work.
CASES = ("scan", "sort", "argsort")
ODD_FACTORS = (0x2545F491, 0x1B873593)


def shuffled(i, bits):
    """Each step permutes the integers below 2^bits. with_krn.py has the same formula."""
    for factor in ODD_FACTORS:
        i = i * factor & (2**bits - 1)
        i = i ^ (i >> (bits // 2))
    return i


def spread(rank, bits):
    """The key of a given rank: they cover the range of an i32, and no digit is the same in all."""
    return rank * (2 ** (32 - bits) - 1) + rank // 2 - 2**31


def size_in_bits(settings):
    return 14 if settings.small else 26


def checked(case, settings, algorithms, keys, to_host, wait):
    """Runs once, checks three stretches of the result, and returns what times it."""
    bits, run = size_in_bits(settings), partial(algorithms[case], keys)
    result = run()
    for first in (0, 2**bits // 3, 2**bits - 5000):
        places, got = np.arange(first, first + 5000), to_host(result[first : first + 5000])
        if case == "scan":
            assert_array_equal(np.diff(got), spread(shuffled(places[1:], bits), bits))
        elif case == "sort":
            assert_array_equal(got, spread(places, bits))
        else:
            assert_array_equal(shuffled(got, bits), places)
    if case == "scan":
        count = 2**bits
        total = (2 ** (32 - bits) - 1) * count * (count - 1) // 2 + count * (count - 2) // 4 - count * 2**31
        assert (int(got[-1]) - total) % 2**32 == 0, "the last sum is wrong"
    return lambda: timed(run, settings, wait=wait, bytes_moved=8 * 2**bits if case == "scan" else 0)
