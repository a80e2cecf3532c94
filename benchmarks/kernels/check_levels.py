"""A suite that sets the check levels of one back end against each other."""

from benchmarks.harness.report import ratios, spread
from benchmarks.harness.suite import Peer, Suite
from benchmarks.kernels import STANDARD

MODULE = "benchmarks.kernels.with_krn"


def check_levels(backend: str, *others: Peer) -> Suite:
    levels = [Peer(level, MODULE, {"KRN_BACKEND": backend, "KRN_CHECK": level}) for level in ("off", "bounds", "full")]
    peers = (*levels, *others)

    def conclude(table):
        for peer in peers[1:]:
            yield from spread(f"time with {peer.name} over off", ratios(table, [peer.name], "off"))

    gpu = backend != "cpu"
    # A checker of every address would take many seconds over the GPU's large product.
    cases = ["matmul-2048" if gpu and case == "matmul" else case for case in STANDARD]
    return Suite((*cases, "gather"), peers, gpu, conclude)
