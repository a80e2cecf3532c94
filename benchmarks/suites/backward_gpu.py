"""Backward of softmax, layer norm and dense layers beside PyTorch's own, on the GPU."""

from benchmarks.backward import suite

SUITE = suite(gpu=True)
