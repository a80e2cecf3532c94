"""A matrix product written as its definition. krn allocates the output that the call leaves out."""

from pathlib import Path

import numpy as np

import krn


def main(m=150, k=211, n=173):
    mod = krn.load(Path(__file__).with_name("matmul.krn"))
    rng = np.random.default_rng(0)
    a, b = rng.random((m, k), np.float32), rng.random((k, n), np.float32)

    c = mod.matmul(krn.buffer(a), krn.buffer(b)).numpy()

    np.testing.assert_allclose(c, a.astype(np.float64) @ b, rtol=1e-5)
    if krn.rank() == 0:
        print(f"matmul: {m} x {k} times {k} x {n} agrees with NumPy")
    return c


if __name__ == "__main__":
    main()
