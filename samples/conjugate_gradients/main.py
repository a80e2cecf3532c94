"""Solves Poisson's equation on a square by conjugate gradients, with the matrix in CSR form."""

from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

import krn


def laplacian(side):
    line = sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (side, side))
    return sparse.kronsum(line, line, format="csr")


def main(side=40, tolerance=1e-12):
    mod = krn.load(Path(__file__).with_name("conjugate_gradients.krn"))
    a, b = laplacian(side), np.random.default_rng(0).random(side * side)
    matrix = [krn.buffer(array) for array in (a.indptr.astype("i4"), a.indices.astype("i4"), a.data)]
    x = krn.zeros(len(b), "f64")
    iterations = int(mod.solve(*matrix, krn.buffer(b), x, tolerance))

    solution = x.numpy()
    np.testing.assert_allclose(solution, spsolve(a, b), rtol=1e-8)
    if krn.rank() == 0:
        print(f"conjugate_gradients: {len(b)} unknowns agree with SciPy after {iterations} iterations")
    return solution


if __name__ == "__main__":
    main()
