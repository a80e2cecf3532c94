"""Indices outside their axis."""

import numpy as np

from support.planted.case import Either, N, Slots, cases_of, indices, ones, planted, zeros_but

CASES, case = cases_of("out-of-bounds")

GATHER = """
kernel k<I>(x: read f32[M], at: read I[N], y: write f32[N]) over (i in 0..N) {
    y[i] = x[at[i]];  // here
}"""
case("load one past the end", (17,), (N,), GATHER, x=ones(), at=indices(17, N))
case("load before the start", (0,), (-1,), GATHER, x=ones(), at=indices(0, -1))
case("load far away", (63,), (2**31 - 1,), GATHER, x=ones(), at=indices(63, 2**31 - 1))
case("the lowest of several", (9,), (70,), GATHER, x=ones(), at=indices([50, 9, 31], [90, 70, 80]))
case("an index that is inside in 32 bits", (5,), (2**32 + 5,), GATHER, x=ones(), at=indices(5, 2**32 + 5, "i8"))
case("an offset in bytes that wraps", (6,), (2**62,), GATHER, x=ones(), at=indices(6, 2**62, "i8"))
case("a u64 index", (7,), (2**64 - 1,), GATHER, x=ones(), at=indices(7, 2**64 - 1, "u8"))
case("load from an empty buffer", (0,), (0,), GATHER, x=Either(ones(0), ones(1)), at=np.zeros(N, "i4"))

SHIFT = """
kernel k(y: write f32[M], d: i64, n: i64) over (i in 0..n) {
    y[i + d] = 1.0;  // here
}"""
case("store one past the end", (63,), (N,), SHIFT, y=ones(), d=Either(1, 0), n=N)
case("store before the start", (0,), (-1,), SHIFT, y=ones(), d=Either(-1, 0), n=N)
case("store far away", (0,), (2**28,), SHIFT, y=ones(), d=Either(2**28, 0), n=N)
case("store in a ragged tail", (66,), (66,), SHIFT, y=ones(66), d=0, n=Either(67, 66))

ROWS = """
kernel k(a: read f32[H, W], dy: i64, dx: i64, b: write f32[P, Q]) over (y in 0..P, x in 0..Q) {
    b[y, x] = a[y + dy, x + dx];  // here
}"""
case("into the next row", (0, 18), (1, 20), ROWS, a=ones(6, 20), b=ones(4, 19), dy=1, dx=Either(2, 1))
case("into the row before", (0, 0), (1, -1), ROWS, a=ones(6, 20), b=ones(4, 19), dy=1, dx=Either(-1, 0))
case("past the last row", (3, 0), (6, 0), ROWS, a=ones(6, 20), b=ones(4, 19), dy=Either(3, 2), dx=0)

case("a guard that is off by one", (40,), (40,), """
kernel k(x: read f32[M], y: write f32[N]) over (i in 0..N) {
    if i «<= | <» M { y[i] = x[i]; }  // here
}""", x=ones(40), y=ones())  # fmt: skip

case("a guard after its access", (8,), (N,), """
kernel k(x: read f32[M], at: read i32[N], y: write bool[N]) over (i in 0..N) {
    y[i] = «x[at[i]] > 0.0 && at[i] < M | at[i] < M && x[at[i]] > 0.0»;  // here
}""", x=ones(), at=indices(8, N).faulty)  # fmt: skip

case("swapped axes", (0, 4), (4, 0), """
kernel k(a: read f32[H, W], b: write f32[P, Q]) over (y in 0..P, x in 0..Q) {
    b[y, x] = a[x, y];  // here
}""", a=Either(ones(4, 9), ones(9, 4)), b=ones(4, 9))  # fmt: skip

case("the middle of three axes", (1, 2, 3), (1, 4, 3), """
kernel k(a: read f32[D, H, W], up: read i32[D, H, W], b: write f32[D, H, W]) over (z in 0..D, y in 0..H, x in 0..W) {
    b[z, y, x] = a[z, y + up[z, y, x], x];  // here
}""", a=ones(3, 4, 5), up=zeros_but((1, 2, 3), 2, (3, 4, 5)))  # fmt: skip

