"""Says where a rank waits for long. The others may sit in the program's own MPI calls, where krn cannot ask them."""

from __future__ import annotations

import linecache
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from krn.runtime.launcher import launched

STALL_SECONDS = 30.0


def _notice(label: str | None) -> str:
    """Without a label, the call has the name of the outermost of krn's functions."""
    frame, function = sys._getframe(), ""
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("krn", "contextlib"):
        frame, function = frame.f_back, frame.f_code.co_qualname
    file, line = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(file, line).strip()
    return (
        f"krn: rank {launched().rank} has waited {STALL_SECONDS:g} s in {label or f'{function}(...)'}, "
        f"at {file}:{line}{f': {source}' if source else ''}\n"
        "  the call is collective, and some rank has not made it; that one may be busy, or in an MPI call of its own\n"
    )


def _show(notice: str) -> None:
    with suppress(OSError, ValueError):
        print(notice, end="", file=sys.stderr, flush=True)


def report_stall(label: str) -> None:
    _show(_notice(label))


@contextmanager
def reporting_stall() -> Iterator[None]:
    """Around MPI calls that block."""
    timer = threading.Timer(STALL_SECONDS, _show, [_notice(None)])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
