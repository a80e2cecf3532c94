"""HDF5 files, checked with h5py, and VTKHDF images, checked with VTK's reader."""

import os
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import krn
from krn.runtime.memory import plane
from support.machine import missing
from support.processes import output_of
from support.simulated_ranks import simulate

DATA = np.arange(70 * 900, dtype=np.float64).reshape(70, 900)
PACKED = np.dtype([("flag", "?"), ("größe", ">f8", (2, 2)), ("inner", [("a", "u1"), ("b", "i4")])])
RECORDS = np.array([(n % 2, np.full((2, 2), n), (n, -n)) for n in range(9)], PACKED)
SOURCE = """
kernel ramp(u: write f32[H, W]) over (y in 0..H, x in 0..W) { u[y, x] = f32(y * W + x); }
kernel gather(u: read f32[M], at: read i32[N], v: write f32[N]) over (i in 0..N) { v[i] = u[at[i]]; }
"""


def assert_same(found, expected):
    """But for byte order and padding."""
    assert (found.shape, found.dtype.names) == (expected.shape, expected.dtype.names)
    for name in expected.dtype.names or ():
        assert_same(found[name], expected[name])
    if not expected.dtype.names:
        np.testing.assert_array_equal(found, expected.astype(expected.dtype.newbyteorder("=")), strict=True)


@pytest.mark.parametrize("ranks", [1, 4])
def test_all_that_can_be_written(tmp_path, backend, ranks):
    path, ramp = tmp_path / "état: 1.h5", krn.compile(SOURCE).ramp
    arrays = {
        "a/b/grid": DATA,
        "/a/温度 (K)": DATA[0].astype(">f4"),
        "columns": np.asfortranarray(DATA),
        "mask": DATA[:3] % 3 == 0,
        "records": RECORDS,
        "complex": DATA[:2] * (1 + 2j),
        "none": np.zeros((3, 0), "i2"),
        "one": np.array(7, "u8"),
    }
    launched = np.arange(300 * 400, dtype="f4").reshape(300, 400)
    others = {"launched": launched, "view": launched[250:3:-3, 7], "blank": np.zeros(5, "i4"), "list": np.arange(3)}
    expected = arrays | {f"host/{name}": own for name, own in arrays.items()} | others | {"true": np.array(True)}

    def program(comm):
        ramp.on(split=(0, 1))(u := krn.empty((300, 400), "f32", comm=comm))
        given = {name: krn.buffer(own, comm=comm) for name, own in arrays.items()}
        given |= {"launched": u, "view": u.view[250:3:-3, 7], "blank": krn.empty(5, "i32", comm=comm)}
        attrs = {"step": 3, "who": "Zoë", "axes": np.array(["y", "ξ"]), "last": u.view[-1, -1], "long": DATA}
        attrs |= {"mask": {"units": "m/s"}, "a": {"b": {"on": True}}}
        krn.write_hdf5(path, given | {"host": arrays, "list": [0, 1, 2], "true": True}, attrs)
        return {name: krn.read_hdf5(path, name, comm=comm).numpy() for name in expected}

    results = simulate(ranks, program)
    with h5py.File(path) as file:
        for name, array in expected.items():
            for found in (file[name][...], *(own[name] for own in results)):
                assert_same(found, array)
        assert [file.attrs[name] for name in ("step", "who", "last")] == [3, "Zoë", launched[-1, -1]]
        assert (file.attrs["axes"].tolist(), file.attrs["long"].shape) == (["y", "ξ"], DATA.shape)
        assert (file["mask"].attrs["units"], file["a/b"].attrs["on"]) == ("m/s", True)
    with h5py.File(path, "a") as file:
        file["added"] = DATA + 1
        assert_same(file["launched"][...], launched)
    assert os.listdir(tmp_path) == [path.name]


def test_a_struct_that_looks_complex_stays_a_struct(tmp_path):
    pairs = np.array([(1, 2), (3, 4)], [("r", "f4"), ("i", "f4")])
    arrays = {"pairs": pairs, "nested": pairs.view([("both", pairs.dtype, 2)]), "numbers": pairs.view("F")}
    krn.write_hdf5(tmp_path / "a.h5", arrays)
    for name, array in arrays.items():
        assert_same(krn.read_hdf5(tmp_path / "a.h5", name).numpy(), array)


