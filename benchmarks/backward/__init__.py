"""The backward pass of layers that are written the obvious way, through `krn.torch.op`."""

from pathlib import Path

from benchmarks.harness.beside_torch import beside_torch

SOURCE = Path(__file__).with_name("backward.krn")

# The kernel, its type, and its rows and their length on a GPU. A product's matrix is square.
CASES = {
    "softmax": ("softmax", "float32", 16384, 4096),
    "softmax_1000": ("softmax", "float32", 65536, 1000),
    "softmax_bf16": ("softmax", "bfloat16", 32768, 4096),
    "layer_norm": ("layer_norm", "float32", 16384, 4096),
    "layer_norm_768": ("layer_norm", "float32", 65536, 768),
    "layer_norm_bf16": ("layer_norm", "bfloat16", 32768, 4096),
    "linear": ("linear", "float32", 8192, 2048),
    "dense": ("dense", "float32", 8192, 2048),
    "dense_bf16": ("dense", "bfloat16", 8192, 4096),
}


def suite(gpu):
    return beside_torch("benchmarks.backward.peers", CASES, gpu)
