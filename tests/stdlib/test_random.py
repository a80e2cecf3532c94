"""std.random: known answers, then invariants, then distributions."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import krn

SOURCE = """
import std.random;

struct Draws {
    uniform: f32, uniform_f64: f64, normal: f32, normal_f64: f64, exponential: f32, exponential_f64: f64,
    isotropic: f32[3], isotropic_f64: f64[3], die: u32,
}

kernel blocks(counters: read u32[N, 4], keys: read u32[N, 2], out: write u32[N, 4]) over (i in 0..N) {
    out[i] = random.philox(counters[i], keys[i]);
}

kernel start(seed: u64, first: u64, skipped: u64, streams: write random.Stream[N]) over (i in 0..N) {
    var rng = random.stream(seed, first + u64(i));
    random.skip(rng, skipped);
    streams[i] = rng;
}

kernel words(streams: readwrite random.Stream[N], out: write u32[N, K]) over (i in 0..N) {
    for k in 0..K { out[i, k] = random.bits(streams[i]); }
}

kernel draw(streams: read random.Stream[N], out: write Draws[N]) over (i in 0..N) {
    var rng = streams[i];
    out[i] = Draws(
        uniform = random.uniform(rng), uniform_f64 = random.uniform_f64(rng),
        normal = random.normal(rng), normal_f64 = random.normal_f64(rng),
        exponential = random.exponential(rng), exponential_f64 = random.exponential_f64(rng),
        isotropic = random.isotropic(rng), isotropic_f64 = random.isotropic_f64(rng), die = random.below(rng, 6),
    );
}
"""
# Counter, key and result, as published with the Random123 library.
KNOWN_ANSWERS = [
    ([0, 0, 0, 0], [0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@cache
def module(backend):
    return krn.compile(SOURCE, backend=backend)


@pytest.fixture(scope="module")
def draws(backend):
    return module(backend).draw(module(backend).start(7, 0, 0, N=50_000))


def test_philox_gives_the_published_answers(backend):
    counters, keys, answers = (np.uint32(column) for column in zip(*KNOWN_ANSWERS, strict=True))
    assert_array_equal(module(backend).blocks(counters, keys), answers)


def test_a_stream_is_philox_with_the_seed_as_its_key(backend):
    streams = module(backend).start(0x299F31D0_A4093822, 0x03707344_13198A2E, 0x85A308D3_243F6A88, N=1)
    assert module(backend).words(streams, K=4)[0].tolist() == KNOWN_ANSWERS[2][2]


def test_a_stored_stream_goes_on_and_carries_into_its_high_word(backend):
    mod = module(backend)
    streams = mod.start(5, 9, 2**32 - 1, N=1)
    words = np.hstack([mod.words(streams, K=count) for count in (3, 2, 7)])
    counters = np.uint32([[2**32 - 1, 0, 9, 0], [0, 1, 9, 0], [1, 1, 9, 0]])
    assert_array_equal(words.reshape(3, 4), mod.blocks(counters, np.uint32([[5, 0]] * 3)))


@pytest.mark.slow
def test_uniform_draws_are_the_top_bits_of_the_words(backend, draws):
    words = module(backend).words(module(backend).start(7, 0, 0, N=len(draws)), K=3)
    assert_array_equal(draws["uniform"], (words[:, 0] >> 8) / 2**24)
    assert_array_equal(draws["uniform_f64"], (words[:, 1] >> 5) / 2**27 + (words[:, 2] >> 6) / 2**53)


def test_the_most_extreme_words_give_finite_draws(backend):
    streams = module(backend).start(0, 0, 0, N=2)
    streams["words"], streams["left"] = [[0] * 4, [2**32 - 1] * 4], 100
    extreme = module(backend).draw(streams)
    assert extreme["uniform"].tolist() == [0, 1 - 2**-24]
    assert extreme["uniform_f64"].tolist() == [0, 1 - 2**-53]
    assert all(np.isfinite(extreme[name]).all() for name in extreme.dtype.names)


@pytest.mark.parametrize("suffix", ["", "_f64"])
@pytest.mark.parametrize(("name", "law"), [("uniform", "uniform"), ("normal", "norm"), ("exponential", "expon")])
def test_distributions(draws, name, law, suffix):
    assert stats.kstest(draws[name + suffix], law).pvalue > 1e-3


@pytest.mark.parametrize(("name", "tolerance"), [("isotropic", 1e-6), ("isotropic_f64", 1e-14)])
def test_directions_are_unit_vectors_with_uniform_projections(draws, name, tolerance):
    assert_allclose(np.linalg.norm(draws[name], axis=1), 1, rtol=tolerance)
    for axis in [*np.eye(3), np.array([2, -2, 1]) / 3]:
        assert stats.kstest(draws[name] @ axis, "uniform", (-1, 2)).pvalue > 1e-3


def test_a_die_is_fair(draws):
    counts = np.bincount(draws["die"])
    assert len(counts) == 6
    assert stats.chisquare(counts).pvalue > 1e-3


def test_neighbouring_streams_and_successive_draws_are_uncorrelated(draws):
    columns = [draws["uniform"], np.roll(draws["uniform"], 1), draws["uniform_f64"], draws["normal"]]
    assert_allclose(np.corrcoef(columns), np.eye(4), atol=4 / np.sqrt(len(draws)))
