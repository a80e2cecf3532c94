"""Conjugate gradients on a sparse matrix without windows, beside a ghost exchange by hand around the same kernels."""

from functools import partial

import numpy as np
from mpi4py import MPI

import krn
from benchmarks.irregular.work import SOURCE, Work, bytes_of, count_ghosts, owned, require, rows_of

STEPS, ENTRIES = 40, 8  # in a row


def system(comm, small):
    """This rank's rows of a periodic 3-D Laplacian in which each 64th point has a far link, and a known solution."""
    bits = 4 if small else 7
    count, rows = 1 << 3 * bits, rows_of(comm, 1 << 3 * bits)
    i = np.arange(rows.start, rows.stop)
    far = np.where(i % 64, i, i ^ (i // 64 % 16) << 3 * bits - 4)
    near = [(i + sign * (1 << axis * bits)) % count for axis in range(3) for sign in (-1, 1)]
    columns = np.stack([i, *near, far], 1)
    values = np.where(np.arange(ENTRIES) == 0, 7.5, -1.0) * np.ones((len(i), 1))
    return count, rows, columns, values, (values * np.sin(columns)).sum(1)


def check(rows, x):
    require(np.allclose(x, np.sin(np.arange(rows.start, rows.stop)), atol=1e-4), "the solution is not the known one")


def with_krn(comm, small):
    count, rows, columns, values, b = system(comm, small)
    entries = slice(ENTRIES * rows.start, ENTRIES * rows.stop)
    matrix = [
        krn.buffer(np.arange(count + 1, dtype="i4") * ENTRIES),
        krn.from_parts(ENTRIES * count, (entries,), columns.astype("i4").ravel()),
        krn.from_parts(ENTRIES * count, (entries,), values.ravel()),
    ]
    vectors = [krn.from_parts(count, (rows,), b), *(krn.zeros(count, "f64") for _ in range(4))]
    run = partial(krn.load(SOURCE).solve, *matrix, *vectors, STEPS)
    run()
    check(rows, vectors[1].numpy()[rows])

    received, held = bytes_of(run)
    ghosts = count_ghosts(columns, owned(vectors[1]))
    share = sum(own.nbytes for own in (*matrix, *vectors)) / comm.size
    return Work(run, STEPS, (received / max(8 * STEPS * ghosts, 1), held / (share + 8 * ghosts)))


def by_hand(comm, small):
    count, rows, columns, values, b = system(comm, small)
    own, mod = len(b), krn.load(SOURCE)
    is_ghost = (columns < rows.start) | (columns >= rows.stop)
    ghosts, places = np.unique(columns[is_ghost], return_inverse=True)
    columns = columns - rows.start
    columns[is_ghost] = own + places
    matrix = np.arange(own + 1, dtype="i4") * ENTRIES, columns.astype("i4").ravel(), values.ravel()
    x, r, q, extended = np.zeros(own), np.zeros(own), np.zeros(own), np.zeros(own + len(ghosts))
    p = extended[:own]

    cuts = np.searchsorted(ghosts, [count * rank // comm.size for rank in range(1, comm.size)])
    asked = comm.alltoall(np.split(ghosts, cuts))
    sent = np.concatenate(asked) - rows.start
    packed = np.empty(len(sent))
    outgoing, incoming = np.split(packed, np.cumsum([len(own) for own in asked])[:-1]), np.split(extended[own:], cuts)
    requests = [comm.Recv_init(part, peer) for peer, part in enumerate(incoming) if part.size]
    requests += [comm.Send_init(part, peer) for peer, part in enumerate(outgoing) if part.size]
    scalar = np.zeros(1)

    def total(part):
        scalar[0] = part
        comm.Allreduce(MPI.IN_PLACE, scalar)
        return float(scalar[0])

    def run():
        mod.begin(b, x, r, p)
        rr = total(mod.inner(r, r))
        for _ in range(STEPS):
            p.take(sent, out=packed, mode="clip")  # the default mode would copy once more
            MPI.Prequest.Startall(requests)
            MPI.Request.Waitall(requests)
            mod.multiply(*matrix, extended, q)
            new = total(mod.descend(rr / total(mod.inner(p, q)), p, q, x, r))
            mod.turn(new / rr, r, p)
            rr = new

    run()
    check(rows, x)
    return Work(run, STEPS, wait=lambda: None)
