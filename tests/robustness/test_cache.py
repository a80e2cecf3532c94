"""Whatever state the compile cache is in, a program gives its answer."""

import stat
import subprocess
import sys

import pytest

from support.processes import output_of

SCRIPT = """
import numpy as np, krn
y = krn.compile("kernel k(x: read i64[N], y: write i64[N]) over (i in 0..N) { y[i] = 3 * x[i]; }").k(np.arange(4))
print(y.tolist(), krn.stats()["compiles"])
"""
COLD, WARM = "[0, 3, 6, 9] 1\n", "[0, 3, 6, 9] 0\n"


def run(cache, before=""):
    return output_of([sys.executable, "-c", before + SCRIPT], env={"KRN_CACHE_DIR": cache})


def test_a_second_process_compiles_nothing_and_the_cache_is_private(backend, tmp_path):
    cache = tmp_path / "cache"
    assert [run(cache), run(cache)] == [COLD, WARM]
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (cache, *cache.iterdir())} == {0}


@pytest.mark.slow
@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-9] + b"corrupted"),
        lambda path: path.chmod(0o666),
    ],
    ids=["truncated", "empty", "corrupt", "writable by others"],
)
def test_a_spoiled_entry_is_made_again(tmp_path, spoil):
    run(tmp_path)
    for path in tmp_path.iterdir():
        spoil(path)
    assert [run(tmp_path), run(tmp_path)] == [COLD, WARM]


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    assert run(tmp_path / "file" / "cache") == COLD


def test_a_full_disk_leaves_no_partial_entry(tmp_path):
    assert run(tmp_path, "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))") == COLD
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_sixteen_processes_start_cold_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("KRN_CACHE_DIR", str(tmp_path))
    jobs = [subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, text=True) for _ in range(16)]
    assert {job.communicate()[0] for job in jobs} <= {COLD, WARM}
    assert run(tmp_path) == WARM
