"""krn's `vjp`, with the back end of the environment. A note gives the time over the loss's own."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

import krn
from benchmarks.gradients import program_of, trial
from benchmarks.harness.timing import timed
from benchmarks.kernels.with_krn import start

__all__ = ["prepare", "start"]


@cache
def _programs():
    return krn.load(Path(__file__).with_name("gradients.krn"))


def prepare(case, settings):
    program, arguments = _programs()[program_of(case)], []

    def prepared(*given):
        arguments[:] = [krn.buffer(own) if isinstance(own, np.ndarray) else own for own in given]
        return partial(program.vjp("c"), *arguments)

    measure = trial(case, settings, prepared, lambda buffer: buffer.numpy(), krn.sync)
    program(*arguments)

    def with_ratio():
        result, forward = measure(), timed(partial(program, *arguments), settings, wait=krn.sync)
        return replace(result, note=f"{result.seconds / forward.seconds:.1f} losses")

    return with_ratio
