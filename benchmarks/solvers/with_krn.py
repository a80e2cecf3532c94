"""krn, with the back end of the environment."""

from functools import cache
from pathlib import Path

import krn
from benchmarks.kernels.with_krn import start
from benchmarks.solvers import inputs, trial

__all__ = ["prepare", "start"]


@cache
def _programs():
    return krn.load(Path(__file__).with_name("solvers.krn"))


def prepare(case, settings):
    originals = list(map(krn.buffer, inputs(case, settings)))
    arguments = [original.copy() for original in originals]

    def reset():
        for original, argument in zip(originals, arguments, strict=True):
            _programs()[f"copy{original.ndim}"](original, argument)
        krn.sync()
        return arguments

    def solve(*buffers):
        _programs()[case](*buffers)
        krn.sync()
        return buffers[-1]

    return trial(case, settings, reset, solve, lambda buffer: buffer.numpy())
