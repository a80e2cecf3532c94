"""Five computations, each written in many ways. A kernel's name is its family's, and then its spelling's."""

import re
from pathlib import Path

from benchmarks.harness.report import ratios, spread
from benchmarks.harness.suite import Peer, Suite

SOURCE = Path(__file__).with_name("spellings.krn")
FAMILIES = ("product", "rows", "columns", "softmax", "sweep")
COLUMN_MAJOR = "column_major"  # the plain kernel, on arguments in Fortran's order
CASES = (
    *(name for name in re.findall(r"^kernel (\w+)", SOURCE.read_text(), re.MULTILINE) if name not in FAMILIES),
    *(f"{family}_{COLUMN_MAJOR}" for family in FAMILIES),
)


def suite(gpu):
    module = "benchmarks.spellings.with_krn"
    return Suite(
        cases=tuple(sorted(CASES, key=lambda case: FAMILIES.index(case.partition("_")[0]))),
        peers=(Peer("plain", module, {"BENCHMARK_PLAIN": "1"}), Peer("spelled", module)),
        gpu=gpu,
        conclude=lambda table: spread("time over the plain spelling's", ratios(table, ["spelled"], "plain")),
    )
