"""The teams of this process. MPI starts only under a launcher, and only when it is needed."""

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
from krn.runtime.process import LOCK, at_exit, refuse_while_recording, watch_exit
from krn.runtime.ranks import ending
from krn.runtime.ranks.stalls import reporting_stall
from krn.runtime.ranks.team import THE_END, Team

SOLO = Team()  # of launches that are local to the process, and of everything when there is one rank
_LAST_WAIT_SECONDS = 5.0  # how long a rank that exits with an error waits for the others to do the same
_PROCESS = os.getpid()
_teams: list[Team] = []
# The program has freed their communicators. Ranks drop their buffers at different times, so these are settled apart.
_orphans: list[Team] = []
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
            _add_team(MPI.COMM_WORLD, MPI)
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


def team_of(comm: Any = None) -> Team:
    """The team of a communicator, by default that of `configure` or else the world. The first call is collective."""
    if isinstance(comm, Team):
        return comm
    if comm is not None:
        _validate(comm)
    comm = _comm_in_force(comm)
    if comm is None or comm.Get_size() == 1:
        return SOLO
    # The team hangs on the communicator, since MPI gives the handle of a freed one to the next.
    team: Team | None = comm.Get_attr(_team_key())
    if team is None:
        world = [team for team in _teams if comm == team.user_comm == _mpi().COMM_WORLD]
        team = world[0] if world else _add_team(comm, _mpi())
        comm.Set_attr(_team_key(), team)
    return team


def _add_team(comm: Any, mpi: Any) -> Team:
    _close_unused()
    with reporting_stall():
        own = comm.Dup()
        serial = own.bcast(int.from_bytes(os.urandom(8)))
        if comm == mpi.COMM_WORLD and not all(own.allgather(launched().told_local_size)):
            node = own.Split_type(mpi.COMM_TYPE_SHARED)
            learn(told_local_rank=node.Get_rank(), told_local_size=node.Get_size())
            node.Free()
    _teams.append(Team(own, comm, serial))
    return _teams[-1]


def _orphan(comm: Any, key: int, team: Team) -> None:
    """MPI calls this while it frees the program's communicator."""
    global _has_freed
    if team in _teams:
        _has_freed = True
        _teams.remove(team)
        _orphans.append(team)


def _close_unused() -> None:
    for team in [team for team in _orphans if not team.users]:
        _orphans.remove(team)
        try:
            team.watch.adopt(everyone=True)
            team.settle(together=False)
        except KernelFault as fault:
            _faults_of_closed.append(fault)
        team.close()


@cache
def _team_key() -> int:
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
        teams = [team for team in _teams if team.calls > team.settled_at]
        default = _comm_in_force()
        teams += [team for team in _teams if team.calls and team.user_comm == default]
        if not any(team.calls for team in _teams) and not _has_freed:
            teams.append(team_of())
        for team in (*filter(teams.__contains__, _teams), SOLO):
            team.note("krn.sync()")
            team.watch.wait()
            team.watch.adopt()
            team.settle()
        for team in list(_orphans):
            team.watch.wait()
            team.watch.adopt()
            team.settle(together=False)
        if _faults_of_closed:
            raise _faults_of_closed.pop(0)


@at_exit
def _finish() -> None:
    if os.getpid() != _PROCESS:
        return
    teams, _teams[:] = list(_teams), []
    status = ending.exit_status()
    if status and _is_started() and not any(team.size == launched().size for team in teams) and launched().size > 1:
        ending.abort(f"sys.exit({status})", status)  # the others have no way to learn of it
    orphans, _orphans[:] = list(_orphans), []
    while _faults_of_closed:
        _fail_for(_faults_of_closed.pop(0), is_shown=True)
    for team in (*teams, *orphans, SOLO):
        if status:
            team.deadline = time.monotonic() + _LAST_WAIT_SECONDS, partial(ending.abort, f"sys.exit({status})", status)
        try:
            team.note(THE_END)
            team.watch.adopt(everyone=True)
            team.settle(together=team not in orphans)
        except KernelFault as fault:
            _fail_for(fault, is_shown=team.rank == 0 or team in orphans)
        except KrnError as error:
            cause = f"{f'sys.exit({status}); ' if status else ''}{type(error).__name__}: {error}"
            if team is not SOLO:
                ending.abort(cause, status or 1)
            print(f"krn: {cause}", file=sys.stderr)
            ending.fail_at_exit()
    if tracing.TRACE_FILE is not None and (teams or tracing.events):
        _write_trace(teams)
    for team in (*teams, *orphans):
        team.received_statuses()  # MPI complains of messages that nobody took


def _fail_for(fault: KernelFault, is_shown: bool) -> None:
    if is_shown:
        print(f"krn: a fault was still pending at exit\nKernelFault: {fault}", file=sys.stderr)
    ending.fail_at_exit()


def _write_trace(teams: list[Team]) -> None:
    """One file from the world's first rank. Ranks that never met as the world each write their own."""
    assert tracing.TRACE_FILE is not None
    path, job = tracing.TRACE_FILE, launched()
    world = next((team for team in teams if team.size == job.size), None)
    if world is None:
        own = path if job.rank == 0 else path.with_suffix(f".{job.rank}{path.suffix}")
        tracing.write_trace(own, {job.rank: tracing.events})
    else:
        gathered = world.share(json.dumps(tracing.events).encode())
        if world.rank == 0:
            tracing.write_trace(path, dict(enumerate(map(json.loads, gathered))))
    tracing.events.clear()
