"""Stencil programs on the GPU, beside `fuse=False` and torch.compile."""

from benchmarks.fusion import suite

SUITE = suite(gpu=True)
