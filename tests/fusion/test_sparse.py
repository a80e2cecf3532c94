"""Time loops with sources, receivers, coefficients and neighbours that data picks."""

from contextlib import nullcontext
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest

import krn
from krn.backends.portable import portable_target
from krn.compiler.program.fusion.stencils import surveys
from support.exported import Twins
from support.machine import as_gpu

SOURCE = Path(__file__).with_name("sparse.krn")
TILED = ["shot", "between", "moving", "materials", "upwind"]


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setenv("KRN_TEST_TILES", "3,8")


def arguments(program, repeats=True, shape=(70, 150)):
    """The positions lie in one corner, so that some tiles have none."""
    random, count = np.random.default_rng(0), 24
    at = np.stack(np.divmod(random.choice(20 * 20, count, replace=False), 20), 1).astype(np.int32)
    at[1], at[2] = (0, 0), (shape[0] - 2, 21)
    if repeats:
        at[5::4] = at[3]
    made = {"u": shape, "w": (11, count), "heard": (11, count)}
    given = {name: random.random(own, np.float32) for name, own in made.items()} | {"at": at}
    return {own.name: given[own.name] for own in program.specialize().signature.accessors}


def outcome(program, given):
    given, report = deepcopy(given), ""
    try:
        program(**given)
    except krn.KernelFault as fault:
        report = str(fault)
    return report, {name: array.tobytes() for name, array in given.items()}


@pytest.mark.parametrize("name", TILED)
def test_the_bits_are_those_of_the_launches(name, backend, tiled, monkeypatch):
    if backend == "opencl":
        monkeypatch.setenv("KRN_TEST_TILES", "2,5")
        if name != "shot":
            pytest.skip("slow to compile")
    with as_gpu(backend) if backend == "opencl" else nullcontext():
        fused, plain = (krn.load(SOURCE, fuse=fuse, backend=backend)[name] for fuse in (True, False))
        given = arguments(plain, repeats=backend == "cpu")  # a GPU adds at one position in any order
        assert outcome(fused, given) == ("", outcome(plain, given)[1])
    assert tiled


@pytest.mark.parametrize(("name", "entry"), [("shot", 7), ("moving", 9), ("materials", 23)])
def test_a_wild_index_is_reported_as_without_fusion(name, entry, tiled):
    fused, plain = (krn.load(SOURCE, fuse=fuse)[name] for fuse in (True, False))
    given = arguments(plain)
    given["at"][entry, 1] = -5
    assert (found := outcome(fused, given)) == outcome(plain, given)
    assert "out-of-bounds" in found[0]
    assert not tiled


def test_a_receiver_that_wraps_out_of_reach_runs_unfused(tiled):
    fused, plain = (krn.load(SOURCE, fuse=fuse).between for fuse in (True, False))
    given = arguments(plain)
    given["at"][0] = 69, 149
    assert outcome(fused, given) == outcome(plain, given)
    assert not tiled


def test_entries_in_too_many_cells_run_unfused(monkeypatch, tiled):
    """A GPU has this limit. The grid has 15 cells, of which the sources are in 2 at first."""
    monkeypatch.setattr(surveys, "_limits_of", lambda *_: surveys._Limits(2, cells_for_one=4))
    fused, plain = (krn.compile(f"{SOURCE.read_text()}// few cells", fuse=fuse).shot for fuse in (True, False))
    few, many = arguments(plain), arguments(plain)
    many["at"][:, 1] *= 7
    assert outcome(fused, many) == outcome(plain, many)
    assert not tiled
    assert outcome(fused, few) == outcome(plain, few)
    assert tiled


@pytest.mark.parametrize(
    ("name", "reason"),
    [("keeps_asserting", "depends on u, which the loop changes"), ("keeps_summing", "has a reduction")],
)
def test_a_note_says_why_a_loop_is_not_tiled(name, reason):
    notes = krn.load(SOURCE)[name].specialize().fused(portable_target("cpu")).program.notes
    assert any("one turn at a time" in note.text and reason in note.text for note in notes), notes


@pytest.mark.slow
def test_an_exported_shot_is_tiled(tmp_path):
    with Twins(SOURCE.read_text(), "cpu", tmp_path, only="shot") as twins:
        twins.compare("shot", **(given := arguments(twins.module.shot)))
        given["at"][7, 0] = 70
        assert twins.compare("shot", **given)[0]
    assert "_survey" in (tmp_path / "sim.c").read_text()
