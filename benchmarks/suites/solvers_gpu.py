"""Programs of many small steps on the GPU, beside JAX."""

from benchmarks.solvers import suite

SUITE = suite(gpu=True)
