"""What the parts of the policy share."""

from __future__ import annotations

from dataclasses import dataclass, field

from krn.backends.cpu.target import Target
from krn.compiler.nest.extents import Extents
from krn.compiler.nest.model import Stage
from krn.compiler.nest.scheduler import Scheduler

ANY_THREADS = 16  # where they are not known
MIN_THREADED_WORK = 1 << 18
_MIN_TILED_WORK = 1 << 14  # a smaller launch does not repay code of its own


@dataclass(frozen=True)
class Choices:
    scheduler: Scheduler
    target: Target
    threads: int
    # What the structure was made for, by name.
    lanes: dict[str, str] = field(default_factory=dict)  # a stage's axis
    tiles: dict[str, int] = field(default_factory=dict)  # an axis's size, in the phases of those stages

    @property
    def tasks(self) -> int:
        """Enough to share out evenly."""
        return 1 if self.threads == 1 else 4 * self.threads

    @property
    def extents(self) -> Extents:
        return self.scheduler.extents

    def work(self, stage: Stage) -> int:
        return self.extents.points(stage.axes) * self.extents.work(stage)

    def is_large(self, stage: Stage) -> bool:
        return self.work(stage) >= _MIN_TILED_WORK
