"""On ranks, even a small grid is tiled, for the messages that this saves."""

import numpy as np
from numpy.testing import assert_array_equal

import krn
from krn.runtime.launching.sites import Site
from support.simulated_ranks import simulate

SOURCE = """program wave(u: readwrite f32[H, W] border clamp, old: readwrite f32[H, W], steps: i64) {
    for t in 0..steps {
        over (y in 0..H, x in 0..W) {
            let lap = u[y - 1, x] + u[y + 1, x] + u[y, x - 1] + u[y, x + 1] - 4.0 * u[y, x];
            old[y, x] = 2.0 * u[y, x] - old[y, x] + 0.25 * lap;
        }
        swap(u, old);
    }
}"""


def test_a_small_wave_on_two_ranks_takes_many_turns_in_a_launch(monkeypatch):
    wave, start = krn.compile(SOURCE, backend="cpu").wave, np.random.default_rng(0).random((128, 128), "f4")
    wave(expected := start.copy(), start.copy(), 64)
    launches, launch = [], Site.launch
    monkeypatch.setattr(Site, "launch", lambda *arguments: launches.append(1) or launch(*arguments))

    def program(communicator):
        u, old = (krn.buffer(start, comm=communicator) for _ in range(2))
        wave(u, old, 64)
        assert_array_equal(u.numpy(), expected)

    simulate(2, program)
    assert 0 < len(launches) <= 2 * 8
