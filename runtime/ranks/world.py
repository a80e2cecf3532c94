"""The communicators of this process. MPI starts only under a launcher, and only when it is needed."""

from __future__ import annotations

import json
import os
import sys
import time
from functools import cache, partial
from typing import Any

from krn.backends.errors import BackendError
from krn.dsl.errors import KrnError
from krn.runtime import tracing
from krn.runtime.errors import UsageError
from krn.runtime.faults.fault import KernelFault
from krn.runtime.launcher import launched, learn
from krn.runtime.process import LOCK, at_exit, fail_at_exit, refuse_while_recording, watch_exit
from krn.runtime.ranks import background, ending
from krn.runtime.ranks.communicator import THE_END, Communicator
from krn.runtime.ranks.stalls import reporting_stall

SOLO = Communicator()  # of launches that are local to the process, and of everything when there is one rank
_LAST_WAIT_SECONDS = 5.0  # how long a rank that exits with an error waits for the others to do the same
_PROCESS = os.getpid()
_communicators: list[Communicator] = []
# The program has freed their communicators. Ranks drop their buffers at different times, so these are settled apart.
_orphans: list[Communicator] = []
_faults_of_closed: list[KernelFault] = []
_has_freed = False
_default: list[Any] = [None]


@cache
def _mpi() -> Any:
    """mpi4py's MPI module, started."""
    job, was_started = launched(), "mpi4py.MPI" in sys.modules
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise BackendError(
            f"a launcher of {job.launcher} started this process as rank {job.rank}, but mpi4py does not load "
            f"({error}); install it with `pip install 'krn[mpi]'`, and an MPI library such as `pip install mpich`"
        ) from error
    if not MPI.Is_initialized():
        MPI.Init_thread()
    if job.size > 1 and MPI.COMM_WORLD.Get_size() == 1:
        library = " ".join(MPI.Get_library_version().splitlines()[0].split()).strip("\0")
        raise BackendError(
            f"a launcher of {job.launcher} started {job.told_size or 'several'} processes, but each is alone in its "
            f"world, because mpi4py uses another MPI ({library}); start the job with the mpiexec that belongs to that "
            "library"
        )
    learn(rank=MPI.COMM_WORLD.Get_rank(), told_size=MPI.COMM_WORLD.Get_size())
    if MPI.COMM_WORLD.Get_size() > 1:
        ending.end_job_on_errors()
        # MPI deletes this attribute first when it is finalised, which a program may do before Python exits.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: _finish()), None)
        if not was_started:  # then all ranks are here, and a rank that exits at once must find the others
            _add_communicator(MPI.COMM_WORLD, MPI)
    watch_exit()
    return MPI


def _comm_in_force(comm: Any = None) -> Any:
    if comm is None:
        comm = _default[0]
    if comm is None and (launched().may_have_peers or _is_started()):
        return _mpi().COMM_WORLD
    return comm


def _is_started() -> bool:
    module = sys.modules.get("mpi4py.MPI")
    return module is not None and module.Is_initialized() and not module.Is_finalized()


def _validate(comm: Any) -> None:
    module = sys.modules.get("mpi4py.MPI")
    if module is None or not isinstance(comm, module.Intracomm) or comm == module.COMM_NULL:
        raise UsageError(f"comm must be an mpi4py intracommunicator that holds this rank, not {comm!r}")


def set_default_comm(comm: Any) -> None:
    if comm is not None:
        _validate(comm)
    _default[0] = comm


def communicator_of(comm: Any = None) -> Communicator:
    """krn's side of an MPI communicator, by default `configure`'s or else the world. The first call is collective."""
    if isinstance(comm, Communicator):
        return comm
    if comm is not None:
        _validate(comm)
    comm = _comm_in_force(comm)
    if comm is None or comm.Get_size() == 1:
        return SOLO
    # Ours hangs on MPI's communicator, since MPI gives the handle of a freed one to the next.
    communicator: Communicator | None = comm.Get_attr(_communicator_key())
    if communicator is None:
        world = [communicator for communicator in _communicators if comm == communicator.user_comm == _mpi().COMM_WORLD]
        communicator = world[0] if world else _add_communicator(comm, _mpi())
        comm.Set_attr(_communicator_key(), communicator)
    return communicator


def _add_communicator(comm: Any, mpi: Any) -> Communicator:
    _close_unused()
    with reporting_stall():
        own = comm.Dup()
        serial = own.bcast(int.from_bytes(os.urandom(8)))
        if comm == mpi.COMM_WORLD and not all(own.allgather(launched().told_local_size)):
            node = own.Split_type(mpi.COMM_TYPE_SHARED)
            learn(told_local_rank=node.Get_rank(), told_local_size=node.Get_size())
            node.Free()
    _communicators.append(Communicator(own, comm, serial))
    return _communicators[-1]


