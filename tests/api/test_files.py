"""Reading and writing .npy files, as they and their places really are."""

import errno
import gzip
import io
import mmap
import os
import pickle
import stat
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import krn
from krn.runtime.formats import outputs, pages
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
@pytest.mark.parametrize("name", ["a.npy", "a.h5"])
def test_no_page_has_two_writers(tmp_path, monkeypatch, axis, columns, name):
    data, writers, written, pwrite = DATA[:, :columns], defaultdict(set), Counter(), os.pwrite

    def short_write(file, contents, offset):
        size = pwrite(file, contents[: 3 * mmap.PAGESIZE], offset)
        written[threading.current_thread()] += size
        for page in range(offset // mmap.PAGESIZE, (offset + size - 1) // mmap.PAGESIZE + 1):
            writers[page].add(threading.current_thread())
        return size

    def program(communicator):
        cuts = [0, 2, data.shape[axis] * 2 // 3, data.shape[axis]]
        region = (slice(None),) * axis + (slice(*cuts[communicator.rank : communicator.rank + 2]),)
        u = krn.from_parts(data.shape, region, data[region], comm=communicator)
        if name == "a.npy":
            u.write_npy(tmp_path / name)
        else:
            krn.write_hdf5(tmp_path / name, {"step": 1, "u": u, "host": data[::2], "v": u.view[::-1]})

    monkeypatch.setattr(os, "pwrite", short_write)
    monkeypatch.setattr(plane, "SLAB_BYTES", 20_000)
    simulate(3, program)
    found = np.load(tmp_path / name) if name == "a.npy" else krn.read_hdf5(tmp_path / name, "u").numpy()
    np.testing.assert_array_equal(found, data)
    assert {len(own) for own in writers.values()} == {1}
    assert max(written.values()) < 0.7 * written.total() or columns == 7


@pytest.mark.parametrize("seed", range(12))
def test_any_split_gives_the_same_file(tmp_path, monkeypatch, seed):
    """Elements of 12 bytes lie across the edges of pages."""
    monkeypatch.setattr(pages, "PAGE_BYTES", 64)
    monkeypatch.setattr(plane, "SLAB_BYTES", 200)
    random = np.random.default_rng(seed)
    shape, ranks = tuple(random.integers(1, 9, seed % 3 + 1).tolist()), int(random.integers(2, 7))
    data = random.integers(99, size=(*shape, 3), dtype="i4").view("i4,i4,i4")[..., 0]
    regions = [tuple(slice(0, length) for length in shape)]
    while len(regions) < ranks:
        region, axis = regions.pop(random.integers(len(regions))), random.integers(len(shape))
        cut = int(random.integers(region[axis].start, region[axis].stop + 1))
        halves = slice(region[axis].start, cut), slice(cut, region[axis].stop)
        regions += [(*region[:axis], half, *region[axis + 1 :]) for half in halves]

    def program(communicator):
        u = krn.from_parts(shape, regions[communicator.rank], data[regions[communicator.rank]], comm=communicator)
        u.write_npy(tmp_path / "u.npy")
        u.view[:1].fill(0)
        u.view[::-2].write_npy(tmp_path / "v.npy")

    simulate(ranks, program)
    np.testing.assert_array_equal(np.load(tmp_path / "u.npy"), data)
    data[:1] = 0
    np.testing.assert_array_equal(np.load(tmp_path / "v.npy"), data[::-2])


@pytest.mark.parametrize("obstacle", ["another node", "no unnamed files"])
@pytest.mark.parametrize("failing", ["pwrite", "fsync", "replace", None])
def test_a_failure_on_one_rank_is_that_of_all_and_leaves_the_old_file(tmp_path, monkeypatch, obstacle, failing):
    (path := tmp_path / "a.npy").write_bytes(b"old")
    rank, culprit, works = threading.local(), 0 if failing == "replace" else 1, getattr(os, failing or "fsync")

    def fails(*arguments):
        assert len(os.listdir(tmp_path)) == 2
        if failing and rank.number == culprit:
            raise OSError(errno.ENOSPC, "No space left")
        return works(*arguments)

    def program(communicator):
        rank.number = communicator.rank
        try:
            krn.buffer(DATA, comm=communicator).view[:, ::-1].write_npy(path)
        except krn.UsageError as error:
            return str(error)

    if obstacle == "another node":
        monkeypatch.setattr(outputs, "_identity", lambda _: [rank.number])
    else:
        monkeypatch.delattr(os, "O_TMPFILE")
    monkeypatch.setattr(os, failing or "fsync", fails)
    monkeypatch.setattr(plane, "SLAB_BYTES", 50_000)
    assert simulate(3, program) == [failing and f"cannot write {path}: No space left (on rank {culprit})"] * 3
    assert os.listdir(tmp_path) == ["a.npy"]
    assert path.read_bytes() == b"old" if failing else (np.load(path) == DATA[:, ::-1]).all()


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
