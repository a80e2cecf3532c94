"""The two halves as NumPy and ml_dtypes have them."""

import ml_dtypes
import numpy as np
import pytest

DTYPES = {"f16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}
both_halves = pytest.mark.parametrize("dtype", DTYPES.values(), ids=list(DTYPES))


def all_values(dtype):
    return np.arange(1 << 16, dtype="u2").view(dtype)


def bits(array):
    """With one pattern for all NaNs."""
    array = np.asarray(array)
    with np.errstate(invalid="ignore"):
        return np.where(array != array, 1, array.view(f"u{array.itemsize}"))


def assert_same(found, expected, what=""):
    assert found.dtype == expected.dtype, what
    np.testing.assert_array_equal(bits(found), bits(expected), what)


def assert_within_an_ulp(found, exact, what=""):
    with np.errstate(all="ignore"):
        expected = np.asarray(exact).astype(found.dtype)
    apart = abs(bits(found).astype("i4") - bits(expected))
    assert apart.max(initial=0) <= 1, f"{what}: {found.flat[apart.argmax()]} for {expected.flat[apart.argmax()]}"
