"""Products of 8-bit integers beside PyTorch, on the CPU."""

from benchmarks.products import suite

SUITE = suite(gpu=False)
