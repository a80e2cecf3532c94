"""The planner's time for many ranks, and the runtime's memory over many launches."""

import resource
import time

import krn
from benchmarks.harness.timing import summarize
from benchmarks.kernels.with_krn import kernels, start
from krn.runtime.planning.explanation import explain

__all__ = ["prepare", "start"]


def _plan(ranks):
    launch_shape = kernels().heat.describe(c=0.1, D=2048, H=2048, W=2048)

    def measure():
        began = time.perf_counter()
        explanation = explain(launch_shape, ranks, only_rank=ranks // 2)
        seconds = time.perf_counter() - began
        return summarize([seconds], note=f"cold; {len(explanation.transfers)} transfers")

    return measure


def _launches(count):
    u, up = krn.zeros((64, 64), "f32"), krn.zeros((64, 64), "f32")
    wave = kernels().wave

    def run(launches):
        # Each has another scalar, as a time step would.
        for k in range(launches // 2):
            wave(k * 1e-9, u, up)
            wave(k * 1e-9, up, u)
        krn.sync()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def measure():
        before, began = run(2000), time.perf_counter()
        grown = run(count) - before
        note = f"peak memory grew by {grown} KiB over {count} launches"
        return summarize([time.perf_counter() - began], note=note).per(count)

    return measure


def prepare(case, settings):
    return _launches(1000 if settings.small else 100_000) if case == "launches" else _plan(int(case.split("-")[1]))
