"""Solves Poisson's equation on a square by conjugate gradients, with the matrix in CSR form."""

from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

import krn
from krn import stdlib

RANK_TOLERANCE = 1e-8  # the inner products are float reductions
BATCH = 20  # iterations between looks at the residual


def laplacian(side):
    line = sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (side, side))
    return sparse.kronsum(line, line, format="csr")


def main(side=40, tolerance=1e-12):
    mod = krn.load(Path(__file__).with_name("conjugate_gradients.krn"))
    a, b = laplacian(side), np.random.default_rng(0).random(side * side)
    matrix = [krn.buffer(array) for array in (a.indptr.astype("i4"), a.indices.astype("i4"), a.data)]
    x, r, p, q = krn.zeros(len(b), "f64"), krn.buffer(b), krn.buffer(b), krn.empty(len(b), "f64")
    rr, new_rr, pq = stdlib.dot(r, r), krn.zeros((), "f64"), krn.zeros((), "f64")

    with krn.record() as iteration:
        mod.multiply(*matrix, p, q, pq)
        mod.advance(rr, pq, p, q, x, r, new_rr)
        mod.turn(rr, new_rr, r, p)
        mod.shift(rr, new_rr, pq)

    iterations = 0
    while rr.item() > tolerance**2 * (b @ b) and iterations < len(b):
        iteration.replay(BATCH)
        iterations += BATCH

    solution = x.numpy()
    np.testing.assert_allclose(solution, spsolve(a, b), rtol=1e-8)
    if krn.rank() == 0:
        print(f"conjugate_gradients: {len(b)} unknowns agree with SciPy after {iterations} iterations")
    return solution


if __name__ == "__main__":
    main()
