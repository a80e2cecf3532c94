"""Taylor-Green vortices in a periodic box, which viscosity slows at a known rate."""

from pathlib import Path

import numpy as np

import krn

VISCOSITY = 0.1
SPEED = 0.02


def vortices(dtype, side):
    y, x = np.indices((side, side)) * (2 * np.pi / side)
    flow = np.zeros((side, side), dtype)
    flow["velocity"] = SPEED * np.dstack([-np.cos(x) * np.sin(y), np.sin(x) * np.cos(y)])
    flow["density"] = 1 - 0.75 * SPEED**2 * (np.cos(2 * x) + np.cos(2 * y))
    return flow


def main(side=64, steps=300):
    mod = krn.load(Path(__file__).with_name("lattice_boltzmann.krn"))
    before = vortices(mod.Flow, side)
    flow = krn.buffer(before)
    mod.simulate(flow, VISCOSITY, steps)

    after = flow.numpy()
    decay = np.exp(-2 * VISCOSITY * (2 * np.pi / side) ** 2 * steps)
    np.testing.assert_allclose(after["velocity"], decay * before["velocity"], atol=0.005 * SPEED)
    np.testing.assert_allclose(after["density"].mean(dtype=np.float64), 1, rtol=1e-5)
    if krn.rank() == 0:
        print(f"lattice_boltzmann: in {steps} steps the vortices slow to {decay:.3f} of their speed, as theory says")
    return after["velocity"]


if __name__ == "__main__":
    main()
