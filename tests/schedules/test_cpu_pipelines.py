"""The CPU's lowering of pipelines, against NumPy to the bit."""

from dataclasses import replace

import numpy as np
import pytest

import krn
from krn.backends.cpu.device import CpuDevice
from krn.backends.cpu.lowering import outputs
from krn.backends.cpu.policy.pipelines import tiling
from krn.backends.export.processors import PROCESSORS
from krn.compiler.outline import Outline
from support import pipelines

CASES = [
    ("jacobi", {"axes": 1, "rule": "mirror"}, (300,), 40),
    ("jacobi", {"rule": "clamp"}, (23, 333), 70),
    ("jacobi", {"rule": "wrap"}, (3, 4), 2),
    ("jacobi", {"axes": 3, "rule": "zero"}, (9, 50, 70), 5),
    ("jacobi", {"axes": 3, "rule": "wrap"}, (9, 50, 70), 0),
    ("wave", {}, (51, 290), 48),
    ("chain", {}, (45, 1301), 600),
]


@pytest.mark.parametrize(("name", "options", "shape", "tile"), CASES)
def test_tiles_give_the_bits_of_whole_arrays(name, options, shape, tile):
    example = pipelines.EXAMPLES[name](4 if tile else 0, tile, **options)
    found, expected = pipelines.run(CpuDevice(), example, shape, turns=1 if name == "chain" else 3)
    for key in expected:
        np.testing.assert_array_equal(found[key], expected[key])


@pytest.mark.parametrize("follows", [("old", "u"), ("new", "new"), ("new", "old"), ("u", "u")])
def test_carries_may_form_a_circle_share_a_field_or_stand_still(follows):
    example = pipelines.wave(3, 20)
    pipeline = example.kernel.pipeline
    fields = {field.name: field for field in pipeline.fields}
    carries = tuple(replace(carry, next=fields[name]) for carry, name in zip(pipeline.carries, follows, strict=True))
    one_turn = example.expected

    def expected(arrays, turns):
        for turn in range(turns):
            values = arrays | {"new": one_turn(arrays | {"w": arrays["w"][turn:]}, 1)["u_out"]}
            arrays = arrays | {"u": values[follows[0]], "old": values[follows[1]]}
        return {"u_out": arrays["u"], "old_out": arrays["old"]}

    kernel = replace(example.kernel, pipeline=replace(pipeline, carries=carries))
    found, wanted = pipelines.run(CpuDevice(), replace(example, kernel=kernel, expected=expected), (30, 90), turns=3)
    for key in wanted:
        np.testing.assert_array_equal(found[key], wanted[key])


@pytest.mark.parametrize(("axes", "shape"), [(2, (150, 5000)), (3, (70, 20, 1100))])
def test_a_task_may_end_in_one_strip_and_go_on_in_the_next(monkeypatch, axes, shape):
    monkeypatch.setattr(CpuDevice, "threads", 5)
    found, expected = pipelines.run(CpuDevice(), pipelines.jacobi(4, axes=axes), shape, turns=4)
    np.testing.assert_array_equal(found["u_out"], expected["u_out"])


def test_streamed_outputs_that_lie_differently_in_their_lines(monkeypatch):
    monkeypatch.setenv("KRN_TEST_TILES", "1,600")
    monkeypatch.setattr(outputs, "_STREAMED_BYTES", 0)
    source = """
    program planes(a: read f32[H, W] border clamp, out: write f32[3, H, W]) {
        buffer t: f32[H, W] border clamp;
        over (y in 0..H, x in 0..W) { t[y, x] = a[y, x - 1] + a[y + 1, x + 1]; }
        over (y in 0..H, x in 0..W) { for c in 0..3 { out[c, y, x] = t[y - 1, x + 1] * t[y + 1, x - c]; } }
    }"""
    a = np.random.default_rng(0).random((7, 1301), np.float32)
    fused, plain = np.zeros((2, 3, *a.shape), np.float32)
    krn.compile(source, backend="cpu").planes(a, fused)
    krn.compile(source, backend="cpu", fuse=False).planes(a, plain)
    np.testing.assert_array_equal(fused, plain)


@pytest.mark.parametrize("processor", ["x86-64-v3", "x86-64-v4"])
def test_time_tiles_are_for_stages_that_memory_holds_up(processor):
    target, light = PROCESSORS[processor], Outline(True, ((-1, 1),) * 2, 1, 4, 4, 0, 8, 5, arithmetic=5)
    flat, cube = tiling(light, target, 2), tiling(replace(light, reach=((-1, 1),) * 3), target, 2)
    assert flat.depth > cube.depth > 1
    assert tiling(light, target, 64).depth == flat.depth
    assert tiling(light, target, 64).min_points > flat.min_points > 200 * 200
    assert "arithmetic" in tiling(replace(light, arithmetic=200), target).refusal
    assert "margin" in tiling(replace(light, is_loop=False, reach=((0, 100_000), (0, 0))), target).refusal
