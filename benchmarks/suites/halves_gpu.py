"""Softmax, norms and a gate in bf16 beside PyTorch, on the GPU."""

from benchmarks.halves import suite

SUITE = suite(gpu=True)
