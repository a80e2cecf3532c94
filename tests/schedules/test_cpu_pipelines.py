"""The CPU's lowering of pipelines, against NumPy to the bit."""

from dataclasses import replace

import numpy as np
import pytest

from krn.backends.cpu.device import CpuDevice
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
