"""Softmax, norms and a gate in bf16 beside PyTorch, on the CPU."""

from benchmarks.halves import suite

SUITE = suite(gpu=False)
