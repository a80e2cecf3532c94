"""What all of the algorithms share: kinds of arrays, check levels, ranks and errors."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

import krn
from krn import stdlib
from krn.runtime.devices import choose
from support.algorithms import assert_same_bits, run_all
from support.machine import require_backend
from support.processes import importing_support

VECTOR, MATRIX = np.ones(4), np.ones((4, 4))


@pytest.mark.slow
def test_buffers_under_full_checks_give_the_same_bits_and_no_fault(backend):
    assert_same_bits(run_all(krn.buffer, 4000, check="full"), run_all(np.asarray, 4000))


@pytest.mark.parametrize("check", ["bounds", "full"])
def test_the_widest_sort_fits_the_local_memory_that_opencl_promises(monkeypatch, check):
    require_backend("opencl")
    device, keys = choose("opencl"), np.random.default_rng(0).integers(0, 1 << 62, 2000)
    monkeypatch.setattr(device, "machine", replace(device.machine, serial=False))
    monkeypatch.setattr(device, "limits", replace(device.limits, local_bytes=32 << 10))
    assert stdlib.argsort(keys, backend="opencl", check=check).tolist() == keys.argsort().tolist()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_any_number_of_ranks_gives_the_same_bits(on_ranks, ranks):
    script = """
        import warnings
        from support.algorithms import assert_same_bits, run_all
        warnings.simplefilter("error", krn.UnsplitWarning)
        for length in (1, 9000):
            assert_same_bits(run_all(krn.buffer, length), run_all(np.asarray, length))
        if krn.rank() == 1:  # a call on NumPy arrays is not collective
            assert krn.stdlib.sort(np.int8([3, 1, 2])).tolist() == [1, 2, 3]
    """
    on_ranks(ranks, script, env=importing_support())


def test_results_are_buffers_if_any_argument_is_a_container():
    stack, table = krn.Stack("i32", 100), krn.Collection("i32")
    krn.compile("kernel k(s: push i32[]) over (i in 0..50) { s.push(i32(i)); }").k(stack)
    table.extend([3, 1, 2])
    assert stdlib.sort(stack).numpy().tolist() == list(range(50))
    assert stdlib.sum(table).item() == 6
    assert stdlib.dot(VECTOR, krn.buffer(VECTOR)).item() == 4


def test_a_recording_can_hold_algorithms():
    x, out = krn.full(5000, 1, "i32"), krn.empty(5000, "i32")
    with krn.record() as steps:
        stdlib.inclusive_scan(x, out=out)
        largest, order = stdlib.max(out), stdlib.argsort(out.view[::-1])
    x.fill(2)
    steps.replay(2)
    assert largest.item() == 10_000
    assert order.numpy().tolist() == list(range(5000))[::-1]


@pytest.mark.parametrize("bins", [(4, (0, 8)), ([0, 1, 5, 6, 8],)])
def test_a_recording_can_hold_a_histogram_with_known_edges(backend, bins):
    x = krn.zeros(9, "f32")
    with krn.record() as steps:
        counts, _ = stdlib.histogram(x, *bins)
    x.fill(3)
    steps.replay(4)
    assert counts.numpy().tolist() == [0, 9, 0, 0]


def test_a_recording_names_the_algorithm_that_it_cannot_hold():
    x = krn.zeros(9, "f32")
    with pytest.raises(krn.UsageError, match="histogram without a range cannot be recorded"), krn.record():
        stdlib.histogram(x)
    keep = krn.zeros(9, "bool")
    with pytest.raises(krn.UsageError, match=r"compact.* cannot be recorded"), krn.record():
        stdlib.compact(x, keep)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stdlib.sort([2, 1]), "sort: keys must be an array.*list"),
        (lambda: stdlib.sort(None), "sort: keys must be an array"),
        (lambda: stdlib.sort(MATRIX), r"sort: keys must have 1 axis.*\(4, 4\)"),
        (lambda: stdlib.sort(VECTOR.astype("m8[s]")), "sort: keys.*timedelta"),
        (lambda: stdlib.max(VECTOR.astype("c8")), "max: x.*complex64"),
        (lambda: stdlib.sum(VECTOR, "bool"), "sum: dtype.*bool"),
        (lambda: stdlib.sort_by_key(VECTOR, VECTOR[1:]), "4 keys, but 3 values"),
        (lambda: stdlib.min(VECTOR[:0]), "min: x is empty"),
        (lambda: stdlib.argmax(VECTOR[:0]), "argmax: x is empty"),
        (lambda: stdlib.dot(VECTOR, VECTOR[1:]), r"\by\b"),
        (lambda: stdlib.dot(MATRIX, VECTOR), r"dot: x has the shape \(4, 4\), but y has \(4,\)"),
        (lambda: stdlib.axpy(2, VECTOR, MATRIX), r"axpy: x has the shape \(4,\), but y has \(4, 4\)"),
        (lambda: stdlib.axpy(krn.buffer(VECTOR), VECTOR, VECTOR), "axpy: alpha must have 0 axes"),
        (lambda: stdlib.axpy(krn.zeros((), "f32"), VECTOR, VECTOR), "alpha holds float32, but x holds float64"),
        (lambda: stdlib.axpy("2", VECTOR, VECTOR.copy()), "axpy: .*alpha"),
        (lambda: stdlib.compact(VECTOR, VECTOR), "keep must hold 4 bools"),
        (lambda: stdlib.inclusive_scan(VECTOR, "f32", out=VECTOR.copy()), "dtype is float32, but out holds float64"),
        (lambda: stdlib.gemm(MATRIX, MATRIX, beta=1), "beta is 1"),
        (lambda: stdlib.gemm(MATRIX, MATRIX[1:]), r"\bK\b"),
        (lambda: stdlib.spmv(sparse.csc_array(MATRIX), VECTOR), "must be a CSR matrix"),
        (lambda: stdlib.spmv(sparse.csr_array(MATRIX), np.ones(5)), "4 columns, but x has 5"),
        (lambda: stdlib.histogram(VECTOR, 0), "histogram: .*positive"),
        (lambda: stdlib.histogram(VECTOR, []), "histogram: .*two edges"),
        (lambda: stdlib.histogram(VECTOR * np.nan), "histogram: .*not finite"),
        (lambda: stdlib.bincount(VECTOR, 3), "must hold integers"),
        (lambda: stdlib.convolve2d(MATRIX, MATRIX, border="edge"), "border must be one of 'clamp'"),
        (lambda: stdlib.convolve2d(MATRIX[:2], MATRIX, "valid"), "no 'valid' result"),
        (lambda: stdlib.sum(VECTOR, axis=0), "no option 'axis'"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(krn.LaunchError, match=message):
        call()
