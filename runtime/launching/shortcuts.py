"""Repeats a launch with as little Python as can be."""

from collections.abc import Callable
from typing import Any

Shortcut = Callable[[tuple[Any, ...], dict[str, Any]], Any]
MISS = object()


def make_shortcut(*_: Any) -> Shortcut | None:
    return None
