"""The photon transport sample against the closed forms of Klein and Nishina's law."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import krn
from support.machine import ROOT

SAMPLE = ROOT / "samples" / "photon_transport"
BARN = 1e-24
# Energy, cross-section in barn, the mean and deviation of the share that a photon keeps, and the mean of cos(theta).
CLOSED_FORMS = [
    (0.1, 0.492748, 0.861997, 0.0886, 0.117673),
    (1, 0.211208, 0.559957, 0.2473, 0.360217),
    (10, 0.0509884, 0.316437, 0.2885, 0.560530),
]


@pytest.fixture
def sample(backend):
    return SimpleNamespace(**runpy.run_path(str(SAMPLE / "main.py")))


def run_to_the_end(beam, total):
    in_flight = total
    while in_flight > 0:
        in_flight = beam.step()
        assert_allclose(beam.dose.numpy().sum() + in_flight, total, rtol=1e-11)


def test_the_table_holds_the_cross_sections(sample):
    probe = krn.compile(f"""import "{SAMPLE.as_posix()}/photon_transport.krn" as transport;
    kernel k(material: transport.Material, reals: read f64[R], energy: read f64[N], sigma: write f64[N])
        over (i in 0..N) {{
        sigma[i] = transport.cross_section(material, reals, energy[i]);
    }}""")
    beam, (energies, barns, *_) = sample.Beam(1, 1.0), np.transpose(CLOSED_FORMS)
    assert_allclose(probe.k(beam.material, beam.reals, energies).numpy(), barns * BARN, rtol=3e-6)


@pytest.mark.parametrize(("energy", "barns", "mean_kept", "deviation", "mean_cosine"), CLOSED_FORMS)
def test_the_first_collision(sample, energy, barns, mean_kept, deviation, mean_cosine):
    count = 200_000
    beam, four_errors = sample.Beam(count, energy), 4 / np.sqrt(count)
    beam.mod.step(beam.seed, beam.material, beam.reals, beam.photons, beam.steps, beam.secondaries, beam.hits)
    photons, electrons = beam.photons.numpy(), beam.secondaries.numpy()

    kept, free_path = photons["energy"] / energy, 1 / (sample.ELECTRON_DENSITY * barns * BARN)
    assert_allclose(photons["position"][:, 2].mean(), free_path, rtol=four_errors)
    assert_allclose(kept.mean(), mean_kept, atol=deviation * four_errors)
    assert_allclose(kept.std(), deviation, rtol=four_errors)
    assert_allclose(photons["direction"].mean(axis=0), [0, 0, mean_cosine], atol=0.65 * four_errors)

    # Each collision is at its own depth, which pairs the electrons with their photons.
    photons, electrons = (own[np.argsort(own["position"][:, 2])] for own in (photons, electrons))
    momentum = np.sqrt(electrons["energy"] * (electrons["energy"] + 2 * sample.ELECTRON_MASS))
    after = photons["energy"][:, None] * photons["direction"] + momentum[:, None] * electrons["direction"]
    assert_allclose(after - [0, 0, energy], 0, atol=1e-9)


def test_whole_histories_from_10_mev(sample):
    count = 40_000
    beam, four_errors = sample.Beam(count, 10.0), 4 / np.sqrt(count)
    run_to_the_end(beam, 10.0 * count)
    steps, dose = beam.steps.numpy(), beam.dose.numpy()
    assert_allclose(steps.mean(), 56.73, rtol=0.001, atol=5.1 * four_errors)
    assert_allclose(steps.std(), 5.1, atol=0.15)
    depth = beam.moment.item() / (10.0 * count)
    assert_allclose(depth, 31.53, rtol=0.01, atol=28 * four_errors)
    assert_allclose(np.average(sample.EDGES[:-1] + 0.125, weights=dose), depth, rtol=0.005)


def test_a_stack_that_is_too_small_only_delays_photons(sample):
    roomy, cramped = sample.Beam(300, 1.0), sample.Beam(300, 1.0, room=70)
    cramped.step()
    assert cramped.steps.numpy().sum() == 70
    for beam in (roomy, cramped):
        run_to_the_end(beam, 300.0)
    assert_array_equal(cramped.photons.numpy(), roomy.photons.numpy())
    assert_allclose(cramped.dose.numpy(), roomy.dose.numpy(), rtol=1e-12)
