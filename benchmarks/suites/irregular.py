"""A step of irregular work on ranks, with bytes received over those needed, and held over a share and its ghosts."""

from benchmarks.harness.report import cores, ratios
from benchmarks.harness.suite import Peer, Suite
from benchmarks.suites.ranks import ENV

# Bytes are counted on 8 ranks, even where those must share cores.
COUNTS = sorted({8, max(2, min(cores(), 16))})
FEWER = [count for count in COUNTS if count <= 8]
CASES = {
    name: tuple(f"{name}-on-{count}" for count in counts)
    for name, counts in (("seismic", COUNTS), ("solver", COUNTS), ("dynamics", FEWER), ("mesh", FEWER))
}


def peer(name, function, cases=None, ranks=COUNTS[-1]):
    launcher = ("mpiexec", "-n", str(ranks))
    return Peer(name, "benchmarks.irregular.job", ENV | {"BENCHMARK_PEER": function}, cases, launcher)


def conclude(table):
    for title, by_case in (
        ("time over the bare stencil's", ratios(table, ["krn"], "stencil")),
        ("time over the time-tiled stencil's", ratios(table, ["krn"], "tiled-stencil")),
        ("speed beside the exchange by hand", ratios(table, ["by-hand"], "krn")),
        ("speed-up over one rank", ratios(table, ["one-rank"], "krn")),
    ):
        if by_case:
            yield f"{title}: {', '.join(f'{ratio:.2f} ({case})' for case, ratio in by_case.items())}"


SUITE = Suite(
    cases=sum(CASES.values(), ()),
    peers=(
        peer("krn", "with_krn"),
        peer("stencil", "stencil", CASES["seismic"]),
        peer("tiled-stencil", "tiled_stencil", CASES["seismic"]),
        peer("by-hand", "by_hand", CASES["solver"]),
        peer("one-rank", "with_krn", CASES["dynamics"] + CASES["mesh"], ranks=1),
    ),
    conclude=conclude,
)
