"""What a device is told of a pipeline, and what it answers, before any code is made. All of it is plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

# For each axis, the least and the greatest offset from a position. The first is not above 0, nor the second below.
Reach: TypeAlias = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Outline:
    """Bytes and operations are for one position in one turn."""

    is_loop: bool  # else a chain, which has one turn
    reach: Reach  # a loop's: how far a turn looks into the carried fields. A chain's: its widest margin.
    stages: int  # in a turn
    field_bytes: int  # of all the fields that a turn's stages store
    carried_bytes: int
    streamed_bytes: int  # what each turn loads from buffers or stores to them, such as coefficients
    unfused_bytes: int  # what a turn's launches move when they run one at a time
    operations: int
    # For tests: if not 0, a policy takes this depth and about this extent for a tile, and `min_points` is 0.
    forced_depth: int = 0
    forced_tile: int = 0
    arithmetic: int = 0  # of the operations, those on values and not on indices
    f64_arithmetic: int = 0  # of those


@dataclass(frozen=True)
class Tiling:
    """What a device makes of an outline. It can also lower a pipeline at the depth of any other of its back end."""

    depth: int  # the most turns in one launch; 1 for a chain, and 0 if the launches should run as they are
    min_points: int = 0  # on one rank, a domain with fewer positions does not gain
    min_row: int = 0  # nor one whose last axis is shorter
    min_sides: tuple[int, ...] = ()  # as `min_row`, for the other axes
    min_traffic: int = 0  # the bytes that all of a loop's launches must move, to pay for starting a pipeline
    min_turns: int = 0  # to pay for two passes
    shadow_points: int | None = 0  # as `min_points`, with new shadows, which crowd a cache; None if those never pay
    shadow_cost: int = 0  # the bytes of traffic that tiling must cover to pay for a byte of new shadows
    refusal: str = ""  # why the depth is 0, for `krn explain`
