"""Thirty kernels of linear algebra, neural networks and imaging beside PyTorch, on the GPU."""

from benchmarks.broad import suite

SUITE = suite(gpu=True)
