"""scipy.fft with all workers."""

from functools import partial

import scipy.fft

from benchmarks.fourier import checked


def start(settings):
    return f"SciPy {scipy.__version__}"


def prepare(case, settings):
    return checked(case, settings, partial(scipy.fft.fftn, workers=-1))
