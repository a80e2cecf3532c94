"""The wave's adjoint as kernels of krn's in Python's loops. No field is copied, and the last segment runs once."""

from pathlib import Path

import krn
from benchmarks.gradients import segment_of, trial
from benchmarks.kernels.with_krn import start

__all__ = ["prepare", "start"]


def prepare(case, settings):
    kernels = krn.load(Path(__file__).with_name("by_hand.krn"))

    def prepared(c, first, steps):
        c, first, length = krn.buffer(c), krn.buffer(first), segment_of(steps)
        w, later, d_c, *history = (krn.zeros(c.shape, "f32") for _ in range(3 + length - 2))
        # The field after t steps is at t + 1. Segments share all of theirs but the last two, which are checkpoints.
        fields = [first, first]
        while len(fields) < steps + 2:
            fields += *history, *(krn.zeros(c.shape, "f32") for _ in range(2))

        def advance(turns):
            for t in turns:
                kernels.advance(fields[t], fields[t + 1], c, fields[t + 2])

        def run():
            advance(range(steps))
            kernels.begin(fields[-1], w, later, d_c)
            pair = w, later
            for t in reversed(range(steps)):
                if (t + 1) % length == 0 and t + 1 < steps:
                    advance(range(t + 1 - length, t - 1))
                kernels.retreat(*pair, fields[t + 1], c, d_c)
                pair = pair[::-1]
            return d_c

        return run

    return trial(case, settings, prepared, lambda buffer: buffer.numpy(), krn.sync)
