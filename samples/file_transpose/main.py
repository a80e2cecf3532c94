"""Transposes a .npy file that no rank has to hold whole. Usage: mpiexec -n 4 python main.py [SOURCE TARGET]."""

import sys
from pathlib import Path

import numpy as np

import krn


def main(source=None, target="out/transposed.npy"):
    mod = krn.load(Path(__file__).with_name("transpose.krn"))
    Path(target).parent.mkdir(exist_ok=True)
    if source is None:
        source, numbers = "out/numbers.npy", krn.empty((301, 203), "f64")
        mod.number(numbers)
        numbers.write_npy(source)

    transposed = mod.transpose(krn.read_npy(source))
    transposed.write_npy(target)

    before, after = np.load(source, mmap_mode="r"), np.load(target, mmap_mode="r")
    for region, _ in transposed.local_parts():
        np.testing.assert_array_equal(after[region], before.T[region])
    if krn.rank() == 0:
        print(f"file_transpose: {source} {before.shape} became {target} {after.shape}")
    return after


if __name__ == "__main__":
    main(*sys.argv[1:3])
