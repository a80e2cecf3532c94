"""Random arguments. Each depends only on the seed and its own name, so a program keeps them as it shrinks."""

import zlib

import numpy as np

from fuzz.context import DEFAULT
from fuzz.interpreter import evaluate
from krn.dsl import tree
from krn.dsl.layout import dtype_of

STACK_CAPACITY = 20_000
# By the number of axes. W is the last, with lengths on both sides of each vector width.
_LENGTHS = {
    "W": ((1,), (0, 1, 3, 8, 16, 17, 31, 33, 48, 64, 67, 131), (1, 2, 5, 16, 19, 33, 40, 68), (1, 4, 9, 17, 35)),
    "H": ((1,), (1,), (1, 2, 3, 4, 5, 9), (1, 2, 3, 5)),
    "D": ((1,), (1,), (1,), (1, 2, 3)),
    "M": ((1, 2, 5, 8, 13, 13, 40),) * 4,
    "K": ((0, 1, 2, 3, 4, 7, 9, 18),) * 4,
}
_SPECIAL_FLOATS = (
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    1.5,
    -2.5,
    np.nan,
    np.inf,
    -np.inf,
    1e-42,
    2.0**31,
    -(2.0**63),
    255.5,
    3e38,
)


def arguments(kernel, seed):
    def generator(name):
        return np.random.default_rng([seed, zlib.crc32(name.encode())])

    axes = len(kernel.domain)
    given = {each.name: int(generator(each.name).choice(_LENGTHS[each.name][axes])) for each in kernel.symbols}
    symbols = {symbol: given[symbol.name] for symbol in kernel.symbols}
    for parameter in kernel.parameters:
        name = parameter.name
        if "default" in name:
            given[name] = dtype_of(parameter.type).type(DEFAULT)
        elif isinstance(parameter, tree.Variable):
            given[name] = _filled(generator(name), name, (), dtype_of(parameter.type), given)[()]
        elif parameter.mode == "push":
            given[name] = STACK_CAPACITY
        else:
            shape = tuple(evaluate(dim, symbols) for dim in parameter.dims)
            given[name] = _filled(generator(name), name, shape, dtype_of(parameter.element), given)
    return given


def _filled(random, name, shape, dtype, given):
    array = np.zeros(shape, dtype)
    if array.dtype.names:
        for field in array.dtype.names:
            array[field] = _filled(random, name, array[field].shape, array[field].dtype, given)
    elif array.dtype.kind == "c":
        array.real, array.imag = (_filled(random, name, array.shape, array.real.dtype, given) for _ in "ri")
    elif name.startswith("offsets"):
        array[...] = np.sort(random.integers(0, given.get("M", 0) + 1, array.shape))
    elif name.startswith(("small", "at", "n")) or array.dtype.kind == "b":
        lowest, end = {"u": (0, 12), "b": (0, 2)}.get(array.dtype.kind, (-8 if name.startswith("small") else -1, 9))
        array[...] = random.integers(lowest, end, array.shape)
    else:
        array[...] = _wild(random, array.shape, array.dtype)
    return array


@np.errstate(over="ignore")
def _wild(random, shape, dtype):
    if dtype.kind in "fV":
        special, decades = np.array(_SPECIAL_FLOATS), 7 if dtype == np.float16 else 20
        special = special.astype(dtype)
        scales = 10.0 ** random.integers(-decades, decades, shape)
        kinds = [random.normal(0, 4, shape), random.normal(0, 1, shape) * scales]
    else:
        info = np.iinfo(dtype)
        special = np.array([0, 1, info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1], dtype)
        kinds = [random.integers(-4, 12, shape), random.integers(info.min, info.max, shape, dtype, endpoint=True)]
    kinds = [np.asarray(kind).astype(dtype) for kind in (*kinds, random.choice(special, shape))]
    return np.choose(random.choice(3, shape, p=(0.5, 0.3, 0.2)), kinds)
