"""A wave packet in a harmonic trap. It must keep its shape and follow the classical orbit, with the known phase."""

from pathlib import Path

import numpy as np

import krn

SIDE, DT = 18.0, 0.01
START = (2.0, 1.5j)  # place + i momentum, on each axis


def coherent_state(axes, time):
    factors = []
    for x, start in zip(axes, START, strict=True):
        now = start * np.exp(-1j * time)
        factors.append(np.exp(-((x - now.real) ** 2) / 2 + 1j * now.imag * (x - now.real / 2) - 0.5j * time))
    return np.outer(*factors) / np.sqrt(np.pi)


def main(height=60, width=64, steps=200):
    mod = krn.load(Path(__file__).with_name("schrodinger.krn"))
    y, x = axes = [np.linspace(-SIDE / 2, SIDE / 2, n, endpoint=False) for n in (height, width)]
    psi, potential = krn.buffer(coherent_state(axes, 0)), krn.buffer(np.add.outer(y**2, x**2) / 2)

    mod.evolve(psi, potential, SIDE, DT, steps)

    result = psi.numpy()
    error = np.abs(result - coherent_state(axes, steps * DT)).max()
    assert error < DT**2, error
    np.testing.assert_allclose(np.mean(np.abs(result) ** 2) * SIDE**2, 1, rtol=1e-12)
    if krn.rank() == 0:
        print(f"schrodinger: {steps} steps keep the norm, and stay within {error:.1e} of the exact solution")
    return result


if __name__ == "__main__":
    main()
