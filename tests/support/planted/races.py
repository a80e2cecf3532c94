"""Two accesses to one element, one of them a store, that nothing orders. Each case has just one such pair."""

import numpy as np

from support.planted.case import Either, N, cases_of, indices, ones, planted

CASES, case = cases_of("race")

SCATTER = """
kernel k<T>(to: read i32[N], value: T, y: write T[N]) over (i in 0..N) {
    y[to[i]] = value;  // here
}"""
case("equal stores by neighbours", {(4,), (5,)}, (5,), SCATTER, to=indices(4, 5), value=1.0, y=ones())
FAR = planted(np.arange(100_000, dtype="i4"), 99_999, 3)
case("stores from far apart", {(3,), (99_999,)}, (3,), SCATTER, to=FAR, value=1.0, y=ones(100_000))
case("stores to one byte of a word", {(8,), (9,)}, (9,), SCATTER, to=indices(8, 9), value=1, y=ones(dtype="u1"))

IN_PLACE = """
kernel k(origin: read i32[N], a: readwrite f32[N]) over (i in 0..N) {
    let old = a[origin[i]];  // here
    a[i] = old + 1.0;  // here
}"""
case("a load of an earlier item's store", {(2,), (40,)}, (2,), IN_PLACE, a=ones(), origin=indices(40, 2))
case("a load of a later item's store", {(2,), (40,)}, (40,), IN_PLACE, a=ones(), origin=indices(2, 40))

case("an update that is not indivisible", {(1,), (60,)}, (60,), """
kernel k(bin: read i32[N], counts: readwrite i32[N]) over (i in 0..N) {
    counts[bin[i]] <<= 1;  // here
}""", bin=indices(1, 60), counts=ones(dtype="i4"))  # fmt: skip

case("updates with two operators", {(1,), (60,)}, (60,), """
kernel k(bin: read i32[N], counts: readwrite i32[N]) over (i in 0..N) {
    if i < 32 { counts[bin[i]] += 1; } else { counts[bin[i]] *= 2; }  // here
}""", bin=indices(1, 60), counts=ones(dtype="i4"))  # fmt: skip

case("a load of what another updates", {(1,), (60,)}, (60,), """
kernel k(bin: read i32[N], counts: readwrite i32[N], y: write i32[N]) over (i in 0..N) {
    if i < 32 { counts[bin[i]] += 1; }  // here
    else { y[i] = counts[i]; }  // here
}""", bin=indices(1, 60), counts=ones(dtype="i4"), y=ones(dtype="i4"))  # fmt: skip

case("rows that overlap", {(0, 7), (1, 0)}, (7,), """
kernel k(pitch: i64, flat: write f32[M]) over (y in 0..2, x in 0..8) {
    flat[y * pitch + x] = 1.0;  // here
}""", pitch=Either(7, 8), flat=ones(16))  # fmt: skip

case("one field of a struct", {(0,), (1,)}, (0,), """
struct Pair { key: i32, weight: i32 }
kernel k(use_key: read bool[2], pairs: write Pair[1]) over (i in 0..2) {
    if use_key[i] { pairs[0].key = 1; } else { pairs[0].weight = 2; }  // here
}""", use_key=planted(np.array([True, False]), 1, True))  # fmt: skip

case("a missing barrier after a store", {(16,), (21,)}, (0,), """
kernel k(synced: bool, reader: i64, y: write f32[N]) over (i in 0..N) group (16) {
    local tile: f32[16];
    tile[local_id(0)] = 0.0;
    barrier();
    tile[local_id(0)] = 1.0;  // here
    if synced { barrier(); }
    if i == reader { y[i] = tile[0]; }  // here
}""", synced=Either(False, True), reader=21, y=ones())  # fmt: skip

case("a missing barrier before a store", {(35,), (41,)}, (3,), """
kernel k(synced: bool, reader: i64, n: i64, y: write f32[N]) over (i in 0..N) group (16) {
    local tile: f32[n];
    tile[local_id(0)] = 1.0;
    barrier();
    if i == reader { y[i] = tile[3]; }  // here
    if synced { barrier(); }
    tile[local_id(0)] = 2.0;  // here
}""", synced=Either(False, True), reader=41, n=16, y=ones())  # fmt: skip

case("two stores to a local array", {(50,), (51,)}, (3,), """
kernel k(to: read i32[N], y: write f32[N]) over (i in 0..N) group (16) {
    local tile: f32[16];
    tile[to[i] % 16] = 1.0;  // here
    barrier();
    y[i] = tile[0];
}""", to=indices(50, 51))  # fmt: skip

case("a barrier does not order two groups", {(15,), (16,)}, (16,), """
kernel k(other: read i32[N], a: readwrite f32[N], y: write f32[N]) over (i in 0..N) group (16) {
    a[i] = 1.0;  // here
    barrier();
    y[i] = a[other[i]];  // here
}""", other=planted(np.arange(N, dtype="i4") ^ 1, 15, 16), a=ones())  # fmt: skip

case("an atomic against a plain load", {(2,), (9,)}, (0,), """
kernel k(synced: bool, adder: i64, reader: i64, y: write i32[N]) over (i in 0..N) group (16) {
    local count: i32[1];
    if local_id(0) == 0 { count[0] = 0; }
    barrier();
    if i == adder { atomic_add(count[0], 1); }  // here
    if synced { barrier(); }
    if i == reader { y[i] = count[0]; }  // here
}""", synced=Either(False, True), adder=2, reader=9, y=ones(dtype="i4"))  # fmt: skip
