"""Accesses inside their buffer, but outside the window that was declared."""

import numpy as np

from support.planted.case import N, cases_of, ones, planted, zeros_but

CASES, case = cases_of("outside-window")

HOP = """
kernel k(x: read f32[N] @ WINDOW, hop: read i32[N], y: write f32[N]) over (i in 0..N) {
    y[i] = x[i + hop[i]];  // here
}"""
for name, window, place, hop, allowed in [
    ("not its own element", "one_to_one", 30, 1, 0),
    ("past its neighbour", "neighborhood(1)", 10, -2, -1),
    ("the wrong side of a box", "[i..i + 3]", 20, -1, 2),
    ("before the border maps it", "neighborhood(1) border wrap", 0, -2, -1),
]:
    hops = planted(zeros_but(place, allowed).faulty, place, hop)
    case(name, (place,), (place + hop,), HOP.replace("WINDOW", window), x=ones(), hop=hops)

case("a store outside its window", (3,), (8,), """
kernel k(odd: read i32[N], y: write f32[2 * N] @ [2 * i..2 * i + 2]) over (i in 0..N) {
    y[2 * i + odd[i]] = 1.0;  // here
}""", odd=planted(ones(dtype="i4"), 3, 2))  # fmt: skip

case("another row of a slice", (2, 5), (3, 0), """
kernel k(a: read f32[H, W] @ slice(1), down: read i32[H, W], b: write f32[H, W]) over (y in 0..H, x in 0..W) {
    b[y, x] = a[y + down[y, x], 0];  // here
}""", a=ones(6, 9), down=zeros_but((2, 5), 1, (6, 9)))  # fmt: skip

case("another row of a sparse matrix", (1,), (20,), """
kernel k(ends: read i32[R + 1], x: read f32[M] @ [ends[r]..ends[r + 1]], pick: read i32[R], y: write f32[R])
    over (r in 0..R) {
    y[r] = x[ends[r] + pick[r]];  // here
}""", ends=np.int32([0, 8, 20, N]), x=ones(), pick=planted(np.int32([7, 11, 0]), 1, 12))  # fmt: skip

case("another group's block", (31,), (32,), """
kernel k(x: read f32[N] @ [16 * group_id(0)..16 * group_id(0) + 16], hop: read i32[N], y: write f32[N])
    over (i in 0..N) group (16) {
    y[i] = x[i + hop[i]];  // here
}""", x=ones(), hop=planted(zeros_but(31, -15).faulty, 31, 1))  # fmt: skip
