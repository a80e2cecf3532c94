"""A rank's latest collective calls, and how two ranks' calls are compared."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

# The running hash after a call, and its description: text, or a function and what to give it.
Call: TypeAlias = tuple[int, str | Callable[[Any], str], Any]
REMEMBERED_CALLS = 256


@dataclass(frozen=True)
class Status:
    rank: int
    count: int  # of all its calls
    calls: list[tuple[int, str]]  # the last of them, each with the running hash
    where: str  # the line of Python that it waits in
    communicator: int  # its serial number

    @staticmethod
    def of(rank: int, count: int, history: deque[Call], where: str, communicator: int) -> Status:
        calls = [(digest, label if isinstance(label, str) else label(detail)) for digest, label, detail in history]
        return Status(rank, count, calls, where, communicator)

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def decode(data: bytes) -> Status:
        return Status(**json.loads(data))

    def call(self, number: int) -> tuple[int, str]:
        return self.calls[number - self.count - 1]

    @property
    def oldest(self) -> int:
        return self.count - len(self.calls) + 1


def first_difference(one: Status, other: Status) -> str | None:
    """None if they agree as far as both remember and both have come."""
    first, second = sorted((one, other), key=lambda status: status.rank)
    oldest = max(first.oldest, second.oldest)
    for number in range(oldest, min(first.count, second.count) + 1):
        if first.call(number)[0] != second.call(number)[0]:
            texts = [status.call(number)[1] for status in (first, second)]
            when = "at" if number > oldest or number == 1 else "at or before"
            lines = [f"ranks made different collective calls, {when} call {number}:"]
            lines += [f"  rank {status.rank}: {text}" for status, text in zip((first, second), texts, strict=True)]
            if texts[0] == texts[1] and when == "at":
                lines.append("  the calls look alike, so their data or their kernels' sources differ")
                lines.append("  all ranks must pass the same values; krn.from_parts takes each rank's own")
            return "\n".join(lines + positions(first, second))
    return None


def positions(*statuses: Status) -> list[str]:
    return [
        f"rank {status.rank} is at call {status.count}, {status.call(status.count)[1]}"
        + (f", in {status.where}" if status.where else "")
        for status in statuses
    ]
