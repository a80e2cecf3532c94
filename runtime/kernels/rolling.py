"""Loop rerolling: finds the loops that Python ran while it recorded."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import count

import numpy as np

from krn.runtime.process import Step

_MAX_PERIOD = 16
_MIN_TURNS = 4


def _key(step: Step) -> Hashable:
    """Steps that have the same do the same."""
    if step.fill is not None:
        return id(step.fill[0]), step.fill[1]
    if step.launch is None:
        return id(step)
    kernel, given = step.launch
    return id(kernel), *((name, _value_key(value)) for name, value in given.items())


def _value_key(value: object) -> object:
    return (type(value), np.array(value).tobytes()) if isinstance(value, int | float | np.generic) else id(value)


def rolled(steps: Sequence[Step]) -> list[Step]:
    """With rounds in the place of steps that come several times in a row."""
    numbers: dict[Hashable, int] = {}
    keys, found, at = [numbers.setdefault(_key(step), len(numbers)) for step in steps], [], 0

    def turns(period: int) -> int:
        return next(n for n in count(1) if keys[at + n * period : at + (n + 1) * period] != keys[at : at + period])

    while at < len(steps):
        periods = range(1, min(_MAX_PERIOD, (len(steps) - at) // _MIN_TURNS) + 1)
        repeats = ((period, number) for period in periods if (number := turns(period)) >= _MIN_TURNS)
        period, number = max(repeats, key=lambda pair: pair[0] * pair[1], default=(1, 1))
        found.append(steps[at] if number == 1 else _rounds(number, list(steps[at : at + period])))
        at += period * number
    return found


def _rounds(number: int, steps: list[Step]) -> Step:
    return Step(lambda: [step.run() for _ in range(number) for step in steps], rounds=(number, steps))
