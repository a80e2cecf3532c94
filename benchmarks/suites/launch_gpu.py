"""A small launch on the GPU: on CuPy's arrays, on buffers, and for each kernel of a replay."""

from benchmarks.harness.suite import Peer, Suite

SUITE = Suite(
    cases=("buffers", "replay", "arrays"),
    peers=(
        Peer("krn-cuda", "benchmarks.launch.with_krn", {"KRN_BACKEND": "cuda"}),
        Peer("krn-opencl", "benchmarks.launch.with_krn", {"KRN_BACKEND": "opencl"}, cases=("buffers", "replay")),
        Peer("cupy", "benchmarks.launch.with_cupy", cases=("buffers", "arrays")),
    ),
    gpu=True,
)
