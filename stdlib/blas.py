"""Dense and sparse products, and the transpose."""

from __future__ import annotations

from typing import Any

import numpy as np

from krn.runtime.arrays.halves import computed_in
from krn.runtime.errors import UsageError
from krn.stdlib.call import Array, Call


def axpy(alpha: complex | Array, x: Array, y: Array, **options: Any) -> Array:
    """`y += alpha * x` for arrays of one shape, in place. Returns `y`.

    `alpha` is a number, or a buffer or device array without axes, which is read on the device.
    """
    if isinstance(alpha, int | float | complex | np.generic | np.ndarray):
        Call("axpy", options, x=x, y=y).templates("x", "y").axpy(alpha, x, y)
    else:
        call = Call("axpy", options, alpha=alpha, x=x, y=y)
        call.shape("alpha", axes=0)
        if call.dtype("alpha") != call.dtype("x"):
            raise UsageError(f"axpy: alpha holds {call.dtype('alpha')}, but x holds {call.dtype('x')}")
        call.templates("x", "y").axpy_by_buffer(alpha, x, y)
    return y


def gemv(a: Array, x: Array, y: Array | None = None, *, alpha: complex = 1, beta: complex = 0, **options: Any) -> Array:
    """`y = alpha * a @ x + beta * y`. Returns `y`, which is allocated if omitted and is not read if `beta` is 0."""
    return _product(Call("gemv", options, a=a, x=x, out=y), a, x, y, alpha, beta)


def gemm(a: Array, b: Array, c: Array | None = None, *, alpha: complex = 1, beta: complex = 0, **options: Any) -> Array:
    """`c = alpha * a @ b + beta * c`. Returns `c`, which is allocated if omitted and is not read if `beta` is 0."""
    return _product(Call("gemm", options, a=a, b=b, out=c), a, b, c, alpha, beta)


def _product(call: Call, left: Array, right: Array, out: Array | None, alpha: complex, beta: complex) -> Array:
    kernels, wide = call.kernels("blas"), computed_in(call.dtype("a"))
    if out is None:
        if beta != 0:
            raise UsageError(f"{call.name}: beta is {beta}, but the array that it multiplies was not given")
        return kernels[call.name](left, right, alpha=alpha, A=wide)
    if beta == 0:
        kernels[call.name](left, right, out, alpha, A=wide)
    else:
        kernels[f"{call.name}_onto"](left, right, out, alpha, beta, A=wide)
    return out


def spmv(a: Any, x: Array, out: Array | None = None, **options: Any) -> Array:
    """`a @ x` for a SciPy CSR matrix, or for its arrays `(data, indices, indptr)`, which may be buffers."""
    is_matrix = getattr(a, "format", None) == "csr"
    if not is_matrix and not (isinstance(a, tuple) and len(a) == 3):
        raise UsageError(f"spmv: a must be a CSR matrix or (data, indices, indptr), not {type(a).__name__}")
    data, indices, indptr = (a.data, a.indices, a.indptr) if is_matrix else a
    call = Call("spmv", options, data=data, indices=indices, indptr=indptr, x=x, out=out)
    if is_matrix and a.shape[-1] != call.length("x"):
        raise UsageError(f"spmv: a has {a.shape[-1]} columns, but x has {call.length('x')} elements")
    if out is None:
        out = call.output((max(call.length("indptr") - 1, 0),), call.dtype("data"))
    call.kernels("blas").spmv(data, indices, indptr, x, out, A=computed_in(call.dtype("data")))
    return out


def transpose(a: Array, out: Array | None = None, **options: Any) -> Array:
    """A matrix's transpose, as a copy."""
    call = Call("transpose", options, a=a, out=out)
    if out is None:
        out = call.output(call.shape("a", axes=2)[::-1], call.dtype("a"))
    call.kernels("arrays").transpose(a, out)
    return out
