"""Launches the kernels of schedules/matrices.krn, from a line such as `plain T=f16 S=f32 M=3 N=4 K=5`."""

from copy import deepcopy

import numpy as np
from fuzz.schedules import forced

import krn
from krn.dsl.layout import dtype_of
from support.machine import ROOT

SOURCE = ROOT / "tests/schedules/matrices.krn"


def parsed(line):
    name, *pairs = line.split()
    return name, {key: int(value) if value.isdigit() else value for key, value in (own.split("=") for own in pairs)}


def arguments(line):
    """Floats differ widely in size, so that the order of a sum shows. Integers take their whole range."""
    (name, fixed), rng = parsed(line), np.random.default_rng(0)
    launch, arrays = krn.load(SOURCE)[name].describe(**fixed), {}
    for accessor in launch.signature.accessors:
        dtype, shape = dtype_of(element := accessor.element), launch.shapes[accessor.name]
        if element.is_float:
            values = rng.normal(size=shape) * 2.0 ** rng.integers(-6, 3, shape)
        else:
            values = rng.integers(
                *(0, fixed["V"]) if accessor.name == "ids" else (element.lowest, element.highest + 1), shape
            )
        arrays[accessor.name] = np.array(values).astype(dtype)
    return arrays


def launched(line, given, backend, choose=None):
    """The arguments after the launch, and the schedule that `choose` or the device gave it."""
    (name, fixed), arrays, taken = parsed(line), deepcopy(given), []

    def noted(device, kernel, sizes):
        taken.append(choose(device, kernel, sizes) if choose else device.schedule(kernel, sizes).steps)
        return taken[-1]

    with forced(noted):
        krn.compile(SOURCE.read_text(), backend=backend)[name](**arrays, **fixed)
        krn.sync()
    return arrays, taken[0]


def unscheduled(*_):
    return ()


def assert_same_bits(found, expected):
    """But for which NaN it is."""
    for name, array in expected.items():
        if array.tobytes() != found[name].tobytes():
            np.testing.assert_array_equal(found[name], array, name)
            np.testing.assert_array_equal(*(np.signbit(own[array == 0]) for own in (found[name], array)), name)
