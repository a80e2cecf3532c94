"""What address-based sanitizers leave out: very many groups, dynamic local memory, every kind of memory, and queues."""

import numpy as np
import pytest

import krn

GROUPS = 1 << 24
SWAP = """
kernel swap(n: i64, culprit: i64, by: i64, sums: write u8[G]) over (i in 0..2 * G) group (2) {
    local pair: u8[n];
    pair[local_id(0) + (i == culprit ? by : 0)] = 1;
    barrier();
    if local_id(0) == 0 { sums[group_id(0)] = pair[0] + pair[1]; }
}
kernel total(sums: read u8[G], all: reduce(+) i64) over (i in 0..G) { all += i64(sums[i]); }
"""


def fault_of(action):
    with pytest.raises(krn.KernelFault) as caught:
        action()
        krn.sync()
    return caught.value


@pytest.mark.slow
@pytest.mark.parametrize("check", ["bounds", "full"])
def test_a_fault_in_the_last_of_2_to_the_24_groups(backend, check):
    mod, sums, last = krn.compile(SWAP, check=check), krn.zeros(GROUPS, "u8"), 2 * GROUPS - 1
    mod.swap(2, last, 0, sums)
    assert krn.compile(SWAP).total(sums).item() == 2 * GROUPS
    if check == "bounds":
        fault = fault_of(lambda: mod.swap(2, last, 1, sums))
        assert (fault.kind, fault.name, fault.index, fault.item) == ("out-of-bounds", "pair", (2,), (last,))
    else:
        fault = fault_of(lambda: mod.swap(2, last, -1, sums))
        assert fault.kind in ("race", "uninitialized")  # both store to pair[0], and so none to pair[1]
        assert (fault.name, fault.item[0] // 2) == ("pair", GROUPS - 1)


@pytest.mark.parametrize("memory", ["device", "host", "shared"])
def test_marks_follow_a_buffer_between_the_host_and_kernels(backend, memory):
    mod = krn.compile("kernel k(x: read f32[N], s: reduce(+) f32) over (i in 0..N) { s += x[i]; }", check="full")
    x = krn.empty(50, "f32", memory=memory)
    x[:30], x[31:] = 1, 1
    assert fault_of(lambda: mod.k(x)).index == (30,)
    x[30] = 1
    assert mod.k(x).item() == 50


def test_bounds_finds_a_certain_read_of_what_was_never_written(backend):
    mod = krn.compile("kernel k(x: read f32[N], y: write f32[N]) over (i in 0..N) { y[i] = x[i]; }")
    x = krn.empty(50, "f32")
    x[:40] = 1
    fault = fault_of(lambda: mod.k(x))
    assert (fault.kind, fault.index) == ("uninitialized", (40,))


def test_a_fault_among_queued_launches_names_its_own(backend):
    mod = krn.compile("""
        kernel first(at: read i32[N], y: write f32[N]) over (i in 0..N) { y[at[i]] = 1.0; }
        kernel second(at: read i32[N], z: write f32[N]) over (i in 0..N) { z[at[i]] = 2.0; }""")
    good, late, early = (krn.buffer(np.int32(at)) for at in ([0, 1, 2], [0, 1, 7], [9, 1, 2]))

    def launches():
        mod.first(good)
        mod.second(late)
        mod.first(early)

    fault = fault_of(launches)
    assert (fault.kernel, fault.name, fault.index, fault.item) == ("second", "z", (7,), (2,))
    assert mod.first(good).numpy().tolist() == [1, 1, 1]


@pytest.mark.parametrize("check", ["bounds", "full"])
def test_barriers_are_kept_where_only_some_of_a_group_may_read_their_count(backend, check):
    source = """
        kernel k(n: read i64[M] @ [i - 8..i + 8], j: i64, y: write i64[N]) over (i in 0..N) group (8) {
            var total = 0;
            for turn in 0..n[j] { total += group_sum(i); }
            y[i] = total;
        }
    """
    with pytest.raises(krn.KernelFault) as caught:
        krn.compile(source, check=check).k(np.full(16, 3), j=4, N=16)
    assert (caught.value.kind, caught.value.item, caught.value.count) == ("outside-window", (13,), 3)