def test_a_pipe_gets_the_files_bytes(tmp_path):
    def program(name, comm):
        krn.write_hdf5(tmp_path / name, {"u": krn.buffer(DATA, comm=comm), "n": 1, "v": DATA.T}, {"step": 2})

    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        read = pool.submit((tmp_path / "pipe").read_bytes)
        simulate(3, lambda comm: program("pipe", comm))
    program("a.h5", None)
    assert read.result() == (tmp_path / "a.h5").read_bytes()


@pytest.mark.parametrize(
    ("datasets", "attrs", "text"),
    [
        ({"z": np.ones(2, "m8[s]")}, None, "'z': krn has no type for timedelta64"),
        ({"title": "text"}, None, "'title': krn has no type for <U4"),
        ({"m": np.ma.masked_array([1])}, None, "'m': .*mask"),
        ({"a": 1, "a/b": 2}, None, "'a' is a dataset, so it cannot be the group of 'a/b'"),
        ({"a": 1, "/a": 2}, None, "name one dataset"),
        ({"a/b": 1, "a": {"b": 2}}, None, "'a/b' is given twice"),
        ({"a": {"b": None}}, None, "'a/b': krn has no type for NoneType"),
        ({"/": 1}, None, "cannot have the name '/'"),
        ({"a\0b": 1}, None, "cannot have the name"),
        ({"\udcff": 1}, None, "udcff"),
        ([DATA], None, "expected a dict"),
        ({"a": 1}, {"when": None}, "attribute 'when' cannot be NoneType"),
        ({"a": 1}, {"b": {"units": "m"}}, "no dataset or group has that name"),
        ({"a": 1}, 3, "attrs must be a dict"),
    ],
)
def test_what_cannot_be_written_is_named(tmp_path, datasets, attrs, text):
    (path := tmp_path / "a.h5").write_bytes(b"old")
    with pytest.raises(krn.UsageError, match=text):
        krn.write_hdf5(path, datasets, attrs, wait=False)
    assert (os.listdir(tmp_path), path.read_bytes()) == (["a.h5"], b"old")


@pytest.mark.parametrize("wait", [True, False])
def test_a_pending_fault_gives_no_file(tmp_path, backend, wait):
    gather, v = krn.compile(SOURCE).gather, krn.zeros(2, "f32")
    with pytest.raises(krn.KernelFault):  # the CPU's launch raises it, but a device's runs on
        gather(krn.zeros(3, "f32"), krn.buffer(np.array([0, 3], "i4")), v)
        krn.write_hdf5(tmp_path / "a.h5", {"v": v}, wait=wait)
    assert not os.listdir(tmp_path)


def test_host_arrays_that_differ_between_ranks_give_no_file(tmp_path):
    def program(comm):
        krn.write_hdf5(tmp_path / "a.h5", {"u": krn.zeros(3, "u8", comm=comm), "mine": comm.rank})

    with pytest.raises(krn.DivergenceError):
        simulate(2, program)
    assert not os.listdir(tmp_path)


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """A file as other programs write it."""
    folder = tmp_path_factory.mktemp("hdf5")
    with h5py.File(folder / "other.h5", "w") as file:
        file["far"] = DATA
    with h5py.File(folder / "theirs.mat", "w", userblock_size=512) as file:
        file.create_dataset("gzip", data=DATA, chunks=(16, 250), compression="gzip", shuffle=True, fletcher32=True)
        file.create_dataset("lzf", data=DATA.astype(">f8"), compression="lzf", maxshape=(None, 900))
        file.create_dataset("rows", (70,), np.dtype(("f8", (900,))))[...] = DATA
        file.create_dataset("unwritten", (4, 5), "i2", fillvalue=-1, chunks=True)
        file.create_dataset("enum", data=[0, 2], dtype=h5py.enum_dtype({"red": 0, "blue": 2}, "i2"))
        file["group/records"] = RECORDS
        file["soft"], file["external"] = h5py.SoftLink("/gzip"), h5py.ExternalLink("other.h5", "/far")
        (layout := h5py.VirtualLayout(DATA.shape, "f8"))[...] = h5py.VirtualSource("other.h5", "far", DATA.shape)
        file.create_virtual_dataset("virtual", layout)

        file["dangling"], file["lost"] = h5py.SoftLink("/gone"), h5py.ExternalLink("gone.h5", "/far")
        file["text"], file["opaque"], file["null"] = ["a"], np.zeros(2, "V3"), h5py.Empty("f4")
        file["table"] = np.zeros(2, [("n", "i4"), ("label", "S5")])
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))
        unknown = file.create_dataset("filtered", (4,), "u1", chunks=(4,), compression=400, allow_unknown_filter=True)
        unknown.id.write_direct_chunk((0,), b"1234")
        damaged = file.create_dataset("damaged", data=DATA, chunks=(10, 900), compression="gzip")
        damaged.id.write_direct_chunk((60, 0), b"1234")
    return folder / "theirs.mat"


