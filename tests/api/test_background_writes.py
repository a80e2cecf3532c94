"""`wait=False`: snapshots, order, bounded memory, failures, exits and forks."""

import errno
import os
import signal
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import h5py
import numpy as np
import pytest

import krn
from krn.runtime.ranks import background
from support.processes import run

DATA = np.arange(60 * 3000, dtype=np.float32).reshape(60, 3000)
STEP = "kernel step(u: readwrite f32[H, W]) over (y in 0..H, x in 0..W) { u[y, x] += 1.0; }"
SLOW_DISK = """
import os, sys, time
import numpy as np, krn
fsync = os.fsync
os.fsync = lambda file: (time.sleep(0.2), fsync(file))[1]
"""


@pytest.fixture
def disk(monkeypatch):
    """No write ends until this is set."""
    is_ready, fsync = threading.Event(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (is_ready.wait(), fsync(file))[1])
    yield is_ready
    is_ready.set()
    background.wait_for_all()


def test_the_file_has_the_values_at_the_call(tmp_path, monkeypatch, backend, disk):
    step, u, host = krn.compile(STEP).step, krn.buffer(DATA), DATA.copy()
    monkeypatch.chdir(tmp_path)
    step(u)
    futures = [
        u.view[::2].write_npy("a.npy", wait=False),
        krn.write_hdf5("a.h5", {"u": u, "host": host}, wait=False),
        krn.write_vtk("a.vtkhdf", {"u": u}, wait=False),
    ]
    step(u)
    assert u[0, 0] == 2
    u.free()
    host[...] = 0
    monkeypatch.chdir("/")
    with pytest.raises(TimeoutError):
        futures[0].result(0.01)
    assert not any(future.done() or future.cancel() for future in futures)
    disk.set()
    assert [future.result() for future in wait(futures).done] == [None] * 3
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), DATA[::2] + 1)
    with h5py.File(tmp_path / "a.h5") as file, h5py.File(tmp_path / "a.vtkhdf") as image:
        np.testing.assert_array_equal([file["u"], image["VTKHDF/PointData/u"], file["host"][...] + 1], [DATA + 1] * 3)


@pytest.mark.parametrize("last", ["read", "write"])
def test_calls_on_one_file_keep_their_order(tmp_path, disk, last):
    (link := tmp_path / "link").symlink_to(path := tmp_path / "a.h5")
    futures = [krn.write_hdf5(link, {"n": number}, wait=False) for number in range(5)]
    threading.Timer(0.05, disk.set).start()
    if last == "write":
        krn.write_hdf5(path, {"n": 5})
        assert all(future.done() for future in futures)
    assert krn.read_hdf5(path, "n") == (5 if last == "write" else 4)


def test_a_slow_disk_holds_the_producer_back(tmp_path, monkeypatch, disk):
    monkeypatch.setattr(background, "QUEUED_BYTES", 3 * DATA.nbytes + 1000)
    u, futures, has_three = krn.buffer(DATA), [], threading.Event()

    def produce():
        for number in range(8):
            futures.append(u.write_npy(tmp_path / f"{number}.npy", wait=False))
            if number == 2:
                has_three.set()

    with ThreadPoolExecutor() as pool:
        producer = pool.submit(produce)
        has_three.wait(60)
        seen = wait([producer], 0.1).done, len(futures), u[0, 1]  # other threads go on
        disk.set()
    assert seen == (set(), 3, 1)
    assert [future.result() for future in futures] == [None] * 8


def test_result_raises_a_failure(tmp_path, monkeypatch):
    def fails(_):
        raise OSError(errno.ENOSPC, "No space left")

    (path := tmp_path / "a.npy").write_bytes(b"old")
    u = krn.buffer(DATA)
    monkeypatch.setattr(os, "fsync", fails)
    for target, text in {path: "No space left", tmp_path / "no/a.npy": "No such file"}.items():
        future = u.write_npy(target, wait=False)
        for _ in range(2):
            with pytest.raises(krn.UsageError, match=f"cannot write {target}: {text}"):
                future.result()
    assert (os.listdir(tmp_path), path.read_bytes()) == (["a.npy"], b"old")


def ended(script, folder):
    return run([sys.executable, "-c", SLOW_DISK + textwrap.dedent(script)], cwd=folder)


