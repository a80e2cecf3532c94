"""A small launch whose step number is new, beside a repeated one: as an index into a table, and in the domain."""

from benchmarks.harness.suite import Peer, Suite
from benchmarks.suites.ranks import ENV

MPIEXEC = ("mpiexec", "-n", "2")

SUITE = Suite(
    cases=tuple(f"{kernel}-on-{ranks}" for ranks in (1, 2) for kernel in ("table", "domain")),
    peers=(
        Peer("repeated", "benchmarks.launch.with_steps", ENV, launcher=MPIEXEC),
        Peer("new", "benchmarks.launch.with_steps", ENV | {"BENCHMARK_NEW": "1"}, launcher=MPIEXEC),
    ),
)
