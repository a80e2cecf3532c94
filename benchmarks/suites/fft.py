"""Fourier transforms on the CPU, beside SciPy's."""

from benchmarks.fourier import suite

SUITE = suite("cpu", "scipy")
