"""Which products go to the matrix units, and in what tiles."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import ceil, hypot

from krn.backends.cfamily.grid import Machine, MatrixUnits
from krn.backends.cfamily.lowering.matrices import INTEGERS, Tile
from krn.backends.cfamily.lowering.matrices.operands import LINE, depth_for, is_turned
from krn.compiler.nest.model import Refused
from krn.compiler.nest.operands import Product
from krn.compiler.nest.tensorizing import Factor, factors_of
from krn.dsl.layout import size_of
from krn.dsl.types import F64

# With the share of the units' peak that each reaches. Where there are warpgroups, warps alone reach less.
_FOR_WARPGROUPS = {
    Tile(128, 256, 8, 4): 1.0, Tile(128, 128, 8, 3): 0.9, Tile(128, 64, 8, 4): 0.7, Tile(64, 128, 4, 4): 0.7,
    Tile(64, 64, 4, 4): 0.6, Tile(64, 32, 4, 4): 0.4, Tile(64, 16, 4, 4): 0.2,
}  # fmt: skip
_FOR_WARPS = {
    Tile(128, 128, 4, 3): 1.0, Tile(128, 64, 4, 3): 0.9, Tile(64, 128, 4, 3): 0.89, Tile(64, 64, 4, 4): 0.8,
    Tile(32, 128, 4, 4): 0.6, Tile(128, 32, 4, 4): 0.6, Tile(32, 64, 4, 4): 0.5, Tile(64, 32, 4, 4): 0.5,
    Tile(32, 32, 4, 4): 0.4, Tile(16, 64, 4, 4): 0.4, Tile(64, 16, 4, 4): 0.4, Tile(16, 16, 1, 4): 0.3,
}  # fmt: skip
_WARPS_ALONE = 0.6
_SUMS, _F64_SUMS = 32, 8  # that a multiprocessor takes through a batch in a cycle, at its peak
_BYTES = 32  # that it fetches in a cycle
_ACROSS = 8  # times slower, where a side is fetched across its rows in memory
_LATENCY, _STORED_BYTES = 900, 32  # cycles of a fetch; bytes of results in a cycle


def factors_for(product: Product, machine: Machine) -> tuple[Factor, Factor]:
    """Raises `Refused`."""
    if not machine.matrices:
        raise Refused("krn uses only those of CUDA devices from Ampere on")
    factors = factors_of(product, INTEGERS)
    if factors[0].type == F64 and not machine.f64_matrices:
        raise Refused("this device's are no faster in f64")
    return factors


@dataclass(frozen=True)
class Model:
    """How long a product takes with each tile."""

    product: Product
    factors: tuple[Factor, Factor]
    rows: float
    columns: float
    copies: float  # of the whole product, along other axes
    steps: int
    units: MatrixUnits
    processors: int

    @property
    def depth(self) -> int:
        return depth_for(self.factors[0].type)

    def cycles(self, tile: Tile, speed: float) -> float:
        tiles = self.copies * ceil(self.rows / tile.rows) * ceil(self.columns / tile.columns)
        each, batches = ceil(tiles / self.processors), ceil(self.steps / self.depth)  # on the busiest multiprocessor
        counters, points = [loop.var for loop in self.product.ranges], tile.rows * tile.columns
        lines = sum(
            length * (_ACROSS if is_turned(factor, LINE, counters) != is_turned(factor, length, counters) else 1)
            for factor, length in zip(self.factors, (tile.rows, tile.columns), strict=True)
        )
        rate = speed * (_F64_SUMS if self.factors[0].type == F64 else _SUMS)
        busy = hypot(points / rate, lines * LINE / _BYTES)  # arithmetic and fetches overlap, but not wholly
        ends = 2 * _LATENCY + points * size_of(self.product.accumulators[0].type) / _STORED_BYTES
        # Blocks on one multiprocessor hide one another's waits.
        alone = batches * max(busy, _LATENCY / (tile.buffers - 1)) + ends
        return max(each * batches * busy + ends, ceil(each / self._resident(tile)) * alone)

    def _resident(self, tile: Tile) -> int:
        return tile.resident(self.units, self.product, self.factors)

    def best(self, max_points: int, max_bytes: int) -> Tile:
        has_groups = self.units.has_warpgroups and self.factors[0].type != F64
        speeds = {tile: speed * (_WARPS_ALONE if has_groups else 1) for tile, speed in _FOR_WARPS.items()}
        for tile, speed in _FOR_WARPGROUPS.items():
            if tile.suits_warpgroups(self.units, self.product, self.factors):
                speeds[tile] = speed
        speeds |= {replace(tile, buffers=2): speed / 2 for tile, speed in speeds.items()}
        fitting = (
            tile
            for tile in speeds
            if tile.rows * tile.columns <= max_points
            and tile.local_bytes(self.product) <= max_bytes
            and self._resident(tile)
        )
        return min(fitting, key=lambda tile: self.cycles(tile, speeds[tile]))
