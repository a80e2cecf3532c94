"""Time loops and chains as pipelines, in tiles so small that they have many edges."""

import mmap
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest

import krn
from krn.backends.cpu import spares
from krn.backends.cpu.device import CpuDevice
from krn.backends.cpu.memory import free_bytes
from krn.backends.portable import portable_target
from krn.compiler.formula import evaluate
from krn.dsl.layout import dtype_of
from support.exported import Twins
from support.simulated_ranks import simulate

SOURCE = Path(__file__).with_name("stencils.krn")
NAMES = [line.split()[1].partition("(")[0] for line in SOURCE.read_text().splitlines() if line.startswith("program")]
REASONS = {
    "keeps_transposed": "no fixed distance",
    "keeps_sliding": "several positions",
    "keeps_own_store": "has stored",
    "keeps_forgetful": "no turn needs",
}


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setenv("KRN_TEST_TILES", "3,8")


def arguments(program, height=21, width=19):
    random, given = np.random.default_rng(0), {}
    for own in program.specialize().signature.accessors:
        shape, dtype = [evaluate(dim, {"H": height, "W": width}) for dim in own.dims], dtype_of(own.element)
        given[own.name] = random.random([*shape, dtype.itemsize // 4], np.float32).view(dtype)[..., 0].copy()
    return given


def result(program, given, steps):
    given = deepcopy(given)
    program(**given, steps=steps)
    return {name: array.tobytes() for name, array in given.items()}


@pytest.mark.parametrize("name", NAMES)
def test_the_bits_are_those_of_the_launches(name, tiled):
    fused, plain = (krn.load(SOURCE, fuse=fuse)[name] for fuse in (True, False))
    for steps in (0, 1, 7, 12):
        assert result(fused, arguments(plain), steps) == result(plain, arguments(plain), steps), steps
    notes = [note.text for note in fused.specialize().fused(portable_target("cpu")).program.notes]
    assert bool(tiled) != (name in REASONS), notes
    assert any(REASONS.get(name, "") in note for note in notes)


@pytest.mark.parametrize("name", ["unlike_edges", "backwards", "periodic", "pulsed", "chain_in_place", "pointwise"])
def test_ranks_give_the_same_bits(name, tiled):
    plain = krn.load(SOURCE, fuse=False)[name]

    def on_ranks(communicator):
        given = {name: krn.buffer(array, comm=communicator) for name, array in arguments(plain).items()}
        krn.load(SOURCE)[name](**given, steps=14)
        return {name: buffer.numpy().tobytes() for name, buffer in given.items()}

    assert simulate(4, on_ranks) == [result(plain, arguments(plain), 14)] * 4
    assert tiled


def test_a_turn_that_faults_is_reported_as_without_fusion():
    reports = []
    for fuse in (True, False):
        program = krn.load(SOURCE, fuse=fuse).periodic
        with pytest.raises(krn.KernelFault) as fault:
            program(**(given := arguments(program)), steps=41)
        reports.append((str(fault.value), given["u"].tobytes()))
    assert reports[0] == reports[1]


@pytest.mark.parametrize(("recorded", "rounds"), [(1, 33), (33, 1), (11, 3)])
def test_a_recording_is_tiled(recorded, rounds, tiled):
    found = []
    for fuse in (True, False):
        smooth, start = krn.load(SOURCE, fuse=fuse).smooth, np.random.default_rng(0).random((21, 19), np.float32)
        u, v = krn.buffer(start), krn.buffer(start)
        with krn.record() as recording:
            for _ in range(recorded):
                smooth(u, v)
                smooth(v, u)
        recording.replay(rounds)
        found.append((u.numpy().tobytes(), v.numpy().tobytes()))
    assert found[0] == found[1]
    assert len(set(tiled)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unlike_edges", "ghosts"])
def test_an_exported_loop_is_tiled(name, tmp_path):
    with Twins(SOURCE.read_text(), "cpu", tmp_path, only=name) as twins:
        twins.compare(name, **arguments(twins.module[name]), steps=9)
    assert "_tiled" in (tmp_path / "sim.c").read_text()


def test_a_recorded_fill_is_not_lost():
    u, v, other = (krn.full((21, 19), 1.0, "f32") for _ in range(3))
    smooth = krn.load(SOURCE).smooth
    with krn.record() as recording:
        other.fill(2.0)
        smooth(u, v)
        smooth(v, u)
    recording.replay(30)
    assert (other.numpy() == 2).all()


def test_a_launch_that_never_runs_lends_the_pipeline_no_shapes(tmp_path):
    (path := tmp_path / "unlike.krn").write_text(f"""{SOURCE.read_text()}
        program unlike(a: read f32[M, N] border zero, u: readwrite f32[H, W] border zero, steps: i64) {{
            buffer v: f32[H, W];
            for t in 0..steps {{
                if M == H && N == W {{ smooth(a, u); }}
                smooth(u, v);
                smooth(v, u);
            }}
        }}""")
    random = np.random.default_rng(0)
    for shape in ((21, 19), (5, 40)):
        given = {"a": random.random(shape, np.float32), "u": random.random((21, 19), np.float32)}
        fused, plain = (result(krn.load(path, fuse=fuse).unlike, given, 7) for fuse in (True, False))
        assert fused == plain


def test_without_room_for_shadows_the_launches_run_as_they_are(monkeypatch, tiled):
    program = krn.load(SOURCE).ghosts
    given = arguments(program, 1100, 1000)
    monkeypatch.setattr(CpuDevice, "free_bytes", lambda _: 3 * given["u"].nbytes)
    short = result(program, given, 9)
    assert not tiled
    monkeypatch.setattr(CpuDevice, "free_bytes", lambda _: 4 * given["u"].nbytes)  # `u` has its pages already
    assert result(program, given, 9) == short
    assert tiled


def test_one_rank_without_room_decides_for_all(monkeypatch, tiled):
    answers = [1 << 40, 0]
    monkeypatch.setattr(CpuDevice, "free_bytes", lambda _: answers.pop())
    program = krn.load(SOURCE).unlike_edges
    simulate(2, lambda communicator: program(*(krn.zeros((1100, 1000), "f32", comm=communicator) for _ in range(2)), 9))
    assert not answers
    assert not tiled


def test_free_memory_is_the_least_that_the_system_and_the_control_groups_leave(tmp_path):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return free_bytes(tmp_path)

    system = "MemAvailable:  900 kB\nCommitLimit:  1000 kB\nCommitted_AS:  300 kB\n"
    assert write({"proc/meminfo": system, "proc/sys/vm/overcommit_memory": "0\n"}) == 900 << 10
    assert write({"proc/sys/vm/overcommit_memory": "2\n"}) == 700 << 10
    group = {"memory.max": "5000\n", "memory.current": "4000\n", "memory.stat": "anon 1\ninactive_file 500\n"}
    mount = {"proc/self/cgroup": "0::/job/step\n", "proc/self/mountinfo": "1 0 0:1 / /groups rw - cgroup2 none rw\n"}
    assert write(mount | {f"groups/job/{name}": text for name, text in group.items()}) == 1500


def test_an_argument_without_pages_counts_against_the_room(monkeypatch, tiled):
    program, untouched = (
        krn.load(SOURCE).ghosts,
        np.frombuffer(mmap.mmap(-1, 4_400_000), np.float32).reshape(1100, 1000),
    )
    monkeypatch.setattr(CpuDevice, "free_bytes", lambda _: 4 * untouched.nbytes)
    program(untouched, 9)
    assert not tiled


def test_a_later_call_takes_the_temporaries_of_the_last(monkeypatch):
    program, blocks, allocate = krn.load(SOURCE).ghosts, [], CpuDevice.allocate
    monkeypatch.setattr(CpuDevice, "allocate", lambda *given: blocks.append(allocate(*given)) or blocks[-1])
    given = arguments(program, 600, 500)
    assert result(program, given, 9) == result(program, given, 9)
    owners = [id(own.owner) for own in blocks if own.size == given["u"].nbytes]
    assert len(owners) == 2 * len(set(owners)) > 0


def test_spare_blocks_are_bounded_in_size_and_in_time(monkeypatch):
    monkeypatch.setattr(spares, "free_bytes", lambda: 100 << 20)
    kept, blocks = spares.Spares(), [np.empty(40 << 20, np.uint8) for _ in range(3)]
    for block in blocks:
        kept.give(block)
    assert kept.bytes == 80 << 20
    assert kept.take(39 << 20) is blocks[1]
    assert kept.take(20 << 20) is None
    assert kept.bytes == 0
    kept.give(blocks[0])
    monkeypatch.setattr(spares, "_SECONDS", 0)
    kept._expire()
    assert kept.bytes == 0


def test_a_tile_in_place_stores_nothing_that_another_loads(tiled):
    """Long rows would begin on cache lines, and these arrays have theirs at different positions."""
    source = """program swing(p: readwrite f32[N], q: readwrite f32[N], seen: write f32[7, N]) {
        for t in 0..7 {
            over (i in 0..N) { p[i] -= 0.1 * q[i]; q[i] += 0.1 * p[i]; }
            over (i in 0..N / 9) { seen[t, i] = p[9 * i]; }
        }
    }"""
    found = []
    for fuse in (True, False):
        both = np.random.default_rng(0).random(2005, np.float32)
        seen = np.zeros((7, 1000), np.float32)
        krn.compile(source, fuse=fuse, backend="cpu").swing(both[:1000], both[1005:], seen)
        found.append((both.tobytes(), seen.tobytes()))
    assert found[0] == found[1]
    assert tiled
