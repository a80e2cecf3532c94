"""Loops with schedules of their own, which random programs seldom have, on random arguments."""

import pytest

from fuzz import trial

PROGRAMS = {
    "ragged rows": """
        kernel k(e: read i8[W + 1], c: read i8[M], x: read i32[M], y: write i32[W]) over (i in 0..W) {
            y[i] = sum(i32(c[j]) * x[c[j + 1] & 7] for j in e[i] % 19..e[i + 1] % 23);
        }""",
    "two folds and a total": """
        kernel k(e: read u8[W + 1], c: read i64[M], y: readwrite i64[W], t: reduce(+) i64) over (i in 0..W) {
            let m = max(c[j] for j in e[i] % 5..e[i + 1] % 13);
            let s = sum(c[j - 2] ^ m for j in e[i] % 7..M);
            y[i] += s;
            t += m;
        }""",
    "rows on two axes": """
        kernel k(a: read i16[H, W], y: write i16[D, H]) over (d in 0..D, i in 0..H) {
            y[d, i] = min(a[i, j + d] / (a[i, j] % 9) for j in 0..W - 1);
        }""",
    "common loads": """
        kernel k(w: read i32[M], at: read u8[K], y: readwrite i32[W], b: reduce(+) i32[4]) over (i in 0..W) {
            var s = y[i];
            let q = 100 / (y[i] % 11);
            for j in 1..K {
                s = s * 3 + w[at[j] % 8] + q;
                if s % 2 == 0 { s += 1; }
            }
            y[i] = s;
            b[s & 3] += 1;
        }""",
    "common loads on two axes": """
        kernel k(w: read u8[M], y: write u8[H, W], n: u8) over (r in 0..H, c in 1..W) {
            y[r, c] = max(w[j] + u8(r * c) for j in 0..i64(n % 20));
        }""",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_agrees_with_the_interpreter(backend, name):
    assert sum(trial.try_program(PROGRAMS[name], seed, [backend], trial.LEVELS)[backend] for seed in range(8)) == 8
