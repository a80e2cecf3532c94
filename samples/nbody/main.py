"""A cloud of stars that collapses under its own gravity, by direct summation."""

from pathlib import Path

import numpy as np

import krn

DT = 0.01


def with_numpy(pos, mass, steps):
    vel = np.zeros_like(pos)
    for _ in range(steps):
        d = pos[None] - pos[:, None]
        vel = vel + DT * np.einsum("ijk,ij->ik", d, mass * ((d * d).sum(axis=2) + 0.01) ** -1.5)
        pos = pos + DT * vel
    return pos


def main(n=300, steps=20):
    mod = krn.load(Path(__file__).with_name("nbody.krn"))
    rng = np.random.default_rng(0)
    start, masses = rng.standard_normal((n, 3), np.float32), rng.random(n, np.float32) * (2 / n)
    pos, vel, mass = krn.buffer(start), krn.zeros((n, 3), "f32"), krn.buffer(masses)

    for _ in range(steps):
        mod.kick(pos, mass, vel, DT)
        mod.drift(pos, vel, DT)

    end, momentum = pos.numpy(), masses @ vel.numpy()
    np.testing.assert_allclose(end, with_numpy(start.astype(np.float64), masses, steps), atol=1e-5)
    np.testing.assert_allclose(momentum, 0, atol=1e-6)
    if krn.rank() == 0:
        print(f"nbody: {steps} steps of {n} bodies agree with NumPy and keep their momentum")
    return end


if __name__ == "__main__":
    main()
