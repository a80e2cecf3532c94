"""The interpreter's buffers, which remember who touched what."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fuzz import values


class Touch(NamedTuple):
    item: tuple
    group: tuple | None
    barriers: int  # how many the work-item had passed
    kind: str  # read write atomic reduce, or for an update its operator
    path: tuple  # of fields and indices within the element


@dataclass
class Memory:
    name: str
    shape: tuple
    cells: dict  # by index. An element that was never written has none.
    touches: dict = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def of(cls, name, array):
        return cls(name, array.shape, {index: values.from_numpy(array[index]) for index in np.ndindex(array.shape)})

    def has_race(self):
        written = (set(touches) for touches in self.touches.values() if any(t.kind != "read" for t in touches))
        return any(_conflict(*pair) for touches in written if _mixed(touches) for pair in combinations(touches, 2))


def _mixed(touches):
    return any(touch.kind == "write" for touch in touches) or len({touch.kind for touch in touches}) > 1


def _conflict(a, b):
    ordered = a.item == b.item or (a.group is not None and a.group == b.group and a.barriers != b.barriers)
    overlap = all(x == y for x, y in zip(a.path, b.path, strict=False))
    return overlap and not ordered and (a.kind != b.kind or a.kind == "write")


@dataclass
class Stack:
    capacity: int
    memory: Memory
    size: int = 0
    dropped: int = 0

    def take(self, count):
        """Where `count` new slots begin, or None."""
        if self.size + count > self.capacity:
            self.dropped += count
            return None
        self.size += count
        return self.size - count


@dataclass(frozen=True)
class View:
    """A whole accessor, or a span of its last axis."""

    memory: Memory
    shape: tuple
    accessor: object  # the kernel's, with its borders, window and reduction
    leading: tuple = ()
    begin: int | None = None
    row: tuple = ()  # the indices that come before those of each access

    @property
    def lengths(self):
        return self.shape[len(self.row) :]

    def in_buffer(self, index):
        return index if self.begin is None else (*self.leading, self.begin + index[0])


def bordered(rule, index, extent):
    """The index that a border reads, or None for a constant."""
    if 0 <= index < extent:
        return index
    index -= (index >= 1 << 63) << 64  # an index counts as an i64
    if rule == "mirror":
        index %= max(1, 2 * extent - 2)
        return min(index, 2 * extent - 2 - index)
    if rule == "wrap":
        return index % extent
    return min(max(index, 0), extent - 1) if rule == "clamp" else None