case("an index that wraps in its type", (28,), (-128,), """
kernel k(x: read f32[M], base: i8, y: write f32[N]) over (i in 0..N) {
    y[i] = x[i8(i) + base];  // here
}""", x=ones(300), base=Either(100, 60), y=ones())  # fmt: skip

case("an index from an infinity", (3,), (2**31 - 1,), """
kernel k(x: read f32[M], place: read f32[N], y: write f32[N]) over (i in 0..N) {
    y[i] = x[i32(place[i])];  // here
}""", x=ones(), place=planted(ones(), 3, np.inf))  # fmt: skip

case("in a sum", (6,), (N,), """
kernel k(ends: read i32[R + 1], x: read f32[M], y: write f32[R]) over (r in 0..R) {
    y[r] = sum(x[j] for j in ends[r]..ends[r + 1]);  // here
}""", x=ones(), y=ones(7), ends=planted(np.int32([0, 3, 3, 9, 30, 31, 40, N]), 7, N + 1))  # fmt: skip

case("in a loop with a step", (1,), (N,), """
kernel k(x: read f32[M], last: i64, y: write f32[N]) over (i in 0..N) {
    var s = 0.0;
    for j in i..last step 3 { s += x[j]; }  // here
    y[i] = s;
}""", x=ones(), last=Either(N + 1, N), y=ones(3))  # fmt: skip

case("a search with no end marker", (0,), (N,), """
kernel k(text: read u8[M], length: write i64[N]) over (i in 0..N) {
    var j = i;
    while text[j] != 10 { j += 1; }  // here
    length[i] = j - i;
}""", text=Either(ones(dtype="u1"), np.uint8([1] * 63 + [10])), length=ones(5, dtype="i8"))  # fmt: skip

case("a broken list", (2,), (99,), """
kernel k(next: read i32[N], hops: write i32[N]) over (i in 0..N) {
    var at = i32(i);
    var n: i32 = 0;
    while at != -1 { at = next[at]; n += 1; }  // here
    hops[i] = n;
}""", next=planted(np.int32([1, -1, 3, 4, -1]), 4, 99))  # fmt: skip

case("in a function", (12,), (N,), """
fn look_up(table: read f32[R], j: i32) -> f32 {
    return table[j];  // here
}
kernel k(x: read f32[M], at: read i32[N], y: write f32[N]) over (i in 0..N) { y[i] = look_up(x, at[i]); }
""", x=ones(), at=indices(12, N))  # fmt: skip

case("a field of a struct", (4,), (N,), """
struct Pair { key: i32, weight: f64 }
kernel k(pairs: readwrite Pair[M], at: read i32[N]) over (i in 0..N) {
    pairs[at[i]].weight = 2.0;  // here
}""", pairs=np.zeros(N, np.dtype([("key", "i4"), ("weight", "f8")], align=True)), at=indices(4, N))  # fmt: skip

case("a row as a fixed array", (2,), (N, 0), """
kernel k(pos: read f32[M, 3], at: read i32[N], y: write f32[N]) over (i in 0..N) {
    y[i] = norm(pos[at[i]]);  // here
}""", pos=ones(N, 3), at=indices(2, N))  # fmt: skip

case("a bin that does not exist", (33,), (16,), """
kernel k(x: read u8[N], counts: reduce(+) u32[16]) over (i in 0..N) {
    counts[x[i]] += 1;  // here
}""", x=zeros_but(33, 16, dtype="u1"))  # fmt: skip

case("an atomic", (21,), (-2,), """
kernel k(at: read i32[N], counts: atomic i32[M], old: write i32[N]) over (i in 0..N) {
    old[i] = atomic_add(counts[at[i]], 1);  // here
}""", at=zeros_but(21, -2), counts=ones(4, dtype="i4"))  # fmt: skip

case("a border on an empty axis", (0,), (0,), """
kernel k(x: read f32[M] border clamp, y: write f32[N]) over (i in 0..N) {
    y[i] = x[i];  // here
}""", x=Either(ones(0), ones(1)), y=ones())  # fmt: skip

