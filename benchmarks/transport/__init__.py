"""Whole histories of photons from 10 MeV, as in samples/photon_transport."""

from dataclasses import replace

import numpy as np

from benchmarks.harness.timing import timed

ENERGY = 10.0


def photon_count(settings):
    return 2**10 if settings.small else 2**21 if settings.gpu else 2**17


def checked(beam, settings, to_host):
    """Runs a beam to its end once, checks it, and returns what times that."""

    def run():
        beam.restart()
        while beam.step() > 0:
            pass

    run()
    steps = to_host(beam.steps)
    np.testing.assert_allclose(to_host(beam.dose).sum(), ENERGY * len(steps), rtol=1e-9)
    np.testing.assert_allclose(steps.mean(), 56.73, rtol=0.001, atol=4 * 5.1 / np.sqrt(len(steps)))

    def measure():
        result = timed(run, settings)
        return replace(result, note=f"{steps.sum() / result.seconds / 1e6:.1f} million steps/s")

    return measure
