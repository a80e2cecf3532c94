"""The state of a program that Python runs, and where its work goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from krn.compiler.program import host
from krn.runtime.programs.linking import Link, Variables
from krn.runtime.programs.memories import Memory

_UNSETTLED_TURNS = 4096
# Told now and then how many turns an outermost loop has made, and of how many, if that is known.
PROGRESS: ContextVar[Callable[[int, int | None], None] | None] = ContextVar("progress", default=None)


class Cycle(NamedTuple):
    """Turns of a loop, after which the same work comes again."""

    make: Callable[[], None]
    turns: int
    launches: int


class Queue:
    """Takes a program's work. This one does it at once."""

    def __init__(self, settle: Callable[[], None] = lambda: None) -> None:
        """`settle` waits, and raises a pending fault."""
        self._settle, self._turns = settle, 0

    def launch(self, link: Link | None, arguments: tuple[Any, ...], where: Any) -> None:
        site, values, integers, operands = arguments
        site.launch(values, integers, operands, (), where)

    def fill(self, memory: Memory[Any], name: str, shape: tuple[int, ...], pattern: bytes) -> None:
        memory.fill(name, shape, pattern)

    def fetch(self, memory: Memory[Any], cell: str) -> int:
        self.flush()
        return memory.fetch(cell)

    def turn(self, count: int = 1) -> None:
        """A loop has made so many. A fault ends even a long one soon."""
        self._turns += count
        if self._turns >= _UNSETTLED_TURNS:
            self._turns = 0
            self.flush()
            self._settle()

    def repeat(self, cycle: Cycle, times: int) -> Iterator[int]:
        """May make the first of so many cycles, and tells now and then how many it has made."""
        return iter(())

    def flush(self) -> None:
        """All work so far must go to the device."""


@dataclass(slots=True)
class Frame:
    variables: Variables
    memory: Memory[Any]
    queue: Queue
    fail: Callable[[host.Guard, Variables], None]
    constant: dict[Link, tuple[Any, ...]] = field(default_factory=dict)  # the arguments of launches that never change


Step: TypeAlias = Callable[[Frame], str | None]  # gives the kind of a jump that is under way
