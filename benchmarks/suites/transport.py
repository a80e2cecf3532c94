"""Steps a second of the photon transport sample on the CPU, beside the same program in Numba."""

from benchmarks.harness.suite import Peer, Suite

SUITE = Suite(
    cases=("photons",),
    peers=(
        Peer("krn", "benchmarks.transport.with_krn", {"KRN_BACKEND": "cpu"}),
        Peer("numba", "benchmarks.transport.with_numba"),
    ),
)
