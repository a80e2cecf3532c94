"""Kernels of linear algebra, neural networks, images and grids, each written the obvious way."""

from pathlib import Path

from benchmarks.harness.beside_torch import beside_torch

SOURCE = Path(__file__).with_name("broad.krn")

# Each size is for a trial, for the CPU and for the GPU.
_ROWS = {"M": (9, 4096, 16384), "N": (37, 1000, 4000)}
_PRODUCT = {"M": (9, 700, 4000), "N": (37, 800, 4000), "K": (21, 512, 1024)}
_IMAGES = {"B": (2, 4, 64), "C": (5, 64, 128), "H": (8, 56, 56), "W": (8, 56, 56)}
_PICTURE = {"H": (9, 1080, 4320), "W": (37, 1920, 7680)}
_SQUARE = {"N": (37, 3000, 12000)}
_TABLE = {"V": (11, 20000, 100000), "D": (37, 256, 512)}
SIZES = {
    "gemv": {"M": (9, 4000, 16000), "N": (37, 5001, 5001)},
    "two_gemv": _SQUARE,
    "both_ways": _SQUARE,
    "gram": {"N": _PRODUCT["N"], "K": _PRODUCT["K"]},
    "syr2k": {"N": _PRODUCT["N"], "K": _PRODUCT["K"]},
    "symm": {"M": _PRODUCT["M"], "N": _PRODUCT["N"]},
    "long_product": {"M": (5, 48, 64), "N": (7, 64, 64), "K": (99, 100000, 2000000)},
    "gathered_product": _PRODUCT | {"V": _TABLE["V"]},
    "cosine": _PRODUCT,
    "nearest": {"N": (37, 20000, 500000), "D": (5, 32, 64), "K": (7, 100, 256)},
    "softmax": _ROWS,
    "layer_norm": _ROWS,
    "cross_entropy": {"M": (9, 512, 4096), "V": (37, 8000, 32000)},
    "channel_moments": _IMAGES | {"B": (2, 32, 128)},
    "causal_scores": {"B": (2, 12, 64), "T": (19, 512, 1024), "D": (9, 64, 64)},
    "gated": _PRODUCT,
    "strided_conv": _IMAGES | {"F": (6, 128, 256), "R": (3, 3, 3)},
    "channels_last_conv": _IMAGES | {"F": (6, 64, 128)},
    "depthwise_conv": _IMAGES | {"B": (2, 16, 64), "R": (3, 5, 5)},
    "max_pool": _IMAGES | {"B": (2, 16, 256)},
    "embedding_bag": _TABLE | {"M": (9, 2048, 16384), "K": (3, 20, 32)},
    "scatter_rows": _TABLE | {"M": (9, 16384, 131072)},
    "column_sums": _ROWS,
    "channels_last": _IMAGES | {"B": (2, 16, 128)},
    "running_sum": _ROWS,
    "fir": {"N": (37, 1000000, 30000000), "K": (5, 63, 63)},
    "blur_pixels": _PICTURE,
    "warp": _PICTURE,
    "wide_laplacian": dict.fromkeys("DHW", (11, 200, 512)),
    "potential": {"N": (37, 3000, 16000)},
}


def suite(gpu):
    return beside_torch("benchmarks.broad.peers", SIZES, gpu)
