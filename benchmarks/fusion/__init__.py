"""Programs that are bound by memory unless their stages or their time steps are fused.

A case is a program's name. `NAME-small` fits in the caches, and `NAME-cold` times a first call with an empty cache.
"""

from pathlib import Path

import numpy as np

from benchmarks.fusion import by_slices
from benchmarks.harness.report import cores, ratios, spread
from benchmarks.harness.suite import Peer, Suite

TIME_LOOPS = ("jacobi", "heat2", "wave", "fdtd", "heat3", "seismic", "survey")
CHAINS = ("hdiff", "blur", "unsharp", "harris", "edges")
IMAGING = ("blur", "unsharp", "harris")
MARGINS = {"hdiff": 4, "blur": 2, "unsharp": 6, "harris": 4, "edges": 0}
STEPS = 24
DEPTH, SOURCE, RECEIVER = 5, 9, 14  # of the seismic shot
SOURCES = 16  # of the survey, along a diagonal; its receivers fill a row
CORNER = 12  # each peer's result is checked this far along each axis

# A side, by the number of axes: for a trial, in the caches, for a few cores, and for a GPU or a server.
_SIDES = {2: (80, 200, 5000, 12000), 3: (40, 40, 320, 640)}
_SERVER_CORES = 16  # whose third cache may hold hundreds of MiB


def name_of(case):
    return case.partition("-")[0]


def source_of(case):
    return Path(__file__).with_name("time_loops.krn" if name_of(case) in TIME_LOOPS else "chains.krn")


def arguments(case, settings):
    """The program's, in order. The result is the first of a time loop's, and the last of a chain's."""
    name, random = name_of(case), np.random.default_rng(0)
    axes = 3 if name == "heat3" else 2
    is_large = settings.gpu or cores() >= _SERVER_CORES
    side = _SIDES[axes][0 if settings.small else 1 if case.endswith("-small") else 2 + is_large]

    def field(margin=0, *planes):
        return random.random((*planes, *(side + margin,) * axes), np.float32) + np.float32(0.1)

    if name == "seismic":
        wavelet, u = np.sin(np.arange(STEPS, dtype=np.float32)), field()
        return u, u.copy(), field() / 4, wavelet, np.zeros_like(wavelet), DEPTH, SOURCE, RECEIVER
    if name == "survey":
        at = np.linspace((DEPTH, SOURCE), (side - 1, side - 1), SOURCES).astype(np.int32)
        ears, u = np.stack([np.full(side, DEPTH), np.arange(side)], 1).astype(np.int32), field()
        wavelets, heard = random.random((STEPS, SOURCES), np.float32), np.zeros((STEPS, side), np.float32)
        return u, u.copy(), field() / 4, at, wavelets, ears, heard
    if name in TIME_LOOPS:
        u = field()
        return u, *(u.copy() for _ in range({"wave": 1, "fdtd": 2}.get(name, 0))), STEPS
    given = field(MARGINS[name], *[3] * (name in ("unsharp", "harris")))
    out = np.zeros((*[3] * (name == "unsharp"), side, side), np.float32)
    return (given, field() / 20, out) if name == "hdiff" else (given, out)


def result_of(case, given):
    return given[0 if name_of(case) in TIME_LOOPS else -1]


def checker(case, given):
    """Call before a peer changes `given`. Gives what asserts that the first corner of a result is right."""
    name = name_of(case)
    side = CORNER + (2 * STEPS if name in TIME_LOOPS else 8)  # what the corner depends on
    full = result_of(case, given).shape[-1]

    def corner(array, cut):
        axes = 3 if name == "heat3" else 2
        return array[(..., *(slice(extent - max(0, full - cut)) for extent in array.shape[-axes:]))].copy()

    cropped = [
        corner(own, side) if np.ndim(own) > 1 and min(own.shape[-2:]) >= full else np.copy(own)[()] for own in given
    ]
    expected = by_slices.run(by_slices.NUMPY, name, cropped)
    expected = expected[(..., *[slice(CORNER)] * (3 if name == "heat3" else 2))]

    def check(result):
        found = np.asarray(result[tuple(map(slice, expected.shape))])
        assert np.abs(found - expected).max() <= 1e-3 * np.abs(expected).max(), "the result is wrong"

    return check


def conclude(table):
    def among(cases, peer):
        return ratios({case: row for case, row in table.items() if case in cases}, [peer], "krn")

    yield from spread("speed over fuse=False", among(TIME_LOOPS + CHAINS, "unfused"))
    yield from spread("the same in the caches", among([case for case in table if "-small" in case], "unfused"))
    yield from spread("the same in a first call", among([case for case in table if "-cold" in case], "unfused"))
    for peer in ("halide", "torch.compile"):
        yield from spread(f"speed over {peer} in imaging", among(IMAGING, peer))


def suite(gpu):
    programs, backend = TIME_LOOPS + CHAINS, {"KRN_BACKEND": "cuda" if gpu else "cpu"}
    peers = [
        Peer("krn", "benchmarks.fusion.with_krn", backend | {"KRN_FUSE": "1"}),
        Peer("unfused", "benchmarks.fusion.with_krn", backend | {"KRN_FUSE": "0"}),
    ]
    if gpu:
        peers += [Peer("torch.compile", "benchmarks.fusion.with_torch", cases=("jacobi", "heat3", *CHAINS))]
    else:
        # NumPy asks for huge pages, and this gives them to Devito's own arrays too.
        devito = {"DEVITO_LANGUAGE": "openmp", "DEVITO_LOGGING": "ERROR", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        peers += [Peer("halide", "benchmarks.fusion.with_halide", cases=("hdiff", *IMAGING))]
        peers += [Peer("devito", "benchmarks.fusion.with_devito", devito, cases=("heat3", "seismic"))]
    cold = [f"{name}-cold" for name in ("jacobi", "fdtd", "heat3", "survey", "hdiff", "harris")]
    return Suite((*programs, *(f"{name}-small" for name in programs), *cold), tuple(peers), gpu, conclude)
