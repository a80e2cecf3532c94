"""Fourier transforms on the GPU, beside cuFFT."""

from benchmarks.fourier import suite

SUITE = suite("cuda", "torch")
