"""A shot over two layers. The receivers must hear the direct wave and the echo that theory gives."""

import argparse
from pathlib import Path

import numpy as np

import krn

SPACING, DT, FREQUENCY = 10.0, 0.002, 8.0  # metres, seconds, hertz
UPPER, LOWER = 1500.0, 2500.0  # the layers' speeds
SHAPE, INTERFACE, SOURCE = (150, 200), 105, (75, 100)  # in cells; no echo from an edge returns in time
DURATION, STEPS_PER_FRAME = 0.75, 75


def ricker(t):
    phase = (np.pi * (FREQUENCY * t - 1.2)) ** 2
    return (1 - 2 * phase) * np.exp(-phase)


def theory(offsets, t):
    """The direct wave and the echo at each time and offset, by Cagniard and de Hoop's integral for a line source."""
    s, x, z = np.linspace(0, 4, 400), SPACING * abs(offsets)[:, None], SPACING * 2 * (INTERFACE - 0.5 - SOURCE[0])

    def wave(distance, strength):
        return np.trapezoid(strength * ricker(t[:, None, None] - distance / UPPER * np.cosh(s)), s) / (2 * np.pi)

    slowness = (x * np.cosh(s) + 1j * z * np.sinh(s)) / (np.hypot(x, z) * UPPER)
    above, below = (np.sqrt(speed**-2 - slowness**2) for speed in (UPPER, LOWER))
    return wave(x, 1), wave(np.hypot(x, z), ((above - below) / (above + below)).real)


def main(output=None):
    mod, t = krn.load(Path(__file__).with_name("seismic.krn")), np.arange(0, DURATION, DT)
    courant2 = krn.full(SHAPE, (UPPER * DT / SPACING) ** 2, "f32")
    courant2.view[INTERFACE:].fill((LOWER * DT / SPACING) ** 2)
    offsets = np.r_[-16:-3:2, 4:17:2]
    sources = krn.buffer(np.int32([SOURCE]))
    receivers = krn.buffer(np.int32([(SOURCE[0], SOURCE[1] + offset) for offset in offsets]))
    wavelet = krn.buffer(np.float32(ricker(t) * (UPPER * DT / SPACING) ** 2))
    now, old, traces = krn.zeros(SHAPE, "f32"), krn.zeros(SHAPE, "f32"), krn.zeros((len(t), len(offsets)), "f32")
    if output:
        output.mkdir(parents=True, exist_ok=True)
    for frame, first in enumerate(range(0, len(t), STEPS_PER_FRAME)):
        steps = slice(first, first + STEPS_PER_FRAME)
        mod.shot(now, old, courant2, sources, wavelet.view[steps], receivers, traces.view[steps])
        if output:  # the next steps run while the frame is written
            krn.write_vtk(output / f"pressure_{frame}.vtkhdf", {"pressure": now}, spacing=SPACING, wait=False)
    if output:
        krn.write_hdf5(output / "shot.h5", {"traces": traces, "receivers": receivers}, attrs={"dt": DT})

    heard, (direct, echo) = traces.numpy(), theory(offsets, t)
    misfit = np.linalg.norm(heard - direct - echo) / np.linalg.norm(echo)
    assert misfit < 0.08, misfit
    if krn.rank() == 0:
        print(f"seismic: {len(receivers)} receivers hear what theory gives, to within {misfit:.0%} of the echo")
    return heard


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="a folder for the traces and ParaView's frames; needs krn[hdf5]")
    main(parser.parse_args().output)
