"""The Lennard-Jones sample, with a sort for each ten steps, beside itself on one rank."""

import numpy as np
from scipy import ndimage

import krn
from benchmarks.irregular.work import Work, bytes_of, owned, require, sample


def with_krn(comm, small):
    source = sample("lennard_jones")
    atoms, steps = source["Atoms"](8 if small else 28), source["STEPS_PER_SORT"]

    def run():
        atoms.sort()
        atoms.advance()

    run()
    force, position = atoms.measure()[0].numpy(), atoms.position.numpy()
    chosen = np.linspace(0, len(position) - 1, 8, dtype=int)
    expected = source["forces_from_all_pairs"](position, atoms.cube["length"], chosen)
    require(np.allclose(force[chosen], expected, atol=1e-9), "the forces differ from those of all pairs")
    if comm.size == 1:
        return Work(run, steps)

    for _ in range(3):  # the sort compiles anew as more atoms come to change rank
        run()
    position = atoms.position.numpy()
    order, was_mine = np.argsort(atoms.mod.locate(atoms.cube, position), kind="stable"), owned(atoms.cell)
    received, held = bytes_of(run)
    cell, mine = atoms.cell.numpy(), owned(atoms.cell)
    near = np.zeros((atoms.cube["cells"],) * 3, bool)
    near.flat[cell[mine]] = True
    near = ndimage.maximum_filter(near, 3, mode="wrap").ravel()
    ghosts, arrivals = np.count_nonzero(near[cell] & ~mine), np.count_nonzero(mine & ~was_mine[order])
    far_cells = np.count_nonzero(near & ~owned(atoms.starts)[:-1])
    needed = 24 * steps * ghosts + (4 + 48) * arrivals + 8 * far_cells
    share = sum(own.nbytes for own in vars(atoms).values() if isinstance(own, krn.Buffer)) / comm.size
    return Work(run, steps, (received / needed, held / (share + 24 * ghosts + 8 * far_cells)))
