"""Bytes under a branch, on a processor that cannot mask their loads and stores."""

import ctypes
import mmap

import numpy as np
import pytest

import krn

SOURCE = """
kernel pick(a: read u8[N], flags: read u8[N], b: write u8[N]) over (i in 0..N) {
    if flags[i] == 1 { b[i] = a[i]; } else if flags[i] == 2 && a[i] > 9 { b[i] = 7; } else { b[i] = 0; }
}
"""


@pytest.mark.parametrize("length", [1, 61, 9001])
def test_idle_lanes_touch_no_page_past_the_array(length):
    size = 3 * mmap.PAGESIZE
    pages, random = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8), np.random.default_rng(0)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + size), ctypes.c_size_t(mmap.PAGESIZE), 0)
    a, flags = pages[size - length : size], random.integers(0, 4, length, np.uint8)
    a[:] = random.integers(0, 20, length)
    expected = np.where(flags == 1, a, 7 * ((flags == 2) & (a > 9)))
    np.testing.assert_array_equal(krn.compile(SOURCE, backend="cpu").pick(a, flags), expected)
