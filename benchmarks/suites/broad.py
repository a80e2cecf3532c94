"""Thirty kernels of linear algebra, neural networks and imaging beside PyTorch, on the CPU."""

from benchmarks.broad import suite

SUITE = suite(gpu=False)
