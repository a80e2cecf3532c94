"""krn's kernels as a C library for the back end of the environment, called through ctypes."""

import ctypes
import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np

import krn
from benchmarks.kernels.trial import trial
from benchmarks.kernels.with_krn import KERNELS, kernels, make, start

__all__ = ["prepare", "start"]

COMPILERS = {
    "cpu": "cc -O2 -fPIC -shared k.c k_kernels.o -pthread -lm -o k.so",
    "cuda": "nvcc -O2 -arch=native --fmad=false -Xcompiler -fPIC -shared k.c k_kernels.cu -o k.so",
}


def _passed(given):
    if isinstance(given, krn.Buffer):
        return ctypes.c_void_p(given.__cuda_array_interface__["data"][0])
    return given.ctypes if isinstance(given, np.ndarray) else np.ctypeslib.as_ctypes(np.array(given))


def _bind(name, *arguments):
    target = os.environ["KRN_BACKEND"]
    with tempfile.TemporaryDirectory() as folder:
        run = partial(subprocess.check_call, cwd=folder)
        run([sys.executable, "-m", "krn", "build", KERNELS, name, "--target", target, "--name", "k", "-o", "."])
        run(COMPILERS[target].split())
        library, context = ctypes.CDLL(f"{folder}/k.so"), ctypes.c_void_p()
    assert not library.k_create(ctypes.byref(context), None)
    launch_shape = kernels()[name].describe(*arguments)
    symbols = [ctypes.c_int64(launch_shape.values[symbol]) for symbol in launch_shape.signature.symbols]
    launch = partial(library[f"k_launch_{name}"], context, *map(_passed, arguments), *symbols)
    launch.arrays = arguments  # the addresses alone would not keep them alive
    return launch


def prepare(case, settings):
    return trial(case, settings, _bind, make, wait=krn.sync) if settings.gpu else trial(case, settings, _bind)
