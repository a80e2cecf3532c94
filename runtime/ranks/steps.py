"""Steps that each rank takes by itself, such as opening a file, and that must fail on all ranks or on none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from krn.runtime.arrays.values import MismatchError
from krn.runtime.errors import UsageError
from krn.runtime.ranks.communicator import Communicator

_EXPECTED = (OSError, ValueError, MismatchError)
_ANY_TEXT = ("utf-8", "surrogatepass")


def together(communicator: Communicator, subject: str, step: Callable[[], str | None]) -> list[str]:
    """Each rank's result."""
    outcome = outcome_of(step).encode(*_ANY_TEXT)
    return results_of(subject, [own.decode(*_ANY_TEXT) for own in communicator.share(outcome)])


def outcome_of(step: Callable[[], str | None], caught: Any = _EXPECTED) -> str:
    try:
        return f"+{step() or ''}"
    except caught as error:
        return f"-{getattr(error, 'strerror', None) or str(error) or type(error).__name__}"


def results_of(subject: str, outcomes: list[str]) -> list[str]:
    """Raises the failure of the lowest rank that had one."""
    for rank, own in enumerate(outcomes):
        if own.startswith("-"):
            raise UsageError(f"{subject}: {own[1:]}{f' (on rank {rank})' if len(outcomes) > 1 else ''}")
    return [own[1:] for own in outcomes]
