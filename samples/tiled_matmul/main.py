"""A matrix product with work-groups and local memory, on sizes that the tiles do not divide."""

from pathlib import Path

import numpy as np

import krn


def main(m=100, k=75, n=90):
    mod = krn.load(Path(__file__).with_name("tiled_matmul.krn"))
    rng = np.random.default_rng(0)
    a, b = rng.random((m, k), np.float32), rng.random((k, n), np.float32)

    c = mod.matmul(krn.buffer(a), krn.buffer(b)).numpy()

    np.testing.assert_allclose(c, a.astype(np.float64) @ b, rtol=1e-5)
    if krn.rank() == 0:
        print(f"tiled_matmul: {m} x {k} times {k} x {n} agrees with NumPy")
    return c


if __name__ == "__main__":
    main()
