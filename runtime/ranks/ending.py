"""How a process ends: no fault is lost, and no other rank is left waiting."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress
from types import TracebackType
from typing import NoReturn

from krn.runtime.launcher import launched
from krn.runtime.ranks import background

_WRITES_SECONDS = 60.0  # for files that are still being written, such as the last checkpoint
_last_exit: SystemExit | None = None


def abort(reason: str | None, status: int = 1) -> NoReturn:
    """End every rank of the job."""
    from mpi4py import MPI

    with suppress(OSError, ValueError):
        if reason:
            print(f"krn: rank {launched().rank} ends the job: {reason}", file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    background.wait_for_all(_WRITES_SECONDS)
    time.sleep(0.3)  # launchers drop the output that they have not yet passed on
    if not MPI.Is_finalized():
        MPI.COMM_WORLD.Abort(status)
    os._exit(status)


def end_job_on_errors() -> None:
    """An uncaught exception ends all ranks, and the status given to `sys.exit` is kept for `exit_status`."""
    show, leave = sys.excepthook, sys.exit

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            show(kind, error, traceback)
        finally:
            abort(f"uncaught {kind.__name__}")

    def exit_(status: str | int | None = None, /) -> NoReturn:
        global _last_exit
        try:
            leave(status)
        except SystemExit as error:
            _last_exit = error
            raise

    sys.excepthook, sys.exit = excepthook, exit_


def exit_status() -> int:
    """That of the `sys.exit` which is ending the process, or 0. One that was caught has stopped short of the top."""
    traceback = None if _last_exit is None else _last_exit.__traceback__
    if _last_exit is None or traceback is None or traceback.tb_frame.f_back is not None:
        return 0
    if traceback.tb_frame.f_lasti != traceback.tb_lasti:
        return 0
    code = _last_exit.code
    return code if isinstance(code, int) else int(code is not None)
