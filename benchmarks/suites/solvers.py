"""Programs of many small steps on the CPU, beside Numba and JAX."""

from benchmarks.solvers import suite

SUITE = suite(gpu=False)
