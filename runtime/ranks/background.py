"""The thread that writes files while launches run, in the order of the calls.

It touches no buffer and no device: a job has a snapshot in host memory. The ranks' threads agree on each outcome by
messages with a tag of their own, so a future needs nothing of any main thread, and each rank may ask it at any time.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from krn.runtime.errors import UsageError
from krn.runtime.launcher import launched
from krn.runtime.process import at_exit, fail_at_exit, watch_exit
from krn.runtime.ranks.communicator import BACKGROUND_TAG, Communicator
from krn.runtime.ranks.steps import outcome_of, results_of

QUEUED_BYTES = 1 << 28  # of snapshots, or twice the latest if that is more
_QUEUED_JOBS = 64  # each has files open
_LONGEST_NAP = 0.005  # seconds between looks at a message


class Writing(Future[None]):
    """The future of a write. It cannot be cancelled, and it knows whether anyone has asked for its failure."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._process = os.getpid()
        self._failure: BaseException | None = None

    def end(self, failure: BaseException | None) -> None:
        if failure is None:
            self.set_result(None)
            return
        self._failure = failure
        _unasked[failure] = False
        self.set_exception(failure)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if os.getpid() != self._process and not self.done():
            raise UsageError("the write began before a fork, so only the parent process can wait for it")
        if (failure := super().exception(timeout)) is not None:
            _unasked.pop(failure, None)
        return failure

    def result(self, timeout: float | None = None) -> None:
        if (failure := self.exception(timeout)) is not None:
            raise failure

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Nobody can ask any more, and the exit may be hours away."""
        if self._failure is not None and not is_finalizing():
            _show(self._failure)


@dataclass(eq=False)
class _Job:
    target: str
    size: int
    run: Callable[[], None]
    future: Writing


_jobs: deque[_Job] = deque()  # the first is running
_changed = threading.Condition()
_worker: threading.Thread | None = None
_unasked: dict[BaseException, bool] = {}  # failures, and whether each has been shown


def _forget_in_child() -> None:
    global _changed, _worker
    _changed, _worker = threading.Condition(), None
    _jobs.clear()
    _unasked.clear()


os.register_at_fork(after_in_child=_forget_in_child)


def _wait_until(condition: Callable[[], bool], timeout: float | None = None) -> None:
    if threading.current_thread() is not _worker:  # a future's callback cannot wait for its own thread
        with _changed:
            _changed.wait_for(condition, timeout)


def wait_for(path: Path) -> None:
    """Until the writes to this file have ended. Wait before taking the runtime's lock, which a callback may need."""
    target = os.path.realpath(path)
    _wait_until(lambda: all(job.target != target for job in _jobs))


def wait_for_turn(path: Path, size: int, wait: bool) -> None:
    """Before a write, of which this rank has about `size` bytes."""
    if wait:
        wait_for(path)
    else:
        room = max(QUEUED_BYTES - size, size + size // 8)
        _wait_until(lambda: len(_jobs) < _QUEUED_JOBS and sum(job.size for job in _jobs) <= room)


def wait_for_all(timeout: float | None = None) -> None:
    _wait_until(lambda: _worker is None, timeout)


def is_possible(communicator: Communicator) -> bool:
    """Whether MPI lets a second thread send messages, on all ranks. Collective."""
    if communicator.size == 1:
        return True
    mpi = sys.modules.get("mpi4py.MPI")
    is_allowed = mpi and isinstance(communicator.comm, mpi.Comm) and mpi.Query_thread() == mpi.THREAD_MULTIPLE
    return all(communicator.share(b"yes" if is_allowed else b""))


def ended(failure: str | None) -> Writing:
    """For a write that is over when its call returns."""
    future = Writing()
    future.end(None if failure is None else UsageError(failure))
    _see_to_exit()
    return future


def submit(communicator: Communicator, path: Path, size: int, run: Callable[[], None]) -> Writing:
    global _worker
    job = _Job(os.path.realpath(path), size, run, Writing())
    communicator.users.add(job)
    with _changed:
        _jobs.append(job)
        is_idle = _worker is None
        if is_idle:
            # Python waits for it at exit, as does a worker of `multiprocessing`, which runs no `atexit` function.
            _worker = threading.Thread(target=_work, name="krn writer", daemon=False)
            with suppress(RuntimeError):  # the process has begun to exit, or may have no more threads
                _worker.start()
                is_idle = False
    if is_idle:
        _work()
    _see_to_exit()
    return job.future


_watch_exit_once = cache(watch_exit)


def _see_to_exit() -> None:
    if threading.current_thread() is threading.main_thread() and not threading.main_thread().is_alive():
        finish()  # the caller is an `atexit` function, and ours may have run
    else:
        _watch_exit_once()


def _work() -> None:
    global _worker
    while True:
        with _changed:
            if not _jobs:
                _worker = None
                _changed.notify_all()
                return
        _run(_jobs[0])


def _run(job: _Job) -> None:
    failure = None
    try:
        job.run()
    except BaseException as error:
        failure = error.with_traceback(None)  # its frames would keep the future alive
    with suppress(BaseException):  # a callback's `sys.exit` must not end the thread
        job.future.end(failure)
    with _changed:
        _jobs.popleft()
        _changed.notify_all()


def commit(communicator: Communicator, subject: str, write: Callable[[], None], publish: Callable[[], None]) -> None:
    """In a job: each rank writes, and then the first publishes. All raise the same error, or none does."""
    comm, others, outcome = communicator.comm, range(1, communicator.size), outcome_of(write, Exception)
    if communicator.rank != 0:
        _send(comm, outcome, [0])
        outcomes = _receive(comm, 0)
    else:
        outcomes = [outcome, *(_receive(comm, rank) for rank in others)]
        with suppress(UsageError):
            results_of(subject, outcomes)
            outcomes[0] = outcome_of(publish, Exception)
        _send(comm, outcomes, others)
    results_of(subject, outcomes)


def _poll(is_ready: Callable[[], object]) -> None:
    """MPI's own waits would spin on a core that launches need."""
    nap = _LONGEST_NAP / 64
    while not is_ready():
        time.sleep(nap)
        nap = min(2 * nap, _LONGEST_NAP)


def _send(comm: Any, message: object, peers: list[int] | range) -> None:
    """Until each has it, since nothing else may drive MPI afterwards."""
    for request in [comm.issend(message, peer, BACKGROUND_TAG) for peer in peers]:
        _poll(request.Test)


def _receive(comm: Any, peer: int) -> Any:
    _poll(lambda: comm.iprobe(peer, BACKGROUND_TAG))
    return comm.recv(source=peer, tag=BACKGROUND_TAG)


def _show(failure: BaseException) -> None:
    if _unasked.get(failure) is False:
        _unasked[failure] = True
        rank = f"rank {launched().rank}: " if launched().size > 1 else ""
        with suppress(OSError, ValueError):
            sys.stderr.write(f"krn: {rank}a write failed, and nothing asked for its result(): {failure}\n")


@at_exit
def finish() -> None:
    """Completes the writes. A failure that nobody has asked for is shown, and makes the exit status 1."""
    wait_for_all()
    for failure in list(_unasked):
        _show(failure)
        fail_at_exit()
