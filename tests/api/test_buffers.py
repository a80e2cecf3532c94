"""A buffer never shows, keeps or loses data behind its user's back."""

import copy
import operator
import pickle
import weakref

import numpy as np
import pytest

import krn
from support.machine import require_backend
from support.simulated_ranks import simulate

SOURCE = """
struct Cell { flag: u8, mass: f64, place: f32[3] }
kernel add(x: readwrite i64[N]) over (i in 0..N) { x[i] += 1; }
kernel put(v: i64, y: write i64[N]) over (i in 0..N) { y[i] = v; }
kernel move(x: read i64[N], y: write i64[N]) over (i in 0..N) { y[i] = x[i]; }
kernel some(x: read i64[N], y: write i64[N]) over (i in 0..N) { if x[i] > 0 { y[i] = x[i]; } }
kernel head(n: i64, y: write i64[N]) over (i in 0..n) { y[i] = 1; }
kernel pick(x: read i64[M], at: read i64[N], y: write i64[N]) over (i in 0..N) { y[i] = x[at[i]]; }
kernel tally(at: read i64[N], bins: reduce(+) i64[M]) over (i in 0..N) { bins[at[i]] += 1; }
kernel keep(n: i64, kept: push i64[], fitted: reduce(+) i64) over (i in 0..n) { if kept.push(7) { fitted += 1; } }
kernel cells(c: write Cell[N]) over (i in 0..N) { c[i] = Cell(flag = 0, mass = 0.0, place = [0.0, 0.0, 0.0]); }
kernel turn(a: read i64[H, W], b: write i64[W, H]) over (y in 0..H, x in 0..W) { b[x, y] = a[y, x]; }
"""
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


@pytest.fixture
def mod(backend):
    return krn.compile(SOURCE)


@pytest.mark.parametrize("compare", COMPARISONS)
def test_one_element_compares_by_value(compare):
    for shape, dtype, value in [((), "i64", 2**60 + 1), (1, "u8", 3), ((1, 1), "f32", 0.1), ((), "f64", np.nan)]:
        buffer = krn.full(shape, value, dtype)
        for other in (value, value + 1, value - 1, -300):
            assert compare(buffer, other) is compare(value, other)
            assert compare(other, buffer) is compare(other, value)
        assert compare(buffer, buffer) is compare(buffer, buffer.copy()) is compare(value, value)


def test_one_element_converts():
    assert [bool(krn.full(1, value, "f32")) for value in (0, 0.5)] == [False, True]
    assert (int(krn.full((), 2.5, "f32")), float(krn.full(1, 3, "i8"))) == (2, 3.0)
    with pytest.raises(TypeError, match="structs"):
        bool(krn.zeros(1, [("a", "i4")]))


@pytest.mark.parametrize("shape", [0, 3, (1, 2)])
def test_other_buffers_are_no_numbers(shape):
    buffer = krn.zeros(shape, "i64")
    for use in (bool, int, float, lambda b: b == b.copy(), *(lambda b, op=op: op(b, 0) for op in COMPARISONS)):
        with pytest.raises(TypeError, match="one element"):
            use(buffer)


def test_buffers_are_keys_by_identity():
    buffers = [krn.zeros(shape, "i64") for shape in (1, 1, 3, 3)]
    for table in ({}, weakref.WeakKeyDictionary()):
        table.update({buffer: number for number, buffer in enumerate(buffers)})
        assert [table[buffer] for buffer in buffers] == [0, 1, 2, 3]
    assert None not in buffers


def pickled(container):
    return pickle.loads(pickle.dumps(container))


@pytest.mark.parametrize("duplicate", [lambda own: own.copy(), copy.copy, copy.deepcopy, pickled])
def test_copies_are_independent(mod, duplicate):
    buffer, stack, table = krn.buffer(np.arange(3), name="b"), krn.Stack("i64", 4), krn.Collection("i64")
    table.extend([1, 2])
    mod.add(buffer)
    mod.move(table)
    mod.keep(3, stack)
    copies = [duplicate(own) for own in (buffer, stack, table)]
    for own in (buffer, stack, table):
        mod.add(own)
    assert [own.numpy().tolist() for own in copies] == [[1, 2, 3], [7, 7, 7], [1, 2]]
    assert (mod.keep(3, copies[1]).item(), stack.size, duplicate(copies[1]).dropped) == (1, 3, 2)
    mod.add(copies[0])
    assert (buffer.numpy().tolist(), copies[0].name) == ([2, 3, 4], "b")


