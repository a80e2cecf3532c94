"""krn, with the back end and the fusion of the environment."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np

import krn
from benchmarks.fusion import arguments, checker, name_of, result_of, source_of
from benchmarks.harness.suite import Settings
from benchmarks.harness.timing import summarize, timed
from benchmarks.kernels.with_krn import start

__all__ = ["prepare", "start"]


def _buffers(given):
    return [krn.buffer(own) if isinstance(own, np.ndarray) else own for own in given]


def prepare(case, settings):
    if case.endswith("-cold"):
        return partial(_in_a_new_process, case, settings)
    given = arguments(case, settings)
    check, program = checker(case, given), krn.load(source_of(case))[name_of(case)]
    buffers = _buffers(given)
    program(*buffers)
    result = result_of(case, buffers).numpy()
    check(result)
    if program.options.fuse:
        unfused = _buffers(given)
        krn.load(source_of(case), fuse=False)[name_of(case)](*unfused)
        assert np.array_equal(result, result_of(case, unfused).numpy()), "fusion changed the bits"
    return lambda: timed(lambda: program(*buffers), settings, wait=krn.sync)


def _in_a_new_process(case, settings):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", __name__, case, str(int(settings.small)), str(int(settings.gpu))]
        environment = os.environ | {"KRN_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        return summarize([float(subprocess.check_output(command, env=environment, text=True))])


def _first_call(case, settings):
    """From the source to the result, once the compiler and the device have started."""
    buffers = _buffers(arguments(case, settings))
    krn.compile("kernel k(x: read f32[N], y: write f32[N]) over (i in 0..N) { y[i] = x[i]; }").k(krn.zeros(9, "f32"))
    krn.sync()
    began = time.perf_counter()
    krn.load(source_of(case))[name_of(case)](*buffers)
    krn.sync()
    return time.perf_counter() - began


if __name__ == "__main__":
    print(_first_call(sys.argv[1], Settings(sys.argv[2] == "1", sys.argv[3] == "1", budget=0)))
