"""Kernels launched from Python, beside the same ones exported to C, on the CPU."""

from benchmarks.harness.report import ratios, spread
from benchmarks.harness.suite import Peer, Suite
from benchmarks.kernels import STANDARD

SUITE = Suite(
    cases=STANDARD,
    peers=(
        Peer("python", "benchmarks.kernels.with_krn", {"KRN_BACKEND": "cpu"}),
        Peer("exported", "benchmarks.kernels.with_export", {"KRN_BACKEND": "cpu"}),
    ),
    conclude=lambda table: spread("time of the export over Python's", ratios(table, ["exported"], "python")),
)
