"""NumPy, for its import."""

import numpy as np

from benchmarks.launch.fresh import import_time


def start(settings):
    return f"NumPy {np.__version__}"


def prepare(case, settings):
    return import_time("numpy", settings)
