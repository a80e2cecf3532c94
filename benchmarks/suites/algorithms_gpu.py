"""The standard library's scan and sort of 2^26 keys beside PyTorch's, and photon transport, on the GPU."""

from benchmarks.algorithms import CASES
from benchmarks.harness.suite import Peer, Suite

SUITE = Suite(
    cases=(*CASES, "photons"),
    peers=(
        Peer("krn-cuda", "benchmarks.algorithms.with_krn", {"KRN_BACKEND": "cuda"}),
        Peer("torch", "benchmarks.algorithms.with_torch", cases=CASES),
        Peer("krn-opencl", "benchmarks.algorithms.with_krn", {"KRN_BACKEND": "opencl"}, opt_in=True),
    ),
    gpu=True,
)
