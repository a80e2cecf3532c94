"""The log that KRN_LOG turns on, and the timeline that KRN_TRACE asks for."""

from __future__ import annotations

import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from krn.runtime.errors import UsageError
from krn.runtime.launcher import launched

TRACE_FILE = Path(name).absolute() if (name := os.environ.get("KRN_TRACE")) else None
_MOST_EVENTS = 1_000_000
_NOTHING = nullcontext(False)
events: list[dict[str, Any]] = []


@cache
def log() -> logging.Logger:
    logger = logging.getLogger("krn")
    if level := os.environ.get("KRN_LOG", "").strip():
        if level.upper() not in logging.getLevelNamesMapping():
            raise UsageError(f"KRN_LOG must be debug, info, warning or error, not {level!r}")
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(f"krn: rank {launched().rank}: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(level.upper())
        logger.propagate = False
    return logger


def span(category: str, name: str, **details: object) -> AbstractContextManager[bool]:
    """Puts a block on the timeline, and says whether there is one."""
    return _NOTHING if TRACE_FILE is None or len(events) >= _MOST_EVENTS else _span(category, name, details)


@contextmanager
def _span(category: str, name: str, details: dict[str, object]) -> Iterator[bool]:
    start = time.time_ns()  # the one clock that the ranks share
    try:
        yield True
    finally:
        event = {"ph": "X", "cat": category, "name": name, "ts": start / 1e3, "dur": (time.time_ns() - start) / 1e3}
        events.append(event | {"tid": threading.get_native_id(), "args": details})


def traced(category: str, name: str, function: Callable[..., None]) -> Callable[..., None]:
    """Puts each call on the timeline, and costs nothing if there is none."""

    def call(*arguments: Any) -> None:
        with span(category, name):
            function(*arguments)

    return function if TRACE_FILE is None else call


def write_trace(path: Path, events_by_rank: dict[int, list[dict[str, Any]]]) -> None:
    """In the Trace Event format, which Perfetto opens. Each rank is a process."""
    timeline: list[dict[str, Any]] = []
    for rank, own in events_by_rank.items():
        timeline.append({"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}})
        timeline += [event | {"pid": rank} for event in own]
    try:
        path.write_text(json.dumps({"traceEvents": timeline}), encoding="utf-8")
    except OSError as error:
        log().error("cannot write KRN_TRACE=%s: %s", path, error.strerror)
