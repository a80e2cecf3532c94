"""Solves Poisson's equation on a square by multigrid, whose rate of convergence does not depend on the grid."""

from pathlib import Path

import numpy as np

import krn

CYCLES = 8
RATE = 0.1  # the most of the residual that a cycle may leave


def problem(side):
    """A solution that is zero on the edge, and minus its Laplacian."""
    y, x = (np.indices((side, side)) + 1) / (side + 1)
    wave, bump = np.sin(2 * np.pi * y), x * (1 - x) * np.exp(x)
    return wave * bump, wave * (4 * np.pi**2 * bump + x * (3 + x) * np.exp(x))


def main(sides=(31, 255)):
    mod = krn.load(Path(__file__).with_name("multigrid.krn"))
    for side in sides:
        exact, f = problem(side)
        solution, residuals = (result.numpy() for result in mod.solve(krn.buffer(f), CYCLES=CYCLES))
        rate = (residuals[1:] / residuals[:-1]).max()
        np.testing.assert_array_less(rate, RATE)
        # What is left is the stencil's own error, which falls with the square of the spacing.
        np.testing.assert_allclose(solution, exact, rtol=0, atol=1.5 / (side + 1) ** 2)
    if krn.rank() == 0:
        print(f"multigrid: {side**2} unknowns agree with the known solution; a cycle leaves {rate:.3f} of the residual")
    return solution


if __name__ == "__main__":
    main()
