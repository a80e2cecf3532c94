"""What is proved, and the exact boxes of footprints."""

import numpy as np
import pytest

import krn


def geometry(statement, head="x: read f32[N], y: write f32[N]", domain="(i in 0..N)", **sizes):
    return krn.compile(f"kernel k({head}) over {domain} {{ {statement} }}").k.describe(**(sizes or {"N": 48}))


@pytest.mark.parametrize(
    ("statement", "is_proved"),
    [
        ("y[i] = x[N - 1 - i];", True),
        ("if i > 0 { y[i] = x[i - 1]; }", True),
        ("y[i] = x[(i + 1) % N];", True),
        ("y[i] = x[i / 2] + x[min(i + 1, N - 1)];", True),
        ("y[i] = sum(x[j] for j in 0..i);", True),
        ("y[i] = x[i64(x[i])];", False),
        ("y[i] = x[i8(i * 3)];", False),
        ("if x[i] > 0.0 { y[i] = x[i + 1]; }", False),
    ],
)
def test_proofs(statement, is_proved):
    assert (not geometry(statement).checked) == is_proved


def test_a_five_point_stencil_has_no_corners():
    head, domain = "u: read f32[N, N] border clamp, v: write f32[N, N]", "(y in 0..N, x in 0..N)"
    found = geometry("v[y, x] = u[y - 1, x] + u[y + 1, x] + u[y, x - 1] + u[y, x + 1];", head, domain)
    footprints = found.footprints(((4, 8), (4, 8)))
    assert len({(y, x) for ys, xs in footprints["u"].reads for y in range(*ys) for x in range(*xs)}) == 16 + 4 * 4
    assert footprints["v"].covered == (((4, 8), (4, 8)),)


def test_a_periodic_border_reaches_only_the_far_end():
    found = geometry("y[i] = x[i - 1];", "x: read f32[N] border wrap, y: write f32[N]")
    assert sorted(found.footprints(((0, 8),))["x"].reads) == [((0, 7),), ((47, 48),)]


@pytest.mark.parametrize("guard", ["i % 3 > 0", "i / 16 % 3 > 0", "(i ^ 2) == i + i", "x[i] > 0.0"])
def test_a_guard_that_fails_somewhere_covers_nothing_there(guard):
    footprints = geometry(f"if {guard} {{ y[i] = 1.0; }}").footprints(((0, 1),))
    assert footprints["y"].covered == ()


@pytest.mark.parametrize("loads", range(4))
@pytest.mark.parametrize("clamps", range(4))
def test_an_arm_that_is_not_taken_cannot_fault(loads, clamps):
    taken = " + ".join(["1.0", *(f"edged[i + {k}]" for k in range(loads))])
    index = "clamp(" * clamps + "i + far" + ", far, 2 * far)" * clamps
    source = f"""
        kernel k(edged: read f32[N] border zero, x: read f32[N], far: i64, y: write f32[N]) over (i in 0..N) {{
            y[i] = edged[0] == 0.0 ? {taken} : (0 <= i && i + 1 <= N ? x[i + far] : x[{index} - 1]);
        }}
    """
    zeros = np.zeros(3, "f4")
    assert krn.compile(source).k(zeros, zeros, 100).tolist() == [1, 1, 1]
