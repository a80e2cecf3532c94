"""Stencil programs on the CPU, beside `fuse=False`, and Halide and Devito where they are installed."""

from benchmarks.fusion import suite

SUITE = suite(gpu=False)
