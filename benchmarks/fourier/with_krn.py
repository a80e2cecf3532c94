"""krn.stdlib on buffers, with the default checks."""

import krn
from benchmarks.fourier import checked
from benchmarks.kernels.with_krn import start

__all__ = ["prepare", "start"]


def prepare(case, settings):
    return checked(case, settings, krn.stdlib.fft, krn.buffer, wait=krn.sync)
