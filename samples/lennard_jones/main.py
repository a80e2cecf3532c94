"""A Lennard-Jones crystal melts. Sorting the atoms by cell builds the cell lists, and moves atoms between ranks."""

from pathlib import Path

import numpy as np

import krn
from krn import stdlib

DENSITY, TEMPERATURE, DT = 0.8442, 1.44, 0.004
CUTOFF, SKIN = 2.5, 0.4
STEPS_PER_SORT = 10


class Atoms:
    def __init__(self, side):
        self.mod, count = krn.load(Path(__file__).with_name("lennard_jones.krn")), 4 * side**3
        length = (count / DENSITY) ** (1 / 3)
        self.cube = {"length": length, "cells": int(length / (CUTOFF + SKIN))}
        self.position, self.velocity = krn.empty((count, 3), "f64"), krn.empty((count, 3), "f64")
        self.mod.crystal(self.cube, side, TEMPERATURE, self.position, self.velocity)
        self.sort()

    def sort(self):
        cell = self.mod.locate(self.cube, self.position)
        self.cell, self.position = stdlib.sort_by_key(cell, self.position)
        _, self.velocity = stdlib.sort_by_key(cell, self.velocity)
        self.starts = stdlib.exclusive_scan(stdlib.bincount(self.cell, self.cube["cells"] ** 3 + 1))

    def advance(self):
        self.mod.advance(self.cube, self.position, self.velocity, self.cell, self.starts, DT, STEPS_PER_SORT)

    def measure(self):
        """The forces, and the total energy."""
        force, energy = self.mod.measure(self.cube, self.position, self.velocity, self.cell, self.starts, DT)
        return force, energy.item()


def forces_from_all_pairs(position, length, chosen):
    d = position[chosen, None] - position
    d -= length * np.rint(d / length)
    r2 = (d**2).sum(2, keepdims=True)
    r2[(r2 == 0) | (r2 >= CUTOFF**2)] = np.inf
    return (d * (48 * r2**-7 - 24 * r2**-4)).sum(1)


def main(side=7, sorts=8):
    atoms = Atoms(side)
    (_, energy), momentum = atoms.measure(), atoms.velocity.numpy().sum(0)
    for _ in range(sorts):
        atoms.sort()
        atoms.advance()

    (force, final_energy), position = atoms.measure(), atoms.position.numpy()
    chosen = np.linspace(0, len(position) - 1, 100, dtype=int)
    expected = forces_from_all_pairs(position, atoms.cube["length"], chosen)
    np.testing.assert_allclose(force.numpy()[chosen], expected, atol=1e-9)
    np.testing.assert_allclose(atoms.velocity.numpy().sum(0), momentum, atol=1e-9)
    drift = abs(final_energy / energy - 1)
    assert drift < 5e-4, drift
    if krn.rank() == 0:
        steps = sorts * STEPS_PER_SORT
        print(f"lennard_jones: {len(position)} atoms keep their momentum for {steps} steps, and energy to {drift:.0e}")
    return position


if __name__ == "__main__":
    main()
