"""Random inputs and directions. Each follows from the seed and its name, so a source keeps them as it shrinks."""

import zlib

import numpy as np

from fuzz.context import DEFAULT
from fuzz.interpreter import evaluate
from krn.dsl import tree
from krn.dsl.layout import dtype_of

# By the number of axes, where a program counts as having two.
_LENGTHS = {
    "W": ((1,), (1, 3, 5, 8, 9, 17, 19), (3, 3, 4, 5, 5, 9, 17), (1, 4, 9)),
    "H": ((1,), (1,), (2, 2, 3, 4), (1, 2, 3)),
    "D": ((1, 2),) * 4,
    "M": ((1, 2, 3, 5, 5, 8),) * 4,
    "K": ((0, 1, 2, 2, 3, 3, 4, 4, 5, 7),) * 4,
}


def _generator(name, *seeds):
    return np.random.default_rng([*seeds, zlib.crc32(name.encode())])


def some_of(names, seed, purpose):
    """All of them for most seeds, and else at least one, in any order."""
    if _generator(purpose, seed).random() < 0.6:
        return list(names)
    draws = {name: _generator(purpose + name, seed).random() for name in names}
    ordered = sorted(names, key=draws.get)
    return [name for name in ordered if draws[name] < 0.5] or ordered[:1]


def is_input(parameter):
    return isinstance(parameter, tree.Variable) or parameter.mode not in ("write", "reduce")


def is_output(parameter):
    return isinstance(parameter, tree.Accessor) and parameter.mode != "read"


def has_floats(parameter):
    def holds(dtype):
        return any(holds(dtype[name].base) for name in dtype.names) if dtype.names else dtype.kind in "fcV"

    return holds(dtype_of(parameter.type if isinstance(parameter, tree.Variable) else parameter.element).base)


class Arguments:
    """The turns of one seed have the same sizes and integer values, and so share their compiled code."""

    def __init__(self, typed, seed, turn, steps, long=None):
        """`long` may name a symbol, which is then longer than a kernel has checkpoints, or a fold's run has terms."""
        self.seeds, self.has_ties = (seed, turn), turn == 1
        axes = len(typed.domain) if isinstance(typed, tree.Kernel) else 2
        self.symbols = {
            own.name: int(_generator(own.name, seed).choice(_LENGTHS[own.name][axes])) for own in typed.symbols
        }
        self.symbols |= {long: int(_generator(long, seed).choice([35, 70, 131, 260]))} if long else {}
        known = {own: self.symbols[own.name] for own in typed.symbols}
        self.arrays = {}  # for each parameter; a value's has no axes of its own
        for own in sorted(typed.parameters, key=lambda own: isinstance(own, tree.Accessor)):
            if isinstance(own, tree.Variable):
                array = self.filled(own.name, (), dtype_of(own.type))
                if own.name == "steps" or "default" in own.name:
                    array[...] = known[own] = steps if own.name == "steps" else DEFAULT
            else:
                array = self.filled(own.name, tuple(evaluate(dim, known) for dim in own.dims), dtype_of(own.element))
            self.arrays[own.name] = array

    def __str__(self):
        return f"{self.seeds[1]} with {self.symbols}" + f" and {self.arrays.get('steps')} steps" * (
            "steps" in self.arrays
        )

    def direction(self, name):
        array = self.arrays[name]
        return self.filled(f"d_{name}", array.shape, array.dtype)

    def filled(self, name, shape, dtype):
        array, random = np.zeros(shape, dtype), _generator(name, *self.seeds)
        if array.dtype.names:
            for field in array.dtype.names:
                array[field] = self.filled(f"{name}.{field}", array[field].shape, array[field].dtype)
        elif array.dtype.kind == "c":
            array.real, array.imag = (self.filled(f"{name}.{part}", array.shape, array.real.dtype) for part in "ri")
        elif array.dtype.kind in "fV":
            is_coarse = self.has_ties and not name.startswith("d_")
            array[...] = random.integers(-2, 3, array.shape) / 2 if is_coarse else random.normal(0, 0.8, array.shape)
        elif name.startswith("order"):
            array[...] = random.permutation(array.size)
        elif name.startswith("offsets"):
            array[...] = np.sort(random.integers(0, self.symbols.get("M", 0) + 1, array.shape))
        elif not name.startswith("d_"):
            random = random if shape else _generator(name, self.seeds[0])
            array[...] = random.integers(*{"u": (0, 9), "b": (0, 2)}.get(array.dtype.kind, (-1, 9)), array.shape)
        return array
