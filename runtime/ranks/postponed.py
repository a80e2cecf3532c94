"""Launches that wait for a few ghosts while a program goes on with others, so that no rank has to wait for all.

Their messages have been started in order, so each rank may choose for itself when to finish them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Postponed:
    def __init__(self) -> None:
        self.rests: list[tuple[Callable[..., None], tuple[Any, ...]]] = []  # of each launch, with their arguments
        self.uses: dict[object, bool] = {}  # their stores and ghosts, and whether some launch writes them

    def finish(self) -> None:
        if rests := self.rests:
            self.rests, self.uses = [], {}
            for rest, arguments in rests:
                rest(*arguments)
