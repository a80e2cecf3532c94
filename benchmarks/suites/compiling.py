"""From source to a first result on the CPU, for long kernels and long expressions."""

from benchmarks.harness.suite import Peer, Suite

SUITE = Suite(
    cases=("200-lines", "2000-lines", "150-terms", "1500-terms"),
    peers=(Peer("krn", "benchmarks.compiling", {"KRN_BACKEND": "cpu"}),),
)
