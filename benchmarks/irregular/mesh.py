"""The finite volume sample's two kernels, beside themselves on one rank."""

import numpy as np

import krn
from benchmarks.harness.process import ROOT
from benchmarks.irregular.work import Work, bytes_of, count_ghosts, owned, require, sample

STEPS = 20


def with_krn(comm, small):
    source, mod = sample("finite_volumes"), krn.load(ROOT / "samples/finite_volumes/finite_volumes.krn")
    cells, faces, centres = comm.bcast(source["channel"](mod, 16 if small else 160) if comm.rank == 0 else None)
    before, dt = source["behind_a_dam"](centres), 0.1 * cells["radius"].min()
    buffers = *map(krn.buffer, (cells, faces, before)), krn.zeros((len(faces), 3), "f64")
    shared_cells, shared_faces, state, flux = buffers

    def run():
        for _ in range(STEPS):
            mod.fluxes(shared_faces, state, flux)
            mod.update(shared_cells, flux, state, dt)

    run()
    push = source["GRAVITY"] / 2 * (source["DEEP"] ** 2 - source["SHALLOW"] ** 2) * source["WIDTH"]
    gained = cells["area"] @ (state.numpy() - before)
    require(np.allclose(gained[:2], [0, push * STEPS * dt], atol=1e-9), "mass or momentum is not conserved")

    received, held = bytes_of(run)
    my_cells, my_faces = owned(state)[:, 0], owned(flux)[:, 0]
    beside = np.concatenate([faces["left"][my_faces], faces["right"][my_faces]])
    ghosts = count_ghosts(beside[beside >= 0], my_cells) + count_ghosts(cells["faces"][my_cells], my_faces)
    share = sum(own.nbytes for own in buffers) / comm.size
    return Work(run, STEPS, (received / max(24 * STEPS * ghosts, 1), held / (share + 24 * ghosts)))