@pytest.mark.parametrize("ranks", [1, 3])
def test_files_as_people_save_them(theirs, monkeypatch, ranks):
    monkeypatch.setattr(plane, "SLAB_BYTES", 10_000)
    expected = dict.fromkeys(["gzip", "lzf", "rows", "soft", "external", "virtual"], DATA)
    expected |= {"unwritten": np.full((4, 5), -1, "i2"), "enum": np.array([0, 2], "i2"), "/group/records": RECORDS}

    def program(comm):
        for name, array in expected.items():
            assert_same(krn.read_hdf5(theirs, name, comm=comm).numpy(), array)

    simulate(ranks, program)


def test_a_rank_reads_only_its_part_and_each_chunk_once(tmp_path, monkeypatch):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("series", data=DATA, chunks=(70, 8), compression="gzip")
    reads, read = defaultdict(list), h5py.Dataset.__getitem__

    def noted(dataset, index):
        reads[threading.current_thread()].append(index[:2])
        return read(dataset, index)

    monkeypatch.setattr(h5py.Dataset, "__getitem__", noted)
    monkeypatch.setattr(plane, "SLAB_BYTES", 20_000)
    assert_same(simulate(4, lambda comm: krn.read_hdf5(path, "series", comm=comm).numpy())[0], DATA)
    for _, *tiles in reads.values():  # the first is for ranks to compare
        chunks = [chunk for _, columns in tiles for chunk in set(np.arange(900)[columns] // 8)]
        assert len(chunks) == len(set(chunks))
        assert max(DATA[tile].nbytes for tile in tiles) <= 20_000
        assert sum(DATA[tile].size for tile in tiles) < 0.3 * DATA.size


@pytest.mark.parametrize(("mode", "locking"), [("a", None), ("r", False)])
def test_a_file_that_the_program_has_open(tmp_path, mode, locking):
    krn.write_hdf5(path := tmp_path / "a.h5", {"n": 3})
    with h5py.File(path, mode, locking=locking) as file:
        assert krn.read_hdf5(path, "n") == file["n"][()] == 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gzp", "no such dataset; did you mean 'gzip'"),
        ("gzip/u", "no such dataset"),
        ("group", "a group, not a dataset; there are: group/records"),
        ("dangling", "link to /gone"),
        ("lost", "link to /far in gone.h5"),
        ("text", "no type for strings"),
        ("opaque", "no type for .V3"),
        ("table", "field 'label', krn has no type for strings"),
        ("ragged", "variable length"),
        ("null", "no shape"),
        ("filtered", "needs the filter 400"),
        ("damaged", "its data is damaged"),
    ],
)
def test_what_cannot_be_read_is_named_on_all_ranks(theirs, name, text):
    def program(comm):
        with pytest.raises(krn.UsageError, match=f"cannot read '{name}' from .*theirs.mat: .*{text}") as caught:
            krn.read_hdf5(theirs, name, comm=comm)
        return str(caught.value)

    assert len(set(simulate(2, program))) == 1


