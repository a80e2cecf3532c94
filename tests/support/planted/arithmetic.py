"""Integer division by zero, and asserts."""

import numpy as np

from support.planted.case import Either, cases_of, ones, planted

DIVISIONS, division = cases_of("division-by-zero")
ASSERTS, failed_assert = cases_of("assert")

division("a quotient", (13,), None, """
kernel k(d: read i32[N], y: write i32[N]) over (i in 0..N) {
    y[i] = 100 / d[i];  // here
}""", d=planted(ones(dtype="i4"), 13, 0))  # fmt: skip

division("a remainder by a parameter", (0,), None, """
kernel k(period: i64, y: write i64[N]) over (i in 0..N) {
    y[i] = i % period;  // here
}""", period=Either(0, -1), y=ones(dtype="i8"))  # fmt: skip

division("a divisor that wraps to zero", (44,), None, """
kernel k(d: read u8[N], y: readwrite u8[N]) over (i in 0..N) {
    y[i] /= d[i] + 1;  // here
}""", d=planted(ones(dtype="u1"), 44, 255), y=ones(dtype="u1"))  # fmt: skip

division("one element of a fixed array", (2,), None, """
kernel k(d: read i32[N, 3], y: write i32[N, 3]) over (i in 0..N) {
    y[i] = 12 / d[i];  // here
}""", d=planted(ones(8, 3, dtype="i4"), (2, 1), 0))  # fmt: skip

division("a guard on the wrong value", (6,), None, """
kernel k(n: read i32[N], d: read i32[N], y: write i32[N]) over (i in 0..N) {
    y[i] = «n | d»[i] != 0 ? n[i] / d[i] : 0;  // here
}""", n=ones(dtype="i4"), d=planted(ones(dtype="i4"), 6, 0).faulty)  # fmt: skip

failed_assert("a NaN", (27,), None, """
kernel k(x: read f32[N], y: write f32[N]) over (i in 0..N) {
    assert(x[i] >= 0.0, "must not be negative");  // here
    y[i] = sqrt(x[i]);
}""", x=planted(ones(), 27, np.nan))  # fmt: skip

failed_assert("in a function in a loop", (2, 1), None, """
fn halve(n: i32) -> i32 {
    assert(n % 2 == 0);  // here
    return n / 2;
}
kernel k(a: readwrite i32[H, W]) over (y in 0..H, x in 0..W) {
    while a[y, x] > 1 { a[y, x] = halve(a[y, x]); }
}""", a=planted(np.full((4, 5), 16, "i4"), (2, 1), 24))  # fmt: skip

failed_assert("in a kernel of one work-item", (), None, """
kernel k(total: read f64[1]) {
    assert(total[0] < 1.5);  // here
}""", total=planted(ones(1, dtype="f8"), 0, 2))  # fmt: skip

CASES = DIVISIONS + ASSERTS
