"""krn, with the back end of the environment."""

from functools import partial

import numpy as np

import krn
from benchmarks.harness.process import ROOT
from benchmarks.harness.timing import timed
from benchmarks.kernels.with_krn import kernels, start
from benchmarks.launch.fresh import first_launch, import_time

__all__ = ["prepare", "start"]

RECORDED = 100  # launches in one replay


def _saxpy(case, settings):
    x, y = np.ones(64, np.float32), np.zeros(64, np.float32)
    if case == "tensors":
        import torch

        x, y = torch.from_numpy(x), torch.from_numpy(y)
    elif case != "arrays":
        x, y = krn.buffer(x), krn.buffer(y)
    elif settings.gpu:
        import cupy

        x, y = cupy.asarray(x), cupy.asarray(y)
    run = partial(kernels().saxpy, 2.0, x, y)
    run()
    assert float(y[63]) == 2
    return run, y


def _replay(settings):
    run, y = _saxpy("buffers", settings)
    with krn.record() as steps:
        for _ in range(RECORDED):
            run()
    steps.replay(2)
    assert y[63] == 2 + 4 * RECORDED
    return lambda: timed(lambda: steps.replay(10), settings, wait=krn.sync).per(10 * RECORDED)


def _new_shapes(settings):
    x, y, saxpy = np.ones(4096, np.float32), np.zeros(4096, np.float32), kernels().saxpy
    pairs = [(x[:length], y[:length]) for length in range(2049, 4097)]  # more than krn remembers

    def run():
        for pair in pairs:
            saxpy(2.0, *pair)

    run()
    assert (y[0], y[-1]) == (2 * len(pairs), 2)
    return lambda: timed(run, settings).per(len(pairs))


def prepare(case, settings):
    if case == "import":
        return import_time("krn", settings)
    if case.startswith("first"):
        launch = f"krn.load({str(ROOT / 'samples/wave/wave.krn')!r}).wave(u, up, 0.25)"
        return first_launch(case, "import krn", launch, settings)
    if case == "replay":
        return _replay(settings)
    if case == "shapes":
        return _new_shapes(settings)
    run, _ = _saxpy(case, settings)
    return lambda: timed(run, settings, wait=krn.sync)