def _orphan(comm: Any, key: int, communicator: Communicator) -> None:
    """MPI calls this while it frees the program's communicator."""
    global _has_freed
    if communicator in _communicators:
        _has_freed = True
        _communicators.remove(communicator)
        _orphans.append(communicator)


def _close_unused() -> None:
    for communicator in [communicator for communicator in _orphans if not communicator.users]:
        _orphans.remove(communicator)
        try:
            communicator.watch.adopt(everyone=True)
            communicator.settle(together=False)
        except KernelFault as fault:
            _faults_of_closed.append(fault)
        communicator.close()


@cache
def _communicator_key() -> int:
    key: int = _mpi().Comm.Create_keyval(delete_fn=_orphan)
    return key


def rank() -> int:
    """This process's rank in the communicator of `configure`, or else in the world."""
    comm = _comm_in_force()
    return 0 if comm is None else int(comm.Get_rank())


def size() -> int:
    comm = _comm_in_force()
    return 1 if comm is None else int(comm.Get_size())


def sync() -> None:
    """Wait for all launches, and raise a pending fault.

    Collective over the default communicator, and over each other one that has had a call since it was last read from.
    """
    with LOCK:
        refuse_while_recording("krn.sync()")
        communicators = [
            communicator for communicator in _communicators if communicator.calls > communicator.settled_at
        ]
        default = _comm_in_force()
        communicators += [
            communicator for communicator in _communicators if communicator.calls and communicator.user_comm == default
        ]
        if not any(communicator.calls for communicator in _communicators) and not _has_freed:
            communicators.append(communicator_of())
        for communicator in (*filter(communicators.__contains__, _communicators), SOLO):
            communicator.note("krn.sync()")
            communicator.watch.wait()
            communicator.watch.adopt()
            communicator.settle()
        for communicator in list(_orphans):
            communicator.watch.wait()
            communicator.watch.adopt()
            communicator.settle(together=False)
        if _faults_of_closed:
            raise _faults_of_closed.pop(0)


@at_exit
def _finish() -> None:
    if os.getpid() != _PROCESS:
        return
    background.wait_for_all()  # while MPI still runs
    communicators, _communicators[:] = list(_communicators), []
    status = ending.exit_status()
    if (
        status
        and _is_started()
        and not any(communicator.size == launched().size for communicator in communicators)
        and launched().size > 1
    ):
        ending.abort(f"sys.exit({status})", status)  # the others have no way to learn of it
    orphans, _orphans[:] = list(_orphans), []
    while _faults_of_closed:
        _fail_for(_faults_of_closed.pop(0), is_shown=True)
    for communicator in (*communicators, *orphans, SOLO):
        if status:
            communicator.deadline = (
                time.monotonic() + _LAST_WAIT_SECONDS,
                partial(ending.abort, f"sys.exit({status})", status),
            )
        try:
            communicator.note(THE_END)
            communicator.watch.adopt(everyone=True)
            communicator.settle(together=communicator not in orphans)
        except KernelFault as fault:
            _fail_for(fault, is_shown=communicator.rank == 0 or communicator in orphans)
        except KrnError as error:
            cause = f"{f'sys.exit({status}); ' if status else ''}{type(error).__name__}: {error}"
            if communicator is not SOLO:
                ending.abort(cause, status or 1)
            print(f"krn: {cause}", file=sys.stderr)
            fail_at_exit()
    if tracing.TRACE_FILE is not None and (communicators or tracing.events):
        _write_trace(communicators)
    for communicator in (*communicators, *orphans):
        communicator.received_statuses()  # MPI complains of messages that nobody took


def _fail_for(fault: KernelFault, is_shown: bool) -> None:
    if is_shown:
        print(f"krn: a fault was still pending at exit\nKernelFault: {fault}", file=sys.stderr)
    fail_at_exit()


def _write_trace(communicators: list[Communicator]) -> None:
    """One file from the world's first rank. Ranks that never met as the world each write their own."""
    assert tracing.TRACE_FILE is not None
    path, job = tracing.TRACE_FILE, launched()
    world = next((communicator for communicator in communicators if communicator.size == job.size), None)
    if world is None:
        own = path if job.rank == 0 else path.with_suffix(f".{job.rank}{path.suffix}")
        tracing.write_trace(own, {job.rank: tracing.events})
    else:
        gathered = world.share(json.dumps(tracing.events).encode())
        if world.rank == 0:
            tracing.write_trace(path, dict(enumerate(map(json.loads, gathered))))
    tracing.events.clear()
