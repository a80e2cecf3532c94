"""A histogram, with no atomics or private bins in sight."""

from pathlib import Path

import numpy as np

import krn


def main(n=300_007):
    mod = krn.load(Path(__file__).with_name("histogram.krn"))
    pixels = np.random.default_rng(0).normal(128, 40, n).clip(0, 255).astype(np.uint8)

    counts = mod.histogram(krn.buffer(pixels)).numpy()

    np.testing.assert_array_equal(counts, np.bincount(pixels, minlength=256))
    if krn.rank() == 0:
        print(f"histogram: the counts of {n} bytes equal NumPy's; the commonest is {counts.argmax()}")
    return counts


if __name__ == "__main__":
    main()
