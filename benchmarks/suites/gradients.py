"""Gradients of time loops on the CPU, beside an adjoint by hand and JAX."""

from benchmarks.gradients import suite

SUITE = suite(gpu=False)
