"""Frames of a simulation: sweeps of a stencil over 64 MiB, and then a file. BENCHMARK_WRITER says how it is written."""

import os
import tempfile
from pathlib import Path

import h5py
import numpy as np

import krn
from benchmarks.harness.timing import timed
from benchmarks.kernels.with_krn import start

__all__ = ["prepare", "start"]

FRAMES = 8
SWEEPS = 120
SOURCE = """kernel sweep(u: read f32[H, W] border clamp, v: write f32[H, W]) over (y in 0..H, x in 0..W) {
    v[y, x] = 0.25 * (u[y - 1, x] + u[y + 1, x] + u[y, x - 1] + u[y, x + 1]) + 1.0;
}"""


def with_h5py(path, u):
    with h5py.File(path, "w") as file:
        file["u"] = u.numpy()
        file.flush()
        os.fsync(file.id.get_vfd_handle())


WRITERS = {
    "none": lambda path, u: None,
    "waiting": lambda path, u: krn.write_hdf5(path, {"u": u}),
    "background": lambda path, u: krn.write_hdf5(path, {"u": u}, wait=False),
    "h5py": with_h5py,
}


def prepare(case, settings):
    writer, sweep = os.environ["BENCHMARK_WRITER"], krn.compile(SOURCE).sweep
    u, v = (krn.zeros((64, 64) if settings.small else (4096, 4096), "f32") for _ in range(2))
    folder = tempfile.TemporaryDirectory(dir=".")  # /tmp may be memory

    def run(frames=FRAMES):
        futures = []
        for _ in range(frames):
            for _ in range(SWEEPS // 2):
                sweep(u, v)
                sweep(v, u)
            futures.append(WRITERS[writer](Path(folder.name, "frame.h5"), u))
        for future in filter(None, futures):
            future.result()

    run(1)
    if writer != "none":
        np.testing.assert_array_equal(krn.read_hdf5(Path(folder.name, "frame.h5"), "u").numpy(), SWEEPS)
    return lambda: timed(run, settings, wait=krn.sync).per(FRAMES)
