"""The GPUs' policy and lowering for pipelines, against NumPy to the bit."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from krn.backends.cfamily import grid
from krn.backends.cfamily.compiling import source_of
from krn.backends.cfamily.lowering.pipelines.dataflow import graphs
from krn.backends.cfamily.policy.pipelines import tiling
from krn.backends.cuda.emit import CUDA
from krn.runtime.devices import choose
from support import machine, pipelines
from support.processes import run

# Each has tiles in the interior, and rows that are aligned or not.
CASES = [
    ("jacobi", {"axes": 1, "rule": "mirror"}, (301,), 3, 8),
    ("jacobi", {"rule": "wrap"}, (22, 29), 2, 4),
    ("jacobi", {"axes": 3, "rule": "clamp"}, (11, 9, 12), 1, 2),
    ("wave", {}, (30, 28), 2, 4),
    ("chain", {}, (24, 32), 1, 4),
]


def check(backend, name, options, shape, depth, tile):
    device, example = choose(backend), pipelines.EXAMPLES[name](depth, tile, **options)
    for turns in {1, device.tiling(example.kernel.pipeline.outline).depth}:
        found, expected = pipelines.run(device, example, shape, turns)
        for key in expected:
            np.testing.assert_array_equal(found[key], expected[key])


@pytest.mark.slow
def test_small_tiles_give_the_bits_of_whole_arrays_and_have_no_race():
    """Under Oclgrind, since PoCL miscompiles barriers under a condition."""
    machine.require_backend("opencl")
    script = """
from schedules.test_gpu_pipelines import CASES, check, machine
with machine.as_gpu("opencl"):
    for case in CASES:
        check("opencl", *case)
"""
    oclgrind = [machine.require_program("oclgrind"), "--data-races"]
    done = run([*oclgrind, sys.executable, "-c", script], cwd=machine.ROOT / "tests")
    assert done.returncode == 0 and "Kernel:" not in done.stderr, done.stderr


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}-{len(case[2])}")
def test_a_gpus_own_tiles_do_too(backend, case):
    if backend == "cpu" or choose(backend).machine.serial:
        pytest.skip("needs a GPU")
    name, options, shape, *_ = case
    for sizes in {1: [(5001,)], 2: [(300, 700), (301, 699)], 3: [(90, 100, 200)]}[len(shape)]:
        check(backend, name, options, sizes, 0, 0)


def test_the_policy_says_when_it_does_not_pay():
    outline = pipelines.jacobi().kernel.pipeline.outline
    usual = tiling(outline, grid.CUDA_SERVER)
    assert usual.depth >= 4 and usual.min_sides[0] > 2 * usual.depth
    for changes, kind, reason in [
        ({}, grid.PROCESSOR, "only on a GPU"),
        ({"arithmetic": 100}, grid.CUDA_SERVER, "repeat"),
        ({"f64_arithmetic": 4}, grid.CUDA_GPU, "repeat"),
        ({"reach": ((-16, 16), (-16, 16))}, grid.CUDA_SERVER, "too wide"),
    ]:
        answer = tiling(replace(outline, **changes), kind)
        assert answer.depth == 0 and reason in answer.refusal


def test_the_interior_leaves_out_probes_and_loads_each_buffer_once():
    kernel = pipelines.wave().kernel
    interior, general = graphs(kernel, kernel.pipeline, 3)
    assert len(interior.avoided) == 1 and len(general.nodes) == len(interior.nodes) + 3
    assert {stream.name for _, stream in interior.streams} == {"u", "old", "c"}


def test_warps_need_no_barriers_in_two_dimensions():
    flat, deep = (source_of(pipelines.jacobi(axes=axes).kernel, grid.CUDA_SERVER, CUDA).text for axes in (2, 3))
    assert "__syncthreads" not in flat and "__syncthreads" in deep
