"""Softmax, norms and a gate on bf16 tensors, each written the obvious way."""

from pathlib import Path

from benchmarks.harness.beside_torch import beside_torch

SOURCE = Path(__file__).with_name("halves.krn")

# The kernel, and the length of its rows. An odd one has no aligned rows.
CASES = {
    "softmax": ("softmax", 4096),
    "softmax_1000": ("softmax", 1000),
    "softmax_50257": ("softmax", 50257),
    "layer_norm": ("layer_norm", 4096),
    "layer_norm_768": ("layer_norm", 768),
    "rms_norm": ("rms_norm", 4096),
    "swiglu": ("swiglu", 4096),
}
ELEMENTS = (1 << 16, 1 << 23, 1 << 27)  # for a trial, for the CPU and for the GPU


def suite(gpu):
    return beside_torch("benchmarks.halves.peers", CASES, gpu)
