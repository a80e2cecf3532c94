"""The same kernel on each rank's own NumPy rows, with a halo exchange written in mpi4py."""

from functools import partial

from mpi4py import MPI

from benchmarks.ranks.job import SPEAKS, C, initial, listen, prepare_with, start, wave

__all__ = ["SPEAKS", "listen", "prepare", "start"]


def simulation(comm, shape, rows):
    above, below = comm.rank > 0, comm.rank < comm.size - 1
    u = initial(rows.start - above, rows.stop + below, shape[1])
    up = u.copy()
    step = wave()

    def exchange(state):
        requests = []
        if above:
            requests += [comm.Recv_init(state[0], comm.rank - 1), comm.Send_init(state[1], comm.rank - 1)]
        if below:
            requests += [comm.Recv_init(state[-1], comm.rank + 1), comm.Send_init(state[-2], comm.rank + 1)]
        return requests

    turns = [(exchange(u), u, up), (exchange(up), up, u)]

    def advance(steps):
        for requests, now, other in turns * (steps // 2):
            MPI.Prequest.Startall(requests)
            MPI.Request.Waitall(requests)
            step(now, other, C)

    return advance, lambda: None, lambda: [(rows.start, 0, u[int(above) :])]


prepare = partial(prepare_with, simulation)
