"""The form of the suites that set krn beside PyTorch, and beside `torch.compile` on request."""

from benchmarks.harness.report import ratios, spread
from benchmarks.harness.suite import Peer, Suite


def beside_torch(module, cases, gpu):
    """One module serves all peers, and BENCHMARK_PEER tells it which to be."""
    return Suite(
        cases=tuple(cases),
        peers=tuple(
            Peer(name, module, {"BENCHMARK_PEER": name}, opt_in=name == "torch.compile")
            for name in ("krn", "torch", "torch.compile")
        ),
        gpu=gpu,
        conclude=lambda table: spread("speed over the faster peer", ratios(table, ["torch", "torch.compile"], "krn")),
    )
