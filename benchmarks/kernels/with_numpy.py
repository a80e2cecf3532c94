"""NumPy, for its BLAS."""

from functools import partial

import numpy as np

from benchmarks.kernels.trial import trial


def start(settings):
    blas = np.show_config("dicts")["Build Dependencies"]["blas"]
    return f"NumPy {np.__version__}, {blas['name']} {blas['version']}"


def prepare(case, settings):
    return trial(case, settings, lambda name, *arguments: partial(np.matmul, *arguments))