def test_a_copy_moves_nothing(mod):
    def program(communicator):
        buffer = krn.empty(40, "i64", comm=communicator)
        mod.head(30, buffer)
        before = krn.stats()
        twin = buffer.copy()
        assert all(krn.stats()[name] == before[name] for name in ("bytes_sent", "bytes_to_device", "bytes_from_device"))
        buffer.fill(5)
        with pytest.raises(TypeError, match="3 ranks"):
            pickle.dumps(twin)
        return twin.numpy().tolist()

    assert simulate(3, program) == [[1] * 30 + [0] * 10] * 3


def test_a_store_into_an_indexed_copy_raises():
    mod = krn.compile(SOURCE)
    grid, cells, table = krn.zeros((3, 4), "i64"), krn.zeros(3, mod.Cell), krn.Collection(mod.Cell)
    table.extend(cells.numpy())
    for row in (grid[1], grid[::2, 0], grid[..., 0], next(iter(grid))):
        with pytest.raises(ValueError, match="read-only"):
            row[0] = 1
        with pytest.raises(krn.LaunchError, match="read-only"):
            mod.add(row)
    for records in (cells[0], cells[:2], table[0], table[:2]):
        with pytest.raises(ValueError, match="read-only"):
            records["mass"] = 1
    assert grid.numpy().flags.writeable


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_view_writes_back_only_its_own_stores(ranks):
    def program(communicator):
        buffer = krn.zeros(8, "i64", comm=communicator)
        with buffer.host() as outer:
            outer[0] = 0
            raw = outer.array
            raw[1] = 1
            buffer.fill(9)
            buffer[2:4] = 2
            raw[3] = 0  # what it held when the view was opened
            with buffer.host("write", index=np.s_[4::2]) as even, buffer.host("write", index=np.s_[5::2]) as odd:
                even.array[:] = 4
                odd[0] = 5
        return buffer.numpy().tolist()

    assert simulate(ranks, program) == [[0, 1, 2, 0, 4, 5, 4, 9]] * ranks


def test_views_of_different_fields_and_a_shared_array():
    cells, numbers = krn.zeros(2, krn.compile(SOURCE).Cell), krn.zeros(2, "i64")
    with cells.host() as first, cells.host() as second, numbers.host() as view:
        first["mass"] = 1
        second[0]["place"][1] = 2
        view.array[0] = 3
        np.from_dlpack(numbers)[1] = 4
    assert (cells[0]["mass"], cells[0]["place"].tolist(), numbers.numpy().tolist()) == (1, [0, 2, 0], [3, 4])


@pytest.mark.parametrize("library", ["numpy", "pyopencl", "cupy"])
def test_a_shared_array_follows_launches_on_any_device(mod, library):
    home = {"numpy": "cpu", "pyopencl": "opencl", "cupy": "cuda"}[library]
    require_backend(home)
    buffer, local = krn.zeros(4, "i64"), krn.compile(SOURCE, backend=home)
    local.add(buffer)
    if library == "cupy":
        shared = pytest.importorskip("cupy").asarray(buffer)
    else:
        shared = np.from_dlpack(buffer) if library == "numpy" else buffer.pyopencl()
    with krn.record() as steps:
        mod.add(buffer)
    for value in range(0, 50, 10):
        for change, expected in [
            (lambda: mod.put(3, buffer), 3),
            (lambda: mod.add(buffer), value + 1),
            (lambda: local.add(buffer), value + 1),
            (lambda: steps.replay(5), value + 5),
            (lambda: buffer.fill(6), 6),
        ]:
            shared.fill(np.int64(value))
            assert mod.move(buffer)[0] == value
            change()
            krn.sync()
            assert (shared if library == "numpy" else shared.get()).tolist() == [expected] * 4
            shared.fill(np.int64(-1))
            assert buffer.copy()[0] == buffer[0] == -1


def litter(mod, size):
    """Leave old values in the memory that the next buffers will get."""
    for used in [krn.empty(size, "i64") for _ in range(8)]:
        mod.put(-1, used)


