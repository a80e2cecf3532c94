"""Which launches, waits and guards a program becomes. tests/programs and tests/fuzz check what it computes."""

import json
import textwrap
from pathlib import Path

import pytest
from fuzz.programs.lowered import Lowered

import krn
from krn.compiler.modules import check_module
from krn.compiler.program import host
from krn.compiler.program.printer import program_text
from krn.dsl.loading import source_from_text
from krn.dsl.module import check_source
from krn.runtime.compiled.encoding import decode, encode

KERNELS = """
kernel scale(a: read f32[N], b: write f32[N], by: f32) over (i in 0..N) { b[i] = by * a[i]; }
kernel mark(a: write f32[N], at: i64, n: i64) over (i in 0..n) { a[i] = f32(at); }
"""
CONJUGATE_GRADIENTS = """\
program p(a: read f64[N, N], b: read f64[N], x: readwrite f64[N], tolerance: f64, rounds: write i64) {
    buffer r: f64[N];
    buffer p: f64[N];
    buffer q: f64[N];
    over (i in 0..N) { x[i] = 0.0; r[i] = b[i]; p[i] = b[i]; }
    var rr = sum(r[i] * r[i] for i in 0..N);
    var done = 0;
    while rr > tolerance * tolerance {
        over (i in 0..N) { q[i] = sum(a[i, k] * p[k] for k in 0..N); }
        let alpha = rr / sum(p[i] * q[i] for i in 0..N);
        over (i in 0..N) { x[i] += alpha * p[i]; r[i] -= alpha * q[i]; }
        let next = sum(r[i] * r[i] for i in 0..N);
        over (i in 0..N) { p[i] = r[i] + next / rr * p[i]; }
        rr = next;
        done += 1;
    }
    rounds = done;
}"""


def lowered(source):
    return check_module(check_source(source_from_text(source + KERNELS), Path()))["p"].program


def of(body):
    return lowered(f"program p(u: readwrite f32[N], h: readwrite f32[T, N], rate: f32, steps: i64) {{ {body} }}")


def kinds(block):
    return " ".join(type(own).__name__ for own in host.walk(block) if not isinstance(own, host.Allocate | host.Free))


def test_a_round_of_conjugate_gradients_is_six_launches_and_a_wait():
    program = lowered(CONJUGATE_GRADIENTS)
    expected = """\
        repeat:
          holds_2 = wait for holds
          if holds_2 == 0:
            break
          launch #3 p(write q, read a, read p) over (0..N)  (line 9)
          launch #4 p(reduce total_2, read p, read q) over (0..N)  (line 10)
          launch #5 p(read rr, read total_2, readwrite x, read p, readwrite r, read q) over (0..N)  (line 11)
          launch #6 p(reduce total_3, read r) over (0..N)  (line 12)
          launch #7 p(read rr, read total_3, readwrite p, read r) over (0..N)  (line 13)
          done = done + 1
          launch #8 p(readwrite total_3, write total_2, write rr, write holds)  (line 14)
        free r
    """
    assert textwrap.indent(textwrap.dedent(expected), "  ") in program_text(program)
    assert program.overwritten == {"x"}  # a fault at a wait leaves `rounds` as it was


@pytest.mark.parametrize(("items", "is_filled"), [("(N + 3) / 4 * 4", False), ("N / 4 * 4", True)])
def test_a_temporary_that_tiles_overwrite_is_not_filled(items, is_filled):
    store = "if i < N { v[i] = rate; }"
    program = of(f"buffer v: f32[N]; over (i in 0..{items}) {{ {store} }} over (i in 0..N) {{ u[i] = v[i]; }}")
    assert any(isinstance(own, host.Fill) for own in program.body) == is_filled


