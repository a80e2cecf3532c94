"""Plain kernels on the CPU, beside Numba (parallel, fastmath), Taichi and OpenBLAS."""

from benchmarks.harness.report import ratios, spread
from benchmarks.harness.suite import Peer, Suite
from benchmarks.kernels import STANDARD


def conclude(table):
    standard = {case: row for case, row in table.items() if case in STANDARD}
    yield from spread("speed over the faster of Numba and Taichi", ratios(standard, ["numba", "taichi"], "krn"))


SUITE = Suite(
    cases=("copy", *STANDARD, "matmul-2048"),
    peers=(
        Peer("krn", "benchmarks.kernels.with_krn", {"KRN_BACKEND": "cpu"}),
        Peer("numba", "benchmarks.kernels.with_numba", cases=("copy", *STANDARD)),
        Peer("taichi", "benchmarks.kernels.with_taichi", {"TI_SKIP_VERSION_CHECK": "ON"}, cases=STANDARD),
        Peer("openblas", "benchmarks.kernels.with_numpy", cases=("matmul", "matmul-2048")),
    ),
    conclude=conclude,
)