def test_an_exit_completes_the_writes_and_shows_failures(tmp_path):
    script = """
        import atexit, resource
        u = krn.full(3, 7, "i32")
        atexit.register(u.write_npy, "late.npy", wait=False)
        u.write_npy("first.npy", wait=False)
        u.write_npy("asked/a.npy", wait=False).exception()
        u.write_npy("dropped/a.npy", wait=False)
        print("still running", file=sys.stderr)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        kept = krn.zeros(2000, "u8").write_npy("large.npy", wait=False)
    """
    done = ended(script, tmp_path)
    dropped, running, kept = done.stderr.splitlines()
    assert (done.returncode, running) == (1, "still running")
    assert "cannot write dropped/a.npy" in dropped
    assert "File too large" in kept
    assert [np.load(tmp_path / name).tolist() for name in ("first.npy", "late.npy")] == [[7] * 3] * 2


def test_a_forked_child_leaves_its_parents_writes_alone(tmp_path):
    script = """
        u = krn.full(3, 7, "i32")
        failed, pending = u.write_npy("no/a.npy", wait=False), u.write_npy("parent.npy", wait=False)
        if (child := os.fork()) == 0:
            u.write_npy("child.npy", wait=False)
            try:
                pending.result()
            except krn.UsageError as error:
                print(error)
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0 and failed.exception()
    """
    done = ended(script, tmp_path)
    assert (done.returncode, "only the parent" in done.stdout) == (0, True), done.stderr
    assert sorted(os.listdir(tmp_path)) == ["child.npy", "parent.npy"]


def test_a_process_that_is_killed_leaves_only_the_old_file(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("the file system has no unnamed files")
    (tmp_path / "a.npy").write_bytes(b"old")
    script = 'os.fsync = lambda _: os.kill(os.getpid(), 9)\nkrn.zeros(9, "u8").write_npy("a.npy", wait=False)'
    assert ended(script, tmp_path).returncode == -signal.SIGKILL
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a.npy": b"old"}


@pytest.mark.slow
def test_ranks_ask_at_different_times(on_ranks, tmp_path, backend):
    script = f"""
        import errno, os, threading
        from mpi4py import MPI
        world, step, disk, fsync = MPI.COMM_WORLD, krn.compile({STEP!r}).step, threading.Event(), os.fsync
        os.fsync = lambda file: (disk.wait(), fsync(file))[1]
        u = krn.zeros((300, 500), "f32")
        futures = []
        for number in range(4):
            step.on(split=(1,))(u)
            futures.append(krn.write_hdf5("a.h5", {{"u": u}}, {{"number": number}}, wait=False))
        step(u)
        assert u[0, 0] == 5 and not futures[0].done()
        disk.set()
        if krn.rank() == 1:  # while the others sit in MPI
            futures[-1].result()
            assert os.path.exists("a.h5")
        world.Barrier()
        assert (krn.read_hdf5("a.h5", "u").numpy() == 4).all()

        def fails(file):
            raise OSError(errno.EIO, "Broken disk")

        os.fsync = fails if krn.rank() == 2 else fsync
        error = krn.write_hdf5("a.h5", {{"u": u}}, wait=False).exception()
        assert str(error) == "cannot write a.h5: Broken disk (on rank 2)"

        os.fsync = lambda file: (threading.Event().wait(0.2), fsync(file))[1]
        half = world.Split(krn.rank() // 2)
        krn.full(4, 1, "u8", comm=half).write_npy(f"half{{krn.rank() // 2}}.npy", wait=False)
        half.Free()
        u.write_npy("last.npy", wait=False)
        MPI.Finalize()
    """
    on_ranks(3, script, backend=backend)
    assert sorted(os.listdir(tmp_path)) == ["a.h5", "half0.npy", "half1.npy", "job.py", "last.npy"]
    assert (np.load(tmp_path / "last.npy") == 5).all()
    with h5py.File(tmp_path / "a.h5") as file:
        assert file.attrs["number"] == 3


def test_an_error_on_one_rank_spares_the_last_checkpoint(on_ranks, tmp_path):
    script = 'krn.full(9, 1, "u8").write_npy("a.npy", wait=False)\nassert krn.rank() == 0\nkrn.sync()'
    assert "AssertionError" in on_ranks(2, SLOW_DISK.replace("0.2", "0.6") + script, succeeds=False)
    assert np.load(tmp_path / "a.npy").tolist() == [1] * 9


def test_an_mpi_without_threads_writes_at_once(on_ranks):
    script = """
        u = krn.full(9, 1, "u8")
        assert u.write_npy("a.npy", wait=False).done() and np.load("a.npy").all()
        u.write_npy("no/a.npy", wait=False)
        print("went on")
    """
    output = on_ranks(2, script, succeeds=False, env={"MPI4PY_RC_THREAD_LEVEL": "funneled"})
    assert "went on" in output
    assert "nothing asked for its result(): cannot write no/a.npy" in output