case("load from a constant table", (10,), (3,), """
const WEIGHTS: f32[3] = [1.0, 2.0, 4.0];
kernel k(at: read i32[N], y: write f32[N]) over (i in 0..N) {
    y[i] = WEIGHTS[at[i]];  // here
}""", at=zeros_but(10, 3))  # fmt: skip

case("store to a fixed array", (11,), (1, 3), """
kernel k(at: read i32[N], y: write f32[N]) over (i in 0..N) {
    var m: f32[3, 3];
    m[1, at[i]] = 1.0;  // here
    y[i] = m[2, 0] + m[1, 0];
}""", at=zeros_but(11, 3))  # fmt: skip

case("store to a local array", (37,), (16,), """
kernel k(skew: read i32[N], y: write f32[N]) over (i in 0..N) group (16) {
    local tile: f32[16];
    tile[local_id(0) + skew[i]] = 1.0;  // here
    barrier();
    y[i] = tile[15 - local_id(0)];
}""", skew=zeros_but(37, 11))  # fmt: skip

case("load from a tile of two axes", (5, 2), (1, -1), """
kernel k(skew: read i32[H, W], b: write f32[H, W]) over (y in 0..H, x in 0..W) group (4, 4) {
    local tile: f32[4, 4];
    tile[local_id(0), local_id(1)] = 1.0;
    barrier();
    b[y, x] = tile[local_id(0), local_id(1) + skew[y, x]];  // here
}""", skew=zeros_but((5, 2), -3, (8, 8)))  # fmt: skip

case("one dynamic local array into the next", (15,), (15,), """
kernel k(n: i64, y: write f32[N]) over (i in 0..N) group (16) {
    local first: f32[n];
    local second: f32[16];
    first[local_id(0)] = 1.0;  // here
    second[local_id(0)] = 2.0;
    barrier();
    y[i] = first[0] + second[0];
}""", n=Either(15, 16), y=ones())  # fmt: skip

case("an atomic on a local array", (50,), (4,), """
kernel k(at: read i32[N], y: write i32[N]) over (i in 0..N) group (16) {
    local bins: i32[4];
    if local_id(0) < 4 { bins[local_id(0)] = 0; }
    barrier();
    atomic_add(bins[at[i]], 1);  // here
    barrier();
    y[i] = bins[0];
}""", at=zeros_but(50, 4))  # fmt: skip

case("a fault before a barrier in a loop", (19,), (N,), """
kernel k(x: read f32[M], at: read i32[N], y: write f32[N]) over (i in 0..N) group (16) {
    var s = 0.0;
    for round in 0..3 {
        s += group_sum(x[at[i]]);  // here
    }
    y[i] = s;
}""", x=ones(), at=indices(19, N))  # fmt: skip

SPANS = """
kernel k(first: read i64[N], last: read i64[N], x: read f32[M], at: i64, y: write f32[N]) over (i in 0..N) {
    let row = x[first[i]..last[i]]; y[i] = row[at];  // here
}"""
FIRST = np.int64([0, 8, 16, 24])
case("inside the buffer, outside the span", (0,), (8,), SPANS, first=FIRST, last=FIRST + 8, x=ones(), at=Either(8, 7))
case("a span that leaves its buffer", (3,), (24,), SPANS, first=FIRST, last=planted(FIRST + 8, 3, 65), x=ones(), at=0)
case(
    "a span that ends before it begins", (2,), (16,), SPANS, first=FIRST, last=planted(FIRST + 8, 2, 9), x=ones(), at=0
)

case("an id that is none", (1,), (2**32 - 1,), """
id Material;
kernel k(which: read Material[N], density: read f32[M by Material], y: write f32[N]) over (i in 0..N) {
    y[i] = density[which[i]];  // here
}""", which=zeros_but(1, 2**32 - 1, dtype="u4"), density=ones(3))  # fmt: skip

case("slots that a stack refused", (0,), (0,), """
kernel k(n: i64, s: push i64[]) over (i in 0..1) {
    let slots = s.alloc(n);
    slots[0] = 7;  // here
}""", n=Either(9, 8), s=Slots(8))  # fmt: skip
