"""Blurs an image, then sharpens it. Usage: main.py [IMAGE]; without one it draws a test card."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

import krn


def draw_test_card():
    y, x = np.mgrid[:200, :300]
    rings, squares = np.hypot(y - 100, x - 150) // 12 % 2, (y // 25 + x // 25) % 2
    return np.dstack([255 * rings, 255 * squares, x * 255 // 299]).astype(np.uint8)


def with_numpy(image, weights):
    r = len(weights) // 2
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(image, [(r, r), (r, r), (0, 0)], "edge"), weights.shape, (0, 1)
    )
    return np.einsum("yxcji,ji->yxc", windows, weights).round().clip(0, 255)


def main(path=None):
    mod = krn.load(Path(__file__).with_name("convolution.krn"))
    image = np.asarray(Image.open(path).convert("RGB")) if path else draw_test_card()

    soft = mod.blur(krn.buffer(image))
    sharpened = mod.sharpen(soft, 4.0).numpy()
    blurred = soft.numpy()

    binomial = np.array([1, 4, 6, 4, 1]) / 16
    np.testing.assert_array_equal(blurred, with_numpy(image, np.outer(binomial, binomial)))
    np.testing.assert_array_equal(sharpened, with_numpy(blurred, np.array([[0, -1.0, 0], [-1, 5, -1], [0, -1, 0]])))
    if krn.rank() == 0:
        Path("out").mkdir(exist_ok=True)
        Image.fromarray(np.hstack([image, blurred, sharpened])).save("out/convolution.png")
        print("convolution: blur and sharpen equal NumPy's; wrote out/convolution.png")
    return sharpened


if __name__ == "__main__":
    main(*sys.argv[1:2])
