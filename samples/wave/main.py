"""Two drops on a pond. Leaves out/wave.png, and prints a checksum that is the same on any number of ranks."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image

import krn

C = 0.2  # (speed * time step / cell size) squared


def with_numpy(u, steps):
    up = u
    for _ in range(steps):
        p = np.pad(u, 1, "edge")
        u, up = 2 * u - up + C * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u), u
    return u


def save_picture(height, path):
    level = height / np.abs(height).max()
    channels = [np.interp(level, [-1, 0, 1], shades) for shades in ([5, 30, 255], [15, 110, 255], [50, 170, 255])]
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(np.dstack(channels).astype(np.uint8)).save(path)


def main(height=360, width=480, steps=400):
    mod = krn.load(Path(__file__).with_name("wave.krn"))
    surface = krn.empty((height, width), "f32")
    mod.pond(surface, C, steps=0)
    start = surface.numpy()
    mod.pond(surface, C, steps)

    result = surface.numpy()
    if krn.rank() == 0:
        np.testing.assert_allclose(result, with_numpy(start.astype(np.float64), steps), atol=1e-4)
        save_picture(result, Path("out/wave.png"))
        print(f"wave: {steps} steps agree with NumPy; checksum {zlib.crc32(result):08x}; wrote out/wave.png")
    return result


if __name__ == "__main__":
    main()
