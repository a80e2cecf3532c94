"""Reading and writing .npy files, as they and their places really are."""

import gzip
import io
import mmap
import os
import pickle
import stat
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import krn
from krn.runtime.memory import plane
from support.simulated_ranks import simulate

DATA = np.arange(60 * 3000, dtype=np.int32).reshape(60, 3000)


def saved(array, save=np.save):
    save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_file_keeps_its_mode_and_its_links(tmp_path, mode):
    path, link = tmp_path / "a.npy", tmp_path / "link.npy"
    link.symlink_to("a.npy")
    krn.zeros(2, "u8").write_npy(link)
    path.chmod(mode)
    os.utime(path, (0, 0))
    krn.buffer(DATA).write_npy(link)
    assert (stat.S_IMODE(path.stat().st_mode), link.is_symlink(), path.stat().st_mtime > 0) == (mode, True, True)
    assert sorted(os.listdir(tmp_path)) == ["a.npy", "link.npy"]
    np.testing.assert_array_equal(np.load(path), DATA)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_pipe_is_written_into(tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(plane, "SLAB_BYTES", 100_000)
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        read = pool.submit(pipe.read_bytes)
        simulate(ranks, lambda communicator: krn.buffer(DATA, comm=communicator).write_npy(pipe))
        np.testing.assert_array_equal(np.load(io.BytesIO(read.result())), DATA)
        pool.submit(lambda: pipe.open("rb").close())
        with pytest.raises(krn.UsageError, match="Broken pipe"):
            simulate(ranks, lambda communicator: krn.buffer(DATA, comm=communicator).write_npy(pipe))
    assert pipe.is_fifo()


@pytest.mark.parametrize(("name", "cause"), [(".", "directory"), ("no/a.npy", "No such"), ("loop", "symbolic links")])
def test_places_that_cannot_be_written(tmp_path, name, cause):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(krn.UsageError, match=cause):
        krn.zeros(2, "u8").write_npy(tmp_path / name)
    assert os.listdir(tmp_path) == ["loop"]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("columns", [7, 3000])
def test_no_page_has_two_writers(tmp_path, monkeypatch, axis, columns):
    data, writers, pwrite = DATA[:, :columns], defaultdict(set), os.pwrite

    def short_write(file, contents, offset):
        size = pwrite(file, contents[: 3 * mmap.PAGESIZE], offset)
        for page in range(offset // mmap.PAGESIZE, (offset + size - 1) // mmap.PAGESIZE + 1):
            writers[page].add(threading.current_thread())
        return size

    def program(communicator):
        cuts = [0, 2, data.shape[axis] * 5 // 6, data.shape[axis]]
        region = (slice(None),) * axis + (slice(*cuts[communicator.rank : communicator.rank + 2]),)
        krn.from_parts(data.shape, region, data[region], comm=communicator).write_npy(tmp_path / "a.npy")

    monkeypatch.setattr(os, "pwrite", short_write)
    monkeypatch.setattr(plane, "SLAB_BYTES", 20_000)
    simulate(3, program)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), data)
    assert {len(own) for own in writers.values()} == {1}
    assert len(set().union(*writers.values())) > 1 or columns == 7


def struct_of(names):
    return np.ones(3, [(name, "f4") for name in names])


@pytest.mark.parametrize(
    "array",
    [
        np.array(2.5),
        np.zeros((0, 3), bool),
        struct_of(f"field_{number}" for number in range(600)),
        struct_of(f"a_long_name_of_a_field_{number}" for number in range(2000)),
        struct_of(["größe", "質量"]),
        np.ones(2, np.dtype([("a", "u1"), ("b", "f8", 2)], align=True)),
    ],
    ids=["scalar", "empty", "wide", "wider", "unicode", "padded"],
)
def test_its_own_files_are_read(tmp_path, array):
    krn.buffer(array).write_npy(path := tmp_path / "a.npy")
    for found in (krn.read_npy(path).numpy(), np.load(path, max_header_size=1 << 20)):
        np.testing.assert_array_equal(found, array, strict=True)


WRONG_FILES = {
    "archive": saved(DATA[0], np.savez),
    "gzip": gzip.compress(saved(DATA[0])),
    "a pickle": pickle.dumps(DATA[0]),
    "pickled Python objects": saved(np.array([{}])),
    "empty": b"",
    "np.save did not write it": b"1,2,3\n",
    "cut short, after 500": saved(DATA)[:500],
    "cut short, after 50": saved(DATA)[:50],
    "header is damaged": saved(DATA[0]).replace(b"shape", b"sh(pe"),
    "no type for": saved(np.array(["text"])),
}


@pytest.mark.parametrize("cause", WRONG_FILES)
def test_a_wrong_file_is_named_for_what_it_is(tmp_path, cause):
    (path := tmp_path / "a.npy").write_bytes(WRONG_FILES[cause])
    with pytest.raises(krn.UsageError, match=f"a .npy file: .*{cause}"):
        krn.read_npy(path)
