"""The Mandelbrot set: each work-item loops for as long as it needs. Leaves out/mandelbrot.png."""

from pathlib import Path

import numpy as np
from PIL import Image

import krn


def with_numpy(height, width, limit):
    c = np.linspace(-2.2, 1.0, width, endpoint=False) + 1j * np.linspace(-1.2, 1.2, height, endpoint=False)[:, None]
    z, steps = np.zeros_like(c), np.zeros(c.shape, np.int32)
    for _ in range(limit):
        inside = np.abs(z) <= 2
        z[inside] = z[inside] ** 2 + c[inside]
        steps += inside
    return steps


def main(height=384, width=512, limit=100):
    mod = krn.load(Path(__file__).with_name("mandelbrot.krn"))
    plane = krn.empty((height, width), "i32")

    mod.mandelbrot(plane, limit)

    steps = plane.numpy()
    if krn.rank() == 0:
        # At the set's edge, rounding decides when a point escapes.
        assert np.mean(steps == with_numpy(height, width, limit)) > 0.995
        Path("out").mkdir(exist_ok=True)
        Image.fromarray((255 * np.sqrt(steps % limit / limit)).astype(np.uint8)).save("out/mandelbrot.png")
        print("mandelbrot: agrees with NumPy; wrote out/mandelbrot.png")
    return steps


if __name__ == "__main__":
    main()
