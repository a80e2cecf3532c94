"""A store moves to the end of a work-item only if every path makes it."""

import numpy as np
import pytest

import krn

LEAVING = [
    "for j in 0..x % 5 { if j == 0 { return; } }",
    "var t = 0; while t < x % 5 { t += 1; if t > 0 { return; } }",
    "for j in 0..3 { for k in 0..x % 5 { if j + k == 2 { return; } } }",
    "if x % 5 > 0 { for j in 0..W { if j == x { return; } } }",
    "if x % 5 > 0 { return; }",
]


@pytest.mark.parametrize("leaving", LEAVING)
@pytest.mark.parametrize("store", ["y[x] = 1;", "if x % 2 == 0 { y[x] = 1; } else { y[x] = u8(x % 2); }"])
def test_a_work_item_that_has_returned_stores_nothing(backend, leaving, store):
    y = np.full(100, 7, "u1")
    krn.compile(f"kernel k(y: readwrite u8[W]) over (x in 0..W) {{ {leaving} {store} }}").k(y)
    assert y.tolist() == [1, 7, 7, 7, 7] * 20
