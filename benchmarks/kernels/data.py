"""Arrays given by a formula. A peer makes them on its device, and the host can tell any element without a copy."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

PERIOD = 100_003  # a prime, so that it lines up with no row


@dataclass(frozen=True)
class Zeros:
    shape: tuple[int, ...]
    dtype: type = np.float32


@dataclass(frozen=True)
class Tiled:
    """A table, repeated in row-major order."""

    shape: tuple[int, ...]
    table: np.ndarray

    @property
    def size(self) -> int:
        return prod(self.shape)

    def formula(self, table: Any, numbers: Any) -> Any:
        """The elements with these row-major numbers, in any library's arrays."""
        return table[numbers % len(table)]

    def at(self, *index: Any) -> np.ndarray:
        """In 64 bits. An index outside is clamped."""
        values = self.formula(self.table, np.ravel_multi_index(np.broadcast_arrays(*index), self.shape, mode="clip"))
        return values.astype(np.float64 if self.table.dtype.kind == "f" else np.int64)

    def occurrences(self) -> np.ndarray:
        """Of each of the table's entries."""
        whole, rest = divmod(self.size, len(self.table))
        return whole + (np.arange(len(self.table)) < rest)


@dataclass(frozen=True)
class Ramp(Tiled):
    """Indices that climb by `rise` every `run` elements, with the table as their jitter."""

    rise: int
    run: int
    modulus: int

    def formula(self, table: Any, numbers: Any) -> Any:
        return (table[numbers % len(table)] + numbers * self.rise // self.run) % self.modulus


def table(seed: int, low: float, high: float, dtype: type = np.float32) -> np.ndarray:
    return np.random.default_rng(seed).uniform(low, high, PERIOD).astype(dtype)


def random(seed: int, *shape: int, low: float = -1, high: float = 1) -> Tiled:
    return Tiled(shape, table(seed, low, high))


def on_host(array: Zeros | Tiled) -> np.ndarray:
    return with_array_module(np, array)


def with_array_module(xp: Any, array: Zeros | Tiled) -> Any:
    """The array in NumPy or CuPy."""
    if isinstance(array, Zeros):
        return xp.zeros(array.shape, array.dtype)
    table = xp.asarray(array.table)
    if isinstance(array, Ramp):
        return array.formula(table, xp.arange(array.size)).astype(table.dtype)
    return xp.tile(table, -(-array.size // len(table)))[: array.size].reshape(array.shape)
