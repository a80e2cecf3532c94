"""Arguments for a program from `generator`. They follow from its parameters, so a shrunk program has them too."""

from dataclasses import dataclass, replace
from random import Random

import numpy as np

import krn
from fuzz.fusion import sparse
from krn.compiler.formula import evaluate, names_in
from krn.dsl.layout import dtype_of

_LONGEST = {1: (900,), 2: (70, 300), 3: (24, 26, 70)}
_HUGE = {1: (4_200_000,), 2: (1900, 2250), 3: (130, 165, 200)}  # at least; a small CPU or a GPU fuses these unforced
_MAX_HUGE_BYTES = 48  # at one position


@dataclass(frozen=True)
class Case:
    values: dict  # arrays and scalars, by name
    in_buffers: bool
    empty: tuple = ()  # the arrays that come from `krn.empty`
    aliases: tuple = ()  # none, or two names that get one array

    def __str__(self):
        scalars = {name: own for name, own in self.values.items() if not isinstance(own, np.ndarray)}
        return f"{self.values['sizes'].shape} {scalars} buffers={self.in_buffers} {self.empty=} {self.aliases=}"

    def in_any_order(self):
        """With no two floats that are added at one position."""
        if "weights" not in self.values:
            return self
        return replace(self, values=self.values | {"weights": sparse.without_meetings(self.values, "weights")})

    def arguments(self, communicator=None):
        def made(name, own):
            if not isinstance(own, np.ndarray):
                return own
            if name in self.empty:
                return krn.empty(own.shape, own.dtype, comm=communicator)
            return krn.buffer(own, comm=communicator) if self.in_buffers or communicator else own.copy()

        given = {name: made(name, own) for name, own in self.values.items()}
        return given | ({self.aliases[0]: given[self.aliases[1]]} if self.aliases else {})


def may_be_huge(signature):
    grids = [own for own in signature.accessors if "W" in names_in(*own.dims)]
    total = sum(dtype_of(own.element).itemsize * 2 ** own.dims.count(2) for own in grids)
    return total <= _MAX_HUGE_BYTES and not any(own.name.startswith(("history", "line")) for own in grids)


def case(signature, seed, turn, is_huge=False):
    """A program's first case is large and sound. Later ones may be tiny, fault, or have odd arrays."""
    random, data = Random(f"{seed} {turn}"), np.random.default_rng([seed, turn])
    is_odd, symbols = turn > 0, [name for name in "DHW" if name in signature.symbols]
    known = {}
    for name, longest in zip(symbols, _LONGEST[len(symbols)], strict=True):
        tiny = is_odd and random.random() < 0.25
        known[name] = random.choice([0, 1, 1, 2, 2, 3, 3, 4, 5, 7]) if tiny else random.randint(longest // 4, longest)
    if is_huge:
        known = {name: least + random.randrange(40) for name, least in zip(symbols, _HUGE[len(symbols)], strict=True)}
    known["steps"] = random.choice([0, 1, 2, 3, 4, 5, 6, 8, 11, 16]) if is_odd else random.choice([7, 9, 12, 13, 17])
    known["steps"] += 36 * is_huge
    known["T"] = max(0, known["steps"] - 2) if is_odd and random.random() < 0.1 else max(known["steps"], 5) + 1
    known["shift"] = int(is_odd and random.random() < 0.4)
    for name, variable in zip(symbols, "zyx"[-len(symbols) :], strict=True):
        inside = [0, known[name] - 1, *(random.randrange(known[name] or 1) for _ in range(4))]
        known[f"p{variable}"] = known[name] if is_odd and random.random() < 0.04 else random.choice(inside)
    known |= sparse.counts(random, [known[name] for name in symbols])
    values = {own.name: known.get(own.name, 0.37) for own in signature.parameters}
    for own in signature.accessors:
        dtype, shape = dtype_of(own.element), [evaluate(dim, known) for dim in own.dims]
        drawn = data.uniform(-1, 1, shape) if dtype.kind in "fVc" else data.integers(0, 99, shape)
        values[own.name] = np.array(drawn + 1j * data.uniform(-1, 1, shape) if dtype.kind == "c" else drawn, dtype)
    sparse.fill_in(values, random, is_odd)
    fields = (own for name, own in values.items() if name != "apart")
    for array in (own for own in fields if np.ndim(own) and own.dtype.kind in "fVc" and turn == 1):
        special = random.choice([(), (), (0.0, -0.0), (np.inf, np.nan, 1e-41)])
        for value in special:  # Zeros may be many, but a NaN spreads.
            array[data.random(array.shape) < (0.7 if value == 0 else 0.001)] = value
    written = [own.name for own in signature.accessors if own.mode != "read" and own.dims]
    if is_odd and random.random() < 0.15:
        return Case(values, True, empty=tuple(name for name in written if random.random() < 0.6))
    names = [own.name for own in signature.accessors if own.dims and own.name not in sparse.NAMES]
    kinds = {name: (values[name].shape, values[name].dtype) for name in names}
    pairs = [(first, second) for first in names for second in names if first < second and kinds[first] == kinds[second]]
    aliases = random.choice(pairs) if pairs and is_odd and random.random() < 0.1 else ()
    return Case(values, random.random() < 0.6, aliases=aliases)