def test_each_part_of_a_complex_element_is_marked_as_written():
    source = """
    kernel real(at: read i64[M], z: write c64[N]) over (i in 0..M) { z[at[i]].re = 1.0; }
    kernel load(z: read c64[N], at: i64, both: bool, out: write f32) { out = both ? z[at].im : z[at].re; }"""
    module, z = krn.compile(source, backend="cpu", check="full"), krn.empty(8, "c64")
    z[3] = 2j
    module.real(np.array([1, 7]), z)
    assert [float(module.load(z, at, at == 3)) for at in (1, 3, 7)] == [1, 2, 1]
    for at, both in ((2, False), (7, True)):
        with pytest.raises(krn.KernelFault, match="z"):
            float(module.load(z, at, both))


@pytest.mark.parametrize("ranks", [1, 3])
def test_unwritten_elements_read_as_zero(mod, ranks, tmp_path):
    def program(communicator):
        for _ in range(4):
            litter(mod, 999 // ranks)
            skipped, started, counted = (krn.empty(999, "i64", comm=communicator) for _ in range(3))
            mod.some(np.zeros(999, np.int64), skipped)
            mod.head(1, started)
            counted[0] = 0
            mod.tally(np.array([0, 500, 500]), counted)
            skipped.write_npy(tmp_path / "a.npy")
            assert not np.load(tmp_path / "a.npy").any()
            assert mod.pick(started, np.arange(999)).numpy().tolist() == [1] + [0] * 998
            assert counted.numpy().tolist() == np.bincount([0, 500, 500], minlength=999).tolist()

    simulate(ranks, program)


def test_no_old_memory_is_shared_or_lies_between_fields(mod):
    litter(mod, 400)
    cells = krn.empty(100, mod.Cell)
    mod.cells(cells)
    assert not cells.numpy().view(np.uint8).any()
    litter(krn.compile(SOURCE, backend="cpu"), 400)
    krn.configure(backend="cpu")
    try:
        assert not np.from_dlpack(krn.empty(400, "i64")).any()
    finally:
        krn.configure(backend=None)


def fragments(buffer):
    placement = buffer.store.placement
    boxes = [placement.directory.owners, *placement.directory.copies, *(block.valid for block in placement.blocks)]
    return max(map(len, boxes))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("is_copied", [False, True])
def test_scattered_writes_keep_a_buffer_in_few_pieces(mod, ranks, is_copied):
    def program(communicator):
        buffer, expected = krn.empty((60, 60), "i64", comm=communicator), np.zeros((60, 60), np.int64)
        if is_copied:
            buffer[...] = expected
            mod.turn.on(split=())(buffer)
        for y, x in np.random.default_rng(0).integers(60, size=(150, 2)):
            buffer[y, x] = expected[y, x] = y + x
            assert fragments(buffer) < 80
        np.testing.assert_array_equal(buffer.numpy(), expected)

    simulate(ranks, program)


def test_full_checks_still_know_what_scattered_writes_left_out(backend):
    mod, buffer = krn.compile(SOURCE, check="full"), krn.empty(200, "i64")
    for index in range(0, 200, 2):
        buffer[index] = index
    assert mod.pick(buffer, np.array([0, 198])).numpy().tolist() == [0, 198]
    with pytest.raises(krn.KernelFault, match=r"x\[199\]"):
        mod.pick(buffer.copy(), np.array([0, 199]))


def test_numpys_names_for_types():
    for name in ("float32", "float64", "double", "int8", "uint16", "int64", "bool", "intc", "<i8", ">f4"):
        assert krn.zeros(2, name).dtype == np.dtype(name).newbyteorder("=")
    assert krn.zeros(2, "i8").dtype == np.int8
    for name in ("float", "int", "i4", "f8", "int7", "<U3"):
        with pytest.raises(krn.UsageError, match=name):
            krn.zeros(2, name)


def test_a_shared_output_of_a_recording_follows_its_replays():
    mod, stack = krn.compile(SOURCE), krn.Stack("i64", 4)
    mod.keep(2, stack)
    with krn.record() as steps:
        moved = mod.move(stack)
    shared = np.from_dlpack(moved)
    steps.replay()
    assert shared.tolist() == [7, 7]
