"""Products of halves, bytes and f64 beside PyTorch, on the GPU's matrix units."""

from benchmarks.products import suite

SUITE = suite(gpu=True)
