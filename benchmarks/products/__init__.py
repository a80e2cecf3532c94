"""Products of halves, bytes and f64, which matrix and dot-product instructions take."""

from pathlib import Path

from benchmarks.harness.report import ratios, spread
from benchmarks.harness.suite import Peer, Suite

SOURCE = Path(__file__).with_name("products.krn")


def _types(factors, sums, results=None):
    return {"T": factors, "S": sums, "R": results or factors}


_F64, _F16, _BF16, _I8 = _types("f64", "f64"), _types("f16", "f32"), _types("bf16", "f32"), _types("i8", "i32", "i32")
_SQUARE = dict.fromkeys("MNK", 4096)
_IMAGES = {"B": 64, "H": 56, "W": 56, "C": 128, "F": 256}
# Each case's kernel, and its types and sizes.
ON_THE_GPU = {
    "matmul_f64": ("matmul", _F64 | _SQUARE),
    "matmul_f16": ("matmul", _F16 | _SQUARE),
    "matmul_bf16": ("matmul", _BF16 | _SQUARE),
    "matmul_f16_to_f32": ("matmul", _F16 | _SQUARE | {"R": "f32"}),
    "matmul_i8": ("matmul", _I8 | _SQUARE),
    "by_rows_i8": ("by_rows", _I8 | _SQUARE),
    "by_columns_f16": ("by_columns", _F16 | _SQUARE),
    "small_f16": ("matmul", _F16 | dict.fromkeys("MNK", 1024)),
    "odd_f16": ("matmul", _F16 | {"M": 3001, "N": 4003, "K": 2005}),
    "odd_f64": ("matmul", _F64 | {"M": 3001, "N": 4003, "K": 2005}),
    "thin_bf16": ("by_rows", _BF16 | {"M": 16, "N": 8192, "K": 8192}),
    "long_f16": ("by_columns", _F16 | {"M": 256, "N": 256, "K": 500000}),
    "gram_f64": ("gram", _F64 | {"N": 4000, "K": 2000}),
    "gram_bf16": ("gram", _BF16 | {"N": 4000, "K": 2000}),
    "scaled_f64": ("scaled", _F64 | {"M": 4000, "N": 4000, "K": 1000}),
    "layer_bf16": ("layer", _BF16 | {"M": 8000, "N": 4000, "K": 1024}),
    "scores_bf16": ("scores", _BF16 | {"B": 64, "M": 1024, "K": 64}),
    "causal_bf16": ("causal", _BF16 | {"B": 64, "M": 2048, "N": 128}),
    "channels_last_f16": ("channels_last", _F16 | _IMAGES),
    "channels_first_f16": ("channels_first", _F16 | _IMAGES),
}
ON_THE_CPU = {
    "matmul_i8": ("matmul", _I8 | dict.fromkeys("MNK", 2048)),
    "by_rows_i8": ("by_rows", _I8 | {"M": 1000, "N": 3000, "K": 1000}),
}


def suite(gpu):
    return Suite(
        cases=tuple(ON_THE_GPU if gpu else ON_THE_CPU),
        peers=tuple(Peer(name, "benchmarks.products.peers", {"BENCHMARK_PEER": name}) for name in ("krn", "torch")),
        gpu=gpu,
        conclude=lambda table: spread("speed over PyTorch", ratios(table, ["torch"], "krn")),
    )
