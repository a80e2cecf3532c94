"""Reads of elements that nothing has written."""

from support.planted.case import Either, Empty, N, cases_of, ones, planted, zeros_but

CASES, case = cases_of("uninitialized")

case("a buffer that was never filled", (0,), (0,), """
kernel k(x: read f32[N], y: write f32[N]) over (i in 0..N) {
    y[i] = x[i];  // here
}""", x=Either(Empty(N), ones()))  # fmt: skip

case("an if without its else", (21,), (21,), """
kernel keep(x: read f32[N], kept: write f32[N]) over (i in 0..N) { if x[i] > 0.0 { kept[i] = x[i]; } }
kernel total(kept: read f32[N], s: reduce(+) f32) over (i in 0..N) {
    s += kept[i];  // here
}""", x=planted(ones(), 21, -1), kept=Empty(N))  # fmt: skip

case("the edge of a stencil", (1, 1), (0, 1), """
kernel fill(a: write f32[H, W], first: i64) over (y in first..H, x in 0..W) { a[y, x] = 1.0; }
kernel smooth(a: read f32[H, W], b: write f32[H, W]) over (y in 1..H - 1, x in 1..W - 1) {
    b[y, x] = a[y - 1, x] + a[y + 1, x];  // here
}""", a=Empty((9, 11)), first=Either(1, 0))  # fmt: skip

case("an accumulator that was not cleared", (0,), (0,), """
kernel k(x: read f32[N], y: readwrite f32[N]) over (i in 0..N) {
    y[i] «+= | =» x[i];  // here
}""", x=ones(), y=Empty(N))  # fmt: skip

case("a gap between strided stores", (7,), (15,), """
kernel fill(x: write f32[M]) over (i in 0..M / 2) { x[2 * i] = 1.0; }
kernel take(x: read f32[M], odd: read i32[N], y: write f32[N]) over (i in 0..N) {
    y[i] = x[2 * i + odd[i]];  // here
}""", x=Empty(2 * N), odd=zeros_but(7, 1))  # fmt: skip

case("one component of a vector", (0,), (0, 2), """
kernel fill(pos: write f32[N, 3], axes: i64) over (i in 0..N) { for c in 0..axes { pos[i, c] = 1.0; } }
kernel height(pos: read f32[N, 3], y: write f32[N]) over (i in 0..N) {
    y[i] = pos[i, 2];  // here
}""", pos=Empty((N, 3)), axes=Either(2, 3))  # fmt: skip

case("a counter that was not cleared", (0,), (0,), """
kernel k(next: atomic i32[1], ticket: write i32[N]) over (i in 0..N) {
    ticket[i] = atomic_add(next[0], 1);  // here
}""", next=Either(Empty(1, "i32"), ones(1, dtype="i4")), ticket=ones(1, dtype="i4"))  # fmt: skip

case("the padding of a tile", (48,), (15,), """
kernel k(x: read f32[M], y: write f32[N]) over (i in 0..N) group (16) {
    local tile: f32[16];
    if i < M { tile[local_id(0)] = x[i]; }
    barrier();
    y[i] = tile[15 - local_id(0)];  // here
}""", x=Either(ones(N - 1), ones()), y=ones())  # fmt: skip

case("what the group before left in local memory", (16,), (0,), """
kernel k(n: i64, writers: i64, y: write f32[N]) over (i in 0..N) group (16) {
    local tile: f32[n];
    if group_id(0) < writers { tile[local_id(0)] = 1.0; }
    barrier();
    y[i] = tile[local_id(0)];  // here
}""", n=16, writers=Either(1, 4), y=ones())  # fmt: skip