def test_a_wrong_file_is_named_for_what_it_is(theirs, tmp_path):
    np.save(tmp_path / "a.npy", DATA)
    (tmp_path / "cut.h5").write_bytes(theirs.read_bytes()[:5000])
    for name, text in {"a.npy": "krn.read_npy", "cut.h5": "cut short", "none.h5": "No such file", ".": "dir"}.items():
        with pytest.raises(krn.UsageError, match=text):
            krn.read_hdf5(tmp_path / name, "gzip")


def test_h5py_is_optional(tmp_path, monkeypatch):
    output_of([sys.executable, "-c", "import sys, krn.public, krn.cli.run; assert 'h5py' not in sys.modules"])
    monkeypatch.setitem(sys.modules, "h5py", None)
    for call, argument in [(krn.read_hdf5, "u"), (krn.write_hdf5, {"u": DATA}), (krn.write_vtk, {"u": DATA})]:
        with pytest.raises(krn.BackendError, match=r"krn\[hdf5\]"):
            call(tmp_path / "a.h5", argument)


@pytest.mark.parametrize("grid", [(4, 5), (3, 4, 5), (1, 5), (4, 1), (1, 1), (1, 4, 5), (3, 1, 5), (3, 4, 1)])
def test_vtk_finds_each_value_at_its_point(tmp_path, grid):
    try:
        from vtkmodules.util.numpy_support import vtk_to_numpy
        from vtkmodules.vtkIOHDF import vtkHDFReader
    except ImportError as error:
        missing(f"no VTK: {error}")
    spacing, origin = (0.5, 2.0, 3.0)[: len(grid)], (10.0, 20.0, -30.0)[: len(grid)]
    place = np.stack(np.indices(grid)[::-1], -1) * spacing + origin
    number = np.arange(np.prod(grid)).reshape(grid)
    fields = {"place": place, "Größe x": place[..., 0].astype("f4"), "odd": number % 2 == 1}
    fields |= {kind: (number - 3).astype(kind) for kind in ("i1", "u2", "i4", "i8")}

    def program(comm):
        buffers = {name: krn.buffer(own, comm=comm) for name, own in fields.items()}
        krn.write_vtk(tmp_path / "a.vtkhdf", buffers, spacing, origin, components=["place"])

    simulate(3, program)
    (reader := vtkHDFReader()).SetFileName(str(tmp_path / "a.vtkhdf"))
    reader.Update()
    image = reader.GetOutput()
    points = np.array([image.GetPoint(point) for point in range(image.GetNumberOfPoints())])
    np.testing.assert_array_equal(points[:, : len(grid)], place.reshape(number.size, -1))
    for name, own in fields.items():
        array = image.GetPointData().GetArray(name)
        assert array.GetNumberOfComponents() == own.size // number.size
        np.testing.assert_array_equal(vtk_to_numpy(array).ravel(), own.ravel())


@pytest.mark.parametrize(
    ("fields", "settings", "text"),
    [
        ({}, {}, "no field"),
        ({"u": DATA[0]}, {}, "2 or 3 axes"),
        ({"u": DATA[:0]}, {}, "2 or 3 axes"),
        ({"u": DATA}, {"components": "u"}, "besides the vector's"),
        ({"u": DATA, "v": DATA[..., None]}, {}, "'v' has the grid .* `components`"),
        ({"speed": DATA}, {"components": ["sped"]}, "did you mean 'speed'"),
        ({"u": DATA}, {"components": 3}, "names of fields"),
        ({"m/s": DATA}, {}, "name 'm/s'"),
        ({"p": RECORDS.reshape(3, 3)}, {}, "'p' holds structs"),
        ({"u": DATA}, {"spacing": (1,)}, "spacing must be"),
        ({"u": DATA}, {"spacing": 0}, "cannot be 0"),
        ({"u": DATA}, {"origin": "here"}, "origin must be"),
    ],
)
def test_what_is_no_image(tmp_path, fields, settings, text):
    with pytest.raises(krn.UsageError, match=text):
        krn.write_vtk(tmp_path / "a.vtkhdf", fields, **settings)
