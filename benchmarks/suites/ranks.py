"""A wave step, beside a hand-written mpi4py halo exchange around the same kernel; `weak` grows with the ranks."""

from benchmarks.harness.report import cores
from benchmarks.harness.suite import Peer, Suite

COUNTS = [count for count in (1, 2, 4, 8, 16) if count <= max(2, cores())]
ENV = {
    "KRN_BACKEND": "cpu",
    "KRN_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Open MPI refuses root, and counts a core with two hardware threads as one.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
MPIEXEC = ("mpiexec", "-n", str(COUNTS[-1]))


def conclude(table):
    for size, title in (("4096", "strong scaling, speed-up"), ("weak", "weak scaling, efficiency")):
        for peer, alone in table.get(f"{size}-on-1", {}).items():
            rows = {count: table.get(f"{size}-on-{count}", {}) for count in COUNTS[1:]}
            steps = [
                f"{alone.seconds / row[peer].seconds:.2f} on {count}" for count, row in rows.items() if peer in row
            ]
            yield f"{title}, {peer}: {', '.join(steps)}"


SUITE = Suite(
    cases=(
        *(f"{size}-on-{count}" for size in ("4096", "weak") for count in COUNTS),
        *(f"128-on-{count}" for count in sorted({2, COUNTS[-1]})),
    ),
    peers=(
        Peer("krn", "benchmarks.ranks.with_krn", ENV, launcher=MPIEXEC),
        Peer("program", "benchmarks.ranks.with_krn", ENV | {"BENCHMARK_PROGRAM": "1"}, launcher=MPIEXEC),
        Peer("by-hand", "benchmarks.ranks.by_hand", ENV, launcher=MPIEXEC),
    ),
    conclude=conclude,
)
