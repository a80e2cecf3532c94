"""Kernels for arrays of any number of axes. A kernel's own number is fixed, so each number gets its own source."""

_SOURCE = """
kernel flatten<T>(x: read T{shape}, out: write T[{size}]) {over} {{
    out[{position}] = x{at};
}}

kernel copy<T>(x: read T{shape}, out: write T{shape}) {over} {{
    out{at} = x{at};
}}

kernel axpy<T>(alpha: T, x: read T{shape}, y: readwrite T{shape}) {over} {{
    y{at} += alpha * x{at};
}}

kernel axpy_by_buffer<T>(alpha: read T, x: read T{shape}, y: readwrite T{shape}) {over} {{
    y{at} += alpha * x{at};
}}

kernel dot<T, A>(x: read T{shape}, y: read T{shape}, total: reduce(+) A) {over} {{
    total += A(x{at}) * A(y{at});
}}
"""
_WITH_ROWS = """
kernel take<T, I>(x: read T{shape}, rows: read I[N0], out: write T{shape}) {over} {{
    out{at} = x{at_row};
}}
"""


def source_for(axes: int) -> str:
    if axes == 0:
        return _SOURCE.format(shape="", at="", over="", size=1, position=0)
    dims, indices = [f"N{axis}" for axis in range(axes)], [f"i{axis}" for axis in range(axes)]
    return (_SOURCE + _WITH_ROWS).format(
        shape=f"[{', '.join(dims)}]",
        at=f"[{', '.join(indices)}]",
        at_row=f"[{', '.join(['rows[i0]', *indices[1:]])}]",
        over=f"over ({', '.join(f'{index} in 0..{dim}' for index, dim in zip(indices, dims, strict=True))})",
        size=" * ".join(dims),
        position=" + ".join(" * ".join([index, *dims[axis + 1 :]]) for axis, index in enumerate(indices)),
    )
