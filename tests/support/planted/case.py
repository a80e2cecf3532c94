"""A planted fault and its look-alike differ in one argument, `Either(faulty, clean)`, or one place, `«faulty | clean»`.

The kernels of a source run in order, and take their arguments by name. `// here` marks the line that faults.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import krn

N = 64


class Either(NamedTuple):
    faulty: object
    clean: object


class Empty(NamedTuple):
    shape: object
    dtype: str = "f32"


class Slots(NamedTuple):
    capacity: int
    dtype: str = "i64"


def ones(*shape, dtype="f4"):
    return np.ones(shape or N, dtype)


def planted(clean, place, value):
    """An array, and the same with one wrong element."""
    faulty = np.array(clean)
    faulty[place] = value
    return Either(faulty, clean)


def indices(place, value, dtype="i4"):
    """0 to N, but for one element."""
    return planted(np.arange(N, dtype=dtype), place, value)


def zeros_but(place, value, shape=N, dtype="i4"):
    return planted(np.zeros(shape, dtype), place, value)


@dataclass
class Case:
    name: str
    kind: str
    item: tuple  # for a race: the set of both work-items
    index: tuple | None
    source: str
    arguments: dict

    @property
    def level(self):
        return "full" if self.kind in ("race", "uninitialized") else "bounds"

    def run(self, is_faulty, check=None):
        source = re.sub(r"«(.*?) \| (.*?)»", r"\1" if is_faulty else r"\2", self.source)
        module = krn.compile(source, check=check or self.level)
        arguments = {name: _made(given, is_faulty) for name, given in self.arguments.items()}
        for kernel in module.kernels.values():
            kernel(**{own.name: arguments[own.name] for own in kernel.header.parameters if own.name in arguments})
        krn.sync()

    def verify(self):
        self.verify_fault()
        self.run(is_faulty=False)

    def verify_fault(self):
        try:
            self.run(is_faulty=True)
        except krn.KernelFault as fault:
            marked = {number for number, line in enumerate(self.source.split("\n"), 1) if "// here" in line}
            if self.kind == "race":
                found = fault.kind, {fault.line, fault.other_line}, {fault.item, fault.other_item}, fault.index
            else:
                found = fault.kind, {fault.line}, fault.item, fault.index
            assert found == (self.kind, marked, self.item, self.index), f"{self.name}: {found}\n{fault}"
        else:
            raise AssertionError(f"{self.name}: no fault was found")


def _made(given, is_faulty):
    if isinstance(given, Either):
        given = given.faulty if is_faulty else given.clean
    if isinstance(given, Empty):
        return krn.empty(*given)
    if isinstance(given, Slots):
        return krn.Stack(given.dtype, given.capacity)
    return krn.buffer(given) if isinstance(given, np.ndarray) else given


def cases_of(kind):
    """A list, and a function that adds to it."""
    cases = []
    return cases, lambda name, item, index, source, **arguments: cases.append(
        Case(name, kind, item, index, source, arguments)
    )
