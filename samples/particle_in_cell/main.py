"""Two cold streams of electrons pass through each other. A ripple must grow at the rate that linear theory gives."""

from pathlib import Path

import numpy as np

import krn

CELLS, DT, STEPS = 128, 0.2, 150
WAVE_NUMBER = 2 * np.pi / CELLS
SPEED = np.sqrt(3 / 8) / WAVE_NUMBER  # with which the longest wave grows fastest
RATE = np.sqrt(1 / 8)


def main(count=16384):
    mod = krn.load(Path(__file__).with_name("particle_in_cell.krn"))
    even = (np.arange(count) + 0.5) * CELLS / count
    x = krn.buffer(even + 1e-5 * np.sin(WAVE_NUMBER * even))
    v, amplitudes = krn.buffer(np.resize([SPEED, -SPEED], count)), krn.empty(STEPS, "f64")

    mod.simulate(x, v, CELLS, DT, amplitudes)

    result, late = amplitudes.numpy(), np.arange(STEPS * 2 // 3, STEPS)
    rate = np.polyfit(late * DT, np.log(result[late]), 1)[0]
    np.testing.assert_allclose(rate, RATE, rtol=0.02)
    np.testing.assert_allclose(v.numpy().mean(), 0, atol=1e-10)
    if krn.rank() == 0:
        print(f"particle_in_cell: two streams keep their momentum; a ripple grows at {rate:.4f}, in theory {RATE:.4f}")
    return result


if __name__ == "__main__":
    main()
