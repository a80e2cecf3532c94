"""The smallest kernel: on NumPy arrays in place, and on buffers that krn splits between ranks."""

from pathlib import Path

import numpy as np

import krn


def main(n=100_003):
    mod = krn.load(Path(__file__).with_name("saxpy.krn"))
    x, y = np.random.default_rng(0).random((2, n), np.float32)
    expected = 2 * x + y

    spread = krn.buffer(y)
    mod.saxpy(2.0, krn.buffer(x), spread)
    mod.saxpy(2.0, x, y)

    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(spread.numpy(), expected)
    if krn.rank() == 0:
        print(f"saxpy: {n} elements equal NumPy's")
    return y


if __name__ == "__main__":
    main()
