"""Memory over 100,000 launches, and one rank's plan for a 3-D stencil among many ranks."""

from benchmarks.harness.suite import Peer, Suite

SUITE = Suite(
    cases=("launches", "plan-1024", "plan-64"),
    peers=(Peer("krn", "benchmarks.ranks.planning", {"KRN_BACKEND": "cpu"}),),
)