def test_it_survives_the_disk_cache():
    program = lowered(CONJUGATE_GRADIENTS)
    sources = [program.signature.span.source]
    assert decode(json.loads(json.dumps(encode(program, sources))), sources) == program


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("for t in 1..T { scale(h[t - 1], h[t], rate * f32(t)); }", "For Launch"),
        ("let by = u[0]; scale(u, h[0], by); scale(u, h[1], by * by);", "Launch Launch Launch"),
        ("var by = rate; let old = by * 2.0; by = u[0]; scale(u, h[0], old);", "Launch Launch"),
        ("for t in 1..N { if u[t] < 0.0 { break; } u[t] += u[t - 1]; } h[0, 0] = 1.0;", "Launch"),
        ("for t in 0..N { if u[t] < 0.0 { return; } } scale(u, u, rate);", "Launch Fetch If Jump Launch"),
        ("mark(u, i64(h[0, 0]), N);", "Launch Launch"),
        ("let n = i64(u[0]); mark(u, 0, n); mark(h[0], 0, n + 1);", "Launch Fetch Guard Launch Guard Launch"),
        ("for t in 0..T { u[t] = sum(h[t, i] for i in 0..N); }", "Fill For Launch Launch"),
        ("u[0] = sum(h[0, i] for i in 0..3);", "Launch"),
        ("if steps > 0 && any(u[i] < 0.0 for i in 0..N) { u[0] = 0.0; }", "Fill If Fill Launch Launch Launch"),
        ("buffer v: f32[N]; for t in 0..steps { scale(u, v, rate); swap(u, v); }", "For Launch Swap"),
        ("buffer v: f32[N]; for t in 0..steps { swap(u, v); scale(u, v, rate); }", "Fill For Swap Launch"),
        ("buffer v: f32[N]; for t in 0..steps { scale(u, v, rate); } scale(v, u, rate);", "Fill For Launch Launch"),
        ("buffer v: f32[N]; over (i in 1..N) { v[i] = 1.0; } scale(v, u, rate);", "Fill Launch Launch"),
        ("buffer v: f32[N]; over (i in 0..N) { v[i] = u[i + steps]; } scale(v, u, rate);", "Fill Launch Launch"),
        ("buffer v: f32[N]; over (i in 0..N, t in 0..T) { if t == 0 { v[i] = 1.0; } } swap(v, u);", "Fill Launch Swap"),
    ],
)
def test_the_body(body, expected):
    assert kinds(of(body).body) == expected


@pytest.mark.parametrize(
    ("block", "modes"),
    [
        ("over (i in 0..N) { u[i] += h[0, i]; }", {"u": "readwrite", "h": "read"}),
        ("over (i in 0..N) { for t in 0..T { u[i] += h[t, i]; } }", {"u": "readwrite", "h": "read"}),
        ("over (t in 0..T, i in 0..N) { u[i] -= h[t, i]; }", {"u": "reduce", "h": "read"}),
        ("over (i in 0..N) { h[0, i64(u[i])] *= 2.0; }", {"u": "read", "h": "reduce"}),
        ("over (i in 0..N) { h[0, 0] = min(u[i], h[0, 0]); }", {"u": "read", "h": "reduce"}),
        ("over (i in 0..N) { h[0, i64(u[i])] += 1.0; h[1, i] = 2.0; }", {"u": "read", "h": "readwrite"}),
        ("over (t in 0..T) { let row = h[t, 0..len(u)]; row[0] = 1.0; }", {"h": "write"}),
    ],
)
def test_modes(block, modes):
    assert {own.name: own.mode for own in of(block).kernels[0].accessors} == modes


def test_an_over_block_keeps_its_dimensions_in_the_programs_symbols():
    (kernel,) = of("let n = N / 2; buffer c: f32[n + 1]; over (i in 0..n) { c[i] = rate * u[2 * i]; }").kernels
    assert (kernel.symbols, [own.name for own in kernel.parameters]) == (("N",), ["c", "u", "rate"])


def test_a_program_that_is_launched_twice_has_its_kernels_once():
    inner = "program inner(u: readwrite f32[N], k: f32) { u[0] = max(u[i] * k for i in 0..N); }"
    program = lowered(inner + "program p(a: readwrite f32[N], b: readwrite f32[M]) { inner(a, 1.0); inner(b, 2.0); }")
    assert [own.name for own in program.kernels if own.domain] == ["inner"]


@pytest.mark.parametrize("index", ["t + 1", "t / 2", "t % steps", "steps - 1 - t", "min(t * t, 5)"])
def test_a_loop_of_checks_runs_only_if_a_test_of_its_ends_fails(index):
    source = f"program p(h: readwrite f32[T, N], steps: i64) {{ for t in 0..steps {{ mark(h[{index}], t, N); }} }}"
    runner = Lowered(check_source(source_from_text(source + KERNELS), Path()).kernel("p", {}, {}))
    runner.scalars = {"T": 1001, "N": 5, "steps": 1000}
    runner.block(runner.program.checks)
    assert kinds(runner.program.body) == "For Launch"
    assert "t" not in runner.scalars


def test_exponential_inlining_is_refused():
    levels = [f"program p{n}(x: write i64) {{ p{n - 1}(x); p{n - 1}(x); }}" for n in range(1, 60)]
    with pytest.raises(krn.CompileError, match="passes the limit of"):
        krn.compile("\n".join(["program p0(x: write i64) { x = 1; }", *levels]))
