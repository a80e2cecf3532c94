"""krn's kernels as a C library for the CPU, called through ctypes."""

import ctypes
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np

from benchmarks.kernels.trial import trial
from benchmarks.kernels.with_krn import KERNELS, kernels, start

__all__ = ["prepare", "start"]


def _bind(name, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        run = partial(subprocess.check_call, cwd=folder)
        run([sys.executable, "-m", "krn", "build", KERNELS, name, "--target", "cpu", "--name", "k", "-o", "."])
        run(["cc", "-O2", "-fPIC", "-shared", "k.c", "k_kernels.o", "-pthread", "-lm", "-o", "k.so"])
        library, context = ctypes.CDLL(f"{folder}/k.so"), ctypes.c_void_p()
    assert not library.k_create(ctypes.byref(context), None)
    geometry = kernels()[name].describe(*arguments)
    values = [own.ctypes if isinstance(own, np.ndarray) else np.ctypeslib.as_ctypes(np.array(own)) for own in arguments]
    values += [ctypes.c_int64(geometry.values[symbol]) for symbol in geometry.signature.symbols]
    return partial(library[f"k_launch_{name}"], context, *values)


def prepare(case, settings):
    return trial(case, settings, _bind)
