"""CuPy's RawKernel."""

from functools import partial

import cupy as cp
import numpy as np

from benchmarks.harness.timing import timed
from benchmarks.kernels.with_cupy import start

__all__ = ["prepare", "start"]

SAXPY = """
extern "C" __global__ void saxpy(float a, const float *x, float *y, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
"""


def prepare(case, settings):
    x, y = cp.asarray(np.ones(64, np.float32)), cp.asarray(np.zeros(64, np.float32))
    run = partial(cp.RawKernel(SAXPY, "saxpy"), (1,), (64,), (np.float32(2), x, y, np.int32(64)))
    run()
    assert float(y[63]) == 2
    return lambda: timed(run, settings, wait=cp.cuda.Device().synchronize)
