"""The seismic sample with 256 receivers, beside its stencil alone."""

from functools import partial

import numpy as np
from scipy import ndimage

import krn
from benchmarks.harness.process import ROOT
from benchmarks.irregular.work import SOURCE, Work, bytes_of, owned, require, rows_of
from benchmarks.ranks.job import initial

STEPS, COURANT2, RECEIVERS = 64, 0.2, 256
LINE = np.float32([-1, 16, -30, 16, -1]) / 12
WAVELET = np.sin(np.arange(STEPS, dtype="f4") * (2 * np.pi / 16))


def fields(comm, small):
    side = 512 if small else 4096
    rows = rows_of(comm, side)
    now, old = (krn.from_parts((side, side), (rows,), initial(rows.start, rows.stop, side)) for _ in range(2))
    return now, old, krn.full((side, side), COURANT2, "f32")


def at_the_centre(side, wavelet):
    """The pressure before each step and after the last, by NumPy."""
    middle, reach = side // 2, 2 * STEPS + 1
    now = old = initial(middle - reach, middle + reach, side)[:, middle - reach : middle + reach]
    trace = [now[reach, reach]]
    for strength in wavelet:
        now, old = 2 * now - old + COURANT2 * sum(ndimage.convolve1d(now, LINE, axis) for axis in (0, 1)), now
        now[reach, reach] += strength
        trace.append(now[reach, reach])
    return trace


def with_krn(comm, small):
    now, *others = fields(comm, small)
    side = len(now)
    receivers = np.random.default_rng(0).integers(0, side, (RECEIVERS, 2), "i4")
    receivers[0] = side // 2
    tables = [krn.buffer(table) for table in (receivers[:1], WAVELET, receivers)]
    traces = krn.zeros((STEPS, RECEIVERS), "f32")
    run = partial(krn.load(ROOT / "samples/seismic/seismic.krn").shot, now, *others, *tables, traces)
    run()
    require(np.allclose(traces[:, 0], at_the_centre(side, WAVELET)[:-1], atol=1e-3), "the trace differs from NumPy's")

    received, held = bytes_of(run)
    mine, heard = owned(now), owned(traces)
    cross = np.abs(np.arange(-2, 3)[:, None] * np.arange(-2, 3)) == 0
    halo = np.count_nonzero(ndimage.binary_dilation(mine, cross) & ~mine)
    needed = STEPS * halo + np.count_nonzero(heard & ~mine[tuple(receivers.T)])
    share = sum(own.nbytes for own in (now, *others, *tables, traces)) / comm.size
    return Work(run, STEPS, (received / max(4 * needed, 1), held / (share + 2 * 4 * halo)))


def _stencil(comm, small, fuse):
    now, *others = fields(comm, small)
    run = partial(krn.load(SOURCE, fuse=fuse).stencil, now, *others, STEPS)
    run()
    expected = at_the_centre(len(now), 0 * WAVELET)[-1]
    require(abs(now[len(now) // 2, len(now) // 2] - expected) < 1e-3, "the wave differs from NumPy's")
    return Work(run, STEPS)


stencil, tiled_stencil = partial(_stencil, fuse=False), partial(_stencil, fuse=True)
