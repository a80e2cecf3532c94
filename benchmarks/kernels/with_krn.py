"""krn, with the back end and check level of the environment."""

import os
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

import krn
from benchmarks.harness.suite import Unavailable
from benchmarks.kernels.data import Ramp, Zeros
from benchmarks.kernels.trial import trial

KERNELS = Path(__file__).with_name("kernels.krn")


@cache
def kernels():
    return krn.load(KERNELS)


@cache
def _patterns():
    return krn.load(KERNELS.with_name("patterns.krn"), check="off")


def start(settings):
    backend = os.environ["KRN_BACKEND"]
    try:
        _patterns().tile1(np.ones(1, np.float32), N=1)
    except krn.BackendError as error:
        raise Unavailable(error) from None
    devices = [device.description for device in krn.devices() if device.name.startswith(backend)]
    return f"krn {version('krn')}, {devices[0]}"


def make(array):
    if isinstance(array, Zeros):
        return krn.zeros(array.shape, array.dtype)
    table, made = krn.buffer(array.table), krn.empty(array.shape, array.table.dtype.type)
    if isinstance(array, Ramp):
        _patterns().ramp(table, array.rise, array.run, array.modulus, made)
    else:
        _patterns()[f"tile{len(array.shape)}"](table, made)
    return made


def prepare(case, settings):
    def bind(name, *arguments):
        return partial(kernels()[name], *arguments)

    # On the CPU it gets the same NumPy arrays as its peers.
    return trial(case, settings, bind, make, wait=krn.sync) if settings.gpu else trial(case, settings, bind)
