"""A small launch on the CPU, the wave's first launch with a cold and a warm cache, and the import."""

from benchmarks.harness.report import ratios
from benchmarks.harness.suite import Peer, Suite


def conclude(table):
    if "numba" in table.get("first-cold", {}) and "krn" in table.get("first-cached", {}):
        share = table["first-cached"]["krn"].seconds / table["first-cold"]["numba"].seconds
        yield f"a first launch from krn's cache takes {share:.2f}x Numba's cold one"
    for ratio in ratios(table, ["krn"], "numpy").values():
        yield f"importing krn takes {ratio:.2f}x as long as importing NumPy"


SUITE = Suite(
    cases=("arrays", "buffers", "tensors", "shapes", "replay", "first-cold", "first-cached", "import"),
    peers=(
        Peer("krn", "benchmarks.launch.with_krn", {"KRN_BACKEND": "cpu"}),
        Peer(
            "numba", "benchmarks.launch.with_numba", cases=("arrays", "buffers", "first-cold", "first-cached", "import")
        ),
        Peer("numba-parallel", "benchmarks.launch.with_numba", {"BENCHMARK_PARALLEL": "1"}, cases=("arrays",)),
        Peer("numpy", "benchmarks.launch.with_numpy", cases=("import",)),
    ),
    conclude=conclude,
)
