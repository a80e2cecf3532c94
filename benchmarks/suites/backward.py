"""Backward of softmax, layer norm and dense layers beside PyTorch's own, on the CPU."""

from benchmarks.backward import suite

SUITE = suite(gpu=False)
