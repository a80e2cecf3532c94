"""Restores a faded picture, with a reduction by the user's own function. Leaves out/contrast_stretch.png."""

from pathlib import Path

import numpy as np
from PIL import Image

import krn


def faded_rings(height, width):
    y, x = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    return (120 + 20 * np.cos(30 * (x * x + y * y)) + 10 * x).astype(np.uint8)


def main(height=240, width=320):
    mod = krn.load(Path(__file__).with_name("contrast_stretch.krn"))
    faded = faded_rings(height, width)
    image = krn.buffer(faded)

    result = mod.stretch(image, mod.measure(image)).numpy()

    low, high = faded.min(), faded.max()
    np.testing.assert_array_equal(result, np.rint((faded - low) * 255.0 / (high - low)))
    if krn.rank() == 0:
        Path("out").mkdir(exist_ok=True)
        Image.fromarray(np.hstack([faded, result])).save("out/contrast_stretch.png")
        print(f"contrast_stretch: levels {low} to {high} now span 0 to 255; wrote out/contrast_stretch.png")
    return result


if __name__ == "__main__":
    main()
