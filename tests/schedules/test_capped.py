"""One schedule, chosen for a step number's cap, serves every smaller value."""

from contextlib import nullcontext
from copy import deepcopy

import numpy as np
import pytest
from fuzz.schedules import forced

import krn
from krn.compiler.signature import Sizes
from support.machine import as_gpu

N, CAP = 70, 128
HEAD = "kernel k(a: read f32[N, N], k: i64, y: readwrite f32[N, N], total: reduce(+) f32[N])"


@pytest.mark.parametrize(
    ("domain", "body"),
    [
        ("i in k..N", "y[i, 0] -= sum(a[i, p] * a[k % N, p] for p in 0..k);"),
        ("j in k..N", "y[0, j] = sum(a[p, j] * a[p, 0] for p in k..N);"),
        ("i in k..N, j in k..N", "if j <= i { y[i, j] -= a[i, k] * a[j, k]; }"),
        ("i in 0..k, j in k..N", "y[i, j] = sum(a[i, p] * a[p, j] for p in 0..k);"),
        ("i in 0..N", "let top = max(a[i, p] for p in 0..k); for j in 0..k { y[i, j] = a[i, j] - top; }"),
        ("i in 0..k, j in 0..N - k", "total[j] += a[i, j];"),
    ],
)
def test_a_capped_schedule_serves_all_smaller_steps(backend, domain, body):
    source = f"{HEAD} over ({domain}) {{ {body} }}"
    a = np.random.default_rng(0).integers(-4, 5, (N, N)).astype("f4")
    given = {"a": a, "y": a.T.copy(), "total": np.zeros(N, "f4")}
    sizes, steps = Sizes((("N", CAP), ("k", CAP)), (CAP,) * domain.count(" in "), capped=("k",)), []

    def capped(device, kernel, _):
        steps.append(device.schedule(kernel, sizes).steps)
        return steps[-1]

    def results(choose):
        with forced(choose), as_gpu(backend) if backend == "opencl" else nullcontext():
            kernel = krn.compile(f"{source} // {choose.__name__}", backend=backend).k
            for k in range(N + 1) if backend == "cpu" else (1, N - 1):  # PoCL compiles for each grid
                arrays = deepcopy(given)
                kernel(k=k, **arrays)
                yield arrays["y"].tobytes(), arrays["total"].tobytes()

    assert list(results(capped)) == list(results(lambda *_: ()))
    assert steps
