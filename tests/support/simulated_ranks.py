"""Runs the real runtime on any number of ranks in one process: a thread for each, of which one runs at a time."""

import threading
from collections import defaultdict, deque
from functools import partial
from itertools import count

import numpy as np

from krn.runtime.process import LOCK
from krn.runtime.ranks.communicator import Communicator


class Stuck(BaseException):
    """All ranks wait, or another has failed."""


def _bytes(data):
    return np.frombuffer(data, np.uint8)


class Request:
    def __init__(self, comm, finish):
        self.comm, self.finish, self.is_done = comm, finish, False

    def Test(self):
        self.comm.progress()
        self.is_done = self.is_done or self.finish()
        return self.is_done

    def Testall(self, requests):
        while not all([request.Test() for request in requests]):  # noqa: C419  (each must get its turn)
            self.comm.job.let_others_run(self.comm.rank)
        self.comm.job.idle_turns = 0
        return True


class Persistent(Request):
    def __init__(self, comm, post):
        self.comm, self.post = comm, post

    def Startall(self, requests):
        for request in requests:
            request.finish, request.is_done = request.post().finish, False

    def Free(self):
        self.post = None


class Comm:
    """The part of mpi4py's interface that a communicator uses. As in MPI, a send is read only when it is received."""

    def __init__(self, job, rank):
        self.job, self.rank, self.collectives = job, rank, count()
        self.posted = defaultdict(deque)

    def Get_rank(self):
        return self.rank

    def Get_size(self):
        return self.job.size

    def Isend(self, data, peer, tag):
        letter = [data]
        self.job.mail[self.rank, peer, tag].append(letter)
        self.job.sent.append((self.rank, peer, data.size))
        self.job.idle_turns = 0
        return Request(self, lambda: not letter)

    def Irecv(self, data, peer, tag):
        self.posted[peer, tag].append(box := [data])
        return Request(self, lambda: not box)

    def progress(self):
        """As in MPI, any test serves all receives, in the order of their posting."""
        for (peer, tag), posted in self.posted.items():
            while posted and (letters := self.job.mail[peer, self.rank, tag]):
                sent, target = letters.popleft().pop(), posted.popleft().pop()
                assert sent.size == target.size
                target[:] = sent
                self.job.idle_turns = 0

    def Send_init(self, *arguments):
        return Persistent(self, partial(self.Isend, *arguments))

    def Recv_init(self, *arguments):
        return Persistent(self, partial(self.Irecv, *arguments))

    def _gather(self, mine, joined, combine=np.concatenate):
        parts = self.job.gathers[next(self.collectives)]
        parts[self.rank] = _bytes(mine).copy()
        self.job.idle_turns = 0

        def finish():
            if len(parts) == self.job.size and joined is not None:
                _bytes(joined)[:] = _bytes(combine([parts[rank] for rank in sorted(parts)]))
            return len(parts) == self.job.size

        return Request(self, finish)

    Iallgather = _gather

    def Iallgatherv(self, mine, target):
        return self._gather(mine, target[0])

    def Igatherv(self, mine, target, root):
        return self._gather(mine, target and target[0])

    def Iallreduce(self, mine, summed):
        return self._gather(mine, summed, lambda parts: sum(part.view(mine.dtype) for part in parts))

    def Ialltoall(self, sent, received):
        return self._gather(sent, received, lambda parts: np.stack(parts).view(sent.dtype)[:, self.rank].copy())


class SimulatedCommunicator(Communicator):
    def _end_soon(self):
        pass


class Job:
    def __init__(self, size):
        self.size, self.idle_turns, self.failure = size, 0, None
        self.mail, self.gathers = defaultdict(deque), defaultdict(dict)
        self.sent = []  # the source, target and size of each message
        self._turns = [threading.Semaphore(0) for _ in range(size)]
        self._running = list(range(size))

    def _wake_after(self, rank):
        if self._running:
            self._turns[next((other for other in self._running if other > rank), self._running[0])].release()

    def let_others_run(self, rank):
        self.idle_turns += 1
        if self.failure or self.idle_turns > 2 * self.size:
            raise Stuck(f"rank {rank} waits for ever")
        with LOCK:  # each real rank has a lock of its own
            held = LOCK._release_save()
            self._wake_after(rank)
            self._turns[rank].acquire()
            LOCK._acquire_restore(held)

    def run(self, program):
        """Each rank's result of `program(communicator)`. The communicator goes where krn takes a `comm`."""
        results = [None] * self.size

        def main(rank):
            self._turns[rank].acquire()
            try:
                results[rank] = program(SimulatedCommunicator(Comm(self, rank)))
            except BaseException as error:
                self.failure = self.failure or error
            self._running.remove(rank)
            self._wake_after(rank)

        threads = [threading.Thread(target=main, args=[rank], daemon=True) for rank in range(self.size)]
        for thread in threads:
            thread.start()
        self._turns[0].release()
        for thread in threads:
            thread.join()
        if self.failure:
            raise self.failure
        assert not any(self.mail.values()), "a message was never received"
        return results


def simulate(ranks, program):
    return Job(ranks).run(program)
