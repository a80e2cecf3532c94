"""Waveform inversion: finds the speeds inside a ring of receivers from what they hear. Leaves out/inversion.png.

Under mpiexec, every rank runs SciPy's L-BFGS on the same numbers, and krn splits the simulation and its adjoint.
"""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy.optimize import minimize

import krn

BACKGROUND, CONTRAST = 0.55, 0.05  # in cells for each step
RING = 0.7  # its radius, where the grid spans -1..1
PERIOD = 16  # of the wavelet, in steps


def hidden_model(z, x):
    """A fast arc over two slow discs."""

    def inside(distance):
        return (1 - np.tanh(distance / 0.03)) / 2

    arc = inside(abs(np.hypot(z, x) - 0.36) - 0.07) * inside(0.08 - z)
    discs = sum(inside(np.hypot(z + 0.2, x - side) - 0.12) for side in (-0.22, 0.22))
    return BACKGROUND + CONTRAST * (arc - discs)


def on_the_ring(count, side, turn=0.0):
    angles = 2 * np.pi * (np.arange(count) + turn) / count
    return np.int32(np.rint((RING * np.c_[np.sin(angles), np.cos(angles)] + 1) * (side - 1) / 2))


def save_picture(models, receivers, path):
    level = (np.stack(models) - BACKGROUND) / CONTRAST
    shades = ([30, 245, 190], [90, 245, 40], [180, 245, 40])
    colours = np.stack([np.interp(level, [-1, 0, 1], own) for own in shades], axis=-1).astype(np.uint8)
    colours[:, *receivers.T] = 0
    picture = Image.fromarray(np.hstack(colours))
    path.parent.mkdir(exist_ok=True)
    picture.resize((6 * picture.width, 6 * picture.height), Image.Resampling.NEAREST).save(path)


def main(side=60, shots=6, iterations=15, tolerance=0.07):
    mod = krn.load(Path(__file__).with_name("inversion.krn"))
    z, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    hidden, is_unknown = hidden_model(z, x), np.hypot(z, x) < RING - 0.1
    phase = (np.pi * (np.arange(2 * side + PERIOD) / PERIOD - 1)) ** 2
    damping = 3 * np.maximum(np.maximum(abs(z), abs(x)) - RING, 0) ** 2
    wavelet, receivers = (1 - 2 * phase) * np.exp(-phase), on_the_ring(5 * shots, side)
    setting = np.float32(damping), on_the_ring(shots, side, 0.1), np.float32(wavelet), receivers
    setting = [krn.buffer(own) for own in setting]
    observed = mod.survey(krn.buffer(np.float32(hidden)), *setting)

    gradient = mod.misfit.vjp("speed", value=True)

    def model(unknowns):
        speed = np.full((side, side), BACKGROUND, np.float32)
        speed[is_unknown] += CONTRAST * unknowns
        return speed

    def objective(unknowns):
        loss, d_speed = gradient(krn.buffer(model(unknowns)), *setting, observed)
        return loss.item(), CONTRAST * np.float64(d_speed.numpy()[is_unknown])

    start = np.zeros(is_unknown.sum())
    bounds = [(-2, 2)] * len(start)  # faster waves would be unstable
    found = minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": iterations})

    speed = model(found.x)
    error = np.linalg.norm(speed - hidden) / np.linalg.norm(hidden - BACKGROUND)
    assert error < tolerance, error
    if krn.rank() == 0:
        save_picture([hidden, speed], receivers, Path("out/inversion.png"))
        print(f"inversion: {found.nfev} gradients find the hidden model to within {error:.0%}; wrote out/inversion.png")
    return speed


if __name__ == "__main__":
    main()
