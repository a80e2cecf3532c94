"""One call of each of the standard library's algorithms."""

import numpy as np
from scipy import sparse

from krn import stdlib
from support.vectors import ordinary


def run_all(hold, length, **options):
    """The results by name, as NumPy values. `hold` turns a NumPy array into what the algorithms are given."""
    x, y, keys = (hold(ordinary(dtype, length, seed)) for seed, dtype in enumerate(["f4", "f4", "i1"]))
    a, b = hold(ordinary("f4", (23, 37), 3)), hold(ordinary("f4", (37, 19), 4))
    v, weights = hold(ordinary("f4", 37, 5)), hold(ordinary("f4", (3, 3), 6))
    field = hold(ordinary("f4", (length // 30, 131), 9))
    matrix = sparse.csr_array(np.triu(ordinary("f4", (29, 37), 7)))
    results = {
        "axpy": stdlib.axpy(3, x, y, **options),
        "dot": stdlib.dot(x, y, **options),
        "dot of matrices": stdlib.dot(field, field, **options),
        "axpy by a buffer": stdlib.axpy(stdlib.max(a, **options), field, field, **options),
        "gemv": stdlib.gemv(a, v, **options),
        "gemm": stdlib.gemm(a, b, **options),
        "spmv": stdlib.spmv(tuple(map(hold, (matrix.data, matrix.indices, matrix.indptr))), v, **options),
        "transpose": stdlib.transpose(a, **options),
        "convolve2d": stdlib.convolve2d(a, weights, "same", "wrap", **options),
        "sum": stdlib.sum(x, **options),
        "sum of a matrix": stdlib.sum(a, **options),
        "max": stdlib.max(x, **options),
        "argmin": stdlib.argmin(x, **options),
        "histogram": stdlib.histogram(x, **options)[0],
        "inclusive_scan": stdlib.inclusive_scan(x, **options),
        "exclusive_scan": stdlib.exclusive_scan(x, **options),
        "compact": stdlib.compact(x, hold(ordinary("f4", length, 8) < 0.4), **options),
        "sort": stdlib.sort(keys, **options),
        "argsort": stdlib.argsort(keys, **options),
    }
    return {name: result.numpy() if hasattr(result, "numpy") else result for name, result in results.items()}


def assert_same_bits(results, expected):
    for name, result in results.items():
        assert result.shape == expected[name].shape, name
        assert result.tobytes() == expected[name].tobytes(), name
