"""Steps that each rank takes by itself, such as opening a file, and that must fail on all ranks or on none."""

from __future__ import annotations

import os
from collections.abc import Callable

from krn.runtime.arrays.values import MismatchError
from krn.runtime.errors import UsageError
from krn.runtime.ranks.communicator import Communicator


def together(communicator: Communicator, subject: str, step: Callable[[], str | None]) -> list[str]:
    """Each rank's result."""
    try:
        outcome = f"+{step() or ''}"
    except (OSError, ValueError, MismatchError) as error:
        outcome = f"-{getattr(error, 'strerror', None) or error}"
    outcomes = [os.fsdecode(own) for own in communicator.share(os.fsencode(outcome))]
    for rank, own in enumerate(outcomes):
        if own.startswith("-"):
            raise UsageError(f"{subject}: {own[1:]}{f' (on rank {rank})' if communicator.size > 1 else ''}")
    return [own[1:] for own in outcomes]
