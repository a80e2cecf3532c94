"""Launches that wait for a few ghosts while a program goes on with others, so that no rank has to wait for all.

Their messages have been started in order, so each rank may choose for itself when to finish them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection

_MOST = 8


class Postponed(deque[tuple[Callable[[], None], Collection[object], Collection[object]]]):
    """The rest of each launch, the stores and ghosts that it uses, and those of them that it writes."""

    def add(self, rest: Callable[[], None], used: Collection[object], written: Collection[object]) -> None:
        self.append((rest, used, written))
        if len(self) > _MOST:
            self.finish(1)

    def finish(self, count: int = _MOST + 1) -> None:
        """The first so many."""
        try:
            while self and count:
                count -= 1
                self.popleft()[0]()
        except BaseException:
            self.clear()  # the program ends, and their memory may go
            raise

    def finish_before(self, store: object, is_written: bool) -> None:
        """Those that must come before another use of a store, or of ghosts."""
        count = len(self)
        for _, used, written in reversed(self):
            if store in (used if is_written else written):
                return self.finish(count)
            count -= 1
        return None
