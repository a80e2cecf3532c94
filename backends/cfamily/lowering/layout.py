"""Reads a stage's bindings: how many threads stand along each axis, and how many points each of them takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from krn.compiler.nest.model import Axis, Role, Stage

_DEFAULTS: dict[Role, int] = {"thread": 32, "vector": 4, "unroll": 4}
_MAX_ITEMS = 128


def counts(stage: Stage, role: Role) -> dict[str, int]:
    return {binding.axis: binding.count or _DEFAULTS[role] for binding in stage.bound(role)}


def loop_counts(stage: Stage, role: Role) -> dict[str, int]:
    axes = {axis.name for axis in stage.axes}
    return {name: count for name, count in counts(stage, role).items() if name not in axes}


def within(sizes: Mapping[Axis, int], limit: int) -> dict[Axis, int]:
    """Shrinks the first axes until the product fits."""
    found = {}
    for axis in reversed(list(sizes)):
        found[axis] = max(1, min(sizes[axis], limit))
        limit //= found[axis]
    return {axis: found[axis] for axis in sizes}


@dataclass(frozen=True)
class Layout:
    """Both have each axis, in the order of the threads' numbers: adjacent threads differ on the last."""

    threads: Mapping[Axis, int]
    items: Mapping[Axis, int]
    vector: int  # of the last axis's items, if they are adjacent; else 1

    @staticmethod
    def of(stage: Stage, max_threads: int) -> Layout:
        threads, vectors, copies = counts(stage, "thread"), counts(stage, "vector"), counts(stage, "unroll")
        order = list(threads)
        axes = sorted(stage.axes, key=lambda axis: order.index(axis.name) if axis.name in order else -1)
        items = within({axis: vectors.get(axis.name, 1) * copies.get(axis.name, 1) for axis in axes}, _MAX_ITEMS)
        vector = items[axes[-1]] if axes and axes[-1].name in vectors else 1
        return Layout(within({axis: threads.get(axis.name, 1) for axis in axes}, max_threads), items, vector)

    @property
    def sizes(self) -> dict[Axis, int]:
        """Of what all threads cover at once."""
        return {axis: count * self.items[axis] for axis, count in self.threads.items()}

    @property
    def thread_count(self) -> int:
        return prod(self.threads.values())
