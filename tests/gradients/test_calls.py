"""`vjp` and `jvp` as Python callables, on ranks, from the command line and exported."""

import inspect
import json
import pickle
import sys
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import krn
from krn.cli.main import main
from support.exported import OK, Library
from support.processes import output_of
from support.simulated_ranks import simulate

SOURCE = """
kernel scale<T>(x: read T[N], y: write T[N], power: const i64, gain: T = 2) over (i in 0..N) {
    y[i] = gain * x[i] ** power;
}
kernel pick(x: read f64[N], at: read i64[M], total: reduce(+) f64) over (i in 0..M) { total += x[at[i]]; }
program wave(c: read f64[N], u: readwrite f64[N] border wrap, steps: i64, loss: write f64) {
    buffer old: f64[N];
    for t in 0..steps {
        over (i in 0..N) { old[i] = 2.0 * u[i] - old[i] + c[i] * (u[i - 1] + u[i + 1] - 2.0 * u[i]); }
        swap(u, old);
    }
    loss = u[0];
}
program talk(u: readwrite f64[N], w: read f64[T], steps: i64) {
    for t in 0..steps { over (i in 0..N) { print(t); u[i] = u[i] * u[i] * w[t + i]; } }
}
program fill(h: readwrite f64[T, N]) {
    for t in 1..T { over (i in 0..N) { h[t, i] = h[t - 1, i] * h[t - 1, i]; } }
}
program slices(h: readwrite f64[T], k: i64) { scale(h[0..k], h[k..2 * k], 2); }
kernel keep(x: read f64[N], y: read f64[N], kept: push f64[], total: reduce(+) f64) over (i in 0..N) {
    kept.push(y[i]);
    total += x[i] * y[i];
}
"""
X = np.array([1.0, 2.0, 3.0])
C, U = np.random.default_rng(0).uniform(0.1, 0.5, (2, 40))


@cache
def module(backend="cpu"):
    return krn.compile(SOURCE, backend=backend)


def test_types_constants_defaults_and_buffers(backend):
    gradient = module(backend).scale.vjp("gain", "x")
    for _ in range(3):  # the last call takes the fast path
        d_gain, d_x = gradient(X, 3, d_y=X)
        assert (d_gain, d_x.tolist()) == (98, [6, 48, 162])
    d_gain, d_x = gradient(gain=1.0, power=3, x=krn.buffer(X), d_y=krn.buffer(X))
    assert (d_gain.item(), d_x.numpy().tolist()) == (98, [3, 24, 81])
    assert str(inspect.signature(gradient)).startswith("(x: 'read T[N]', power: 'const i64', gain: 'T' = 2, *, d_y:")


def test_seeds_that_are_left_out_and_values():
    gradient = module().wave.vjp("c")
    plain = gradient(C, U, 7)
    assert plain.any()
    assert_array_equal(gradient(C, U, 7, d_loss=2, d_u=None), 2 * plain)
    (u, loss), found = gradient(C, U, 7, value=True)
    assert_array_equal(found, plain)
    assert loss == u[0] == module().wave(C, U.copy(), 7)
    assert not gradient(C, U, 0).any()
    assert not module().scale.vjp("x")(X, 3).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.wave.vjp("cc"), "program wave: there is no input 'cc'; did you mean 'c'"),
        (lambda m: m.wave.vjp(), "vjp needs the name of an input; there are: c, u"),
        (lambda m: m.wave.vjp("c", "c"), "c is named twice"),
        (lambda m: m.wave.jvp("steps"), "`steps: i64` has no derivative, since i64 is an integer"),
        (lambda m: m.wave.vjp("loss"), "`loss: write f64` is an output"),
        (lambda m: m.scale.vjp("x")(np.arange(3), 2), "kernel scale: `x: read T.N.` has no derivative, since T is i64"),
        (lambda m: m.wave.vjp("c")(C, U, 1, d_c=C), "its vjp has no argument 'd_c', since c is no output"),
        (lambda m: m.wave.jvp("c")(C, U, 1, d_c=C, d_u=U), "its jvp has no argument 'd_u', since u is not named"),
        (lambda m: m.wave.jvp("c")(C, U, 1), "its jvp needs the tangent d_c"),
        (lambda m: m.scale.vjp("x")(X, 3, y=X), "y is an output, which its vjp does not take; pass d_y"),
        (lambda m: m.wave.vjp("c")(C, U, 1, 1.0), r"takes only the inputs \(c, u, steps\); d_u, d_loss go by name"),
        (lambda m: m.scale.vjp("gain", "x")(X, 3, d_y=U), r"`d_y: read T.N.`: expected shape \(3,\), got \(40,\)"),
    ],
)
def test_mistakes_in_a_call(call, message):
    with pytest.raises(krn.LaunchError, match=message):
        call(module())


def test_a_stack_stays_as_it_is_and_takes_no_derivative():
    stack = krn.Stack("f64", 3)
    assert_array_equal(module().keep.vjp("x")(X, 2 * X, stack), 2 * X)
    assert len(stack) == 0
    with pytest.raises(krn.CompileError, match="a derivative would flow into the stack `kept`") as refusal:
        module().keep.vjp("y")(X, X, stack)
    assert "kept.push(y[i])" in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "by", "arguments", "error"),
    [
        ("pick", "x", (X, np.array([0, 5])), krn.KernelFault),
        ("talk", "w", (X, U[:9], 8), krn.KernelFault),
        ("slices", "h", (X, 2), krn.LaunchError),
    ],
)
def test_errors_are_the_primals(name, by, arguments, error):
    with pytest.raises(error) as expected:
        module()[name](*(np.copy(own) if np.ndim(own) else own for own in arguments))
    with pytest.raises(error) as found:
        module()[name].vjp(by)(*arguments)
    assert str(found.value) == str(expected.value)


def test_a_replay_prints_nothing(capfd):
    module().talk.vjp("w")(X[:1], U, 5, d_u=X[:1])
    assert capfd.readouterr().out.split() == list("01234")


def test_a_second_process_compiles_nothing():
    gradient = module().wave.vjp("c")
    script = """import pickle, sys, krn
gradient, *arguments = pickle.loads(bytes.fromhex(sys.argv[1]))
print(gradient(*arguments).sum(), krn.stats()["compiles"], "krn.compiler.gradients.instance" in sys.modules)"""
    expected = f"{gradient(C, U, 7).sum()} 0 False\n"
    assert output_of([sys.executable, "-c", script, pickle.dumps((gradient, C, U, 7)).hex()]) == expected


def test_the_same_bits_on_ranks():
    gradient = module().wave.vjp("c")
    found = simulate(3, lambda comm: gradient(krn.buffer(C, comm=comm), krn.buffer(U, comm=comm), 7).numpy())
    for own in found:
        assert_array_equal(own, gradient(C, U, 7))


def test_tiled_sweeps_give_the_same_bits(monkeypatch):
    expected = module().wave.vjp("c")(C, U, 50)
    monkeypatch.setenv("KRN_TEST_TILES", "3,16")
    monkeypatch.setattr("krn.compiler.gradients.placing._MAX_ELEMENTS", 0)
    gradient, before = krn.compile(SOURCE + "// tiled").wave.vjp("c"), krn.stats()["launches"]
    assert_array_equal(gradient(C, U, 50), expected)
    assert krn.stats()["launches"] - before < 110  # untiled, the three sweeps take 200


def test_memory_grows_as_the_root_of_the_steps(tmp_path, capsys):
    def peak(words):
        with pytest.raises(SystemExit):
            main(["explain", str(tmp_path / "k.krn"), "--json", *words.split()])
        return max(json.loads(capsys.readouterr().out)["kernels"][0]["run"]["peak_bytes"]) / 8e6

    (tmp_path / "k.krn").write_text(SOURCE)
    short, long = (peak(f"wave --vjp c N=1000000 steps={steps}") for steps in (200, 2000))
    assert 40 < short < 55
    assert long < 3 * short
    assert peak("wave --vjp c N=1000000 steps=200 --ranks 4") < 0.3 * short
    assert peak("fill --vjp h N=1000000 T=400") < 4.1 * 400  # the input, its copy, the seed and the gradient


def test_an_exported_gradient_of_a_scalar(tmp_path):
    (tmp_path / "k.krn").write_text(SOURCE)
    signature = module().pick.vjp("x").kernel().specialize().signature
    with Library(tmp_path / "k.krn", "cpu", tmp_path, "pick", "--vjp", "pick:x") as library:
        status, found = library.run(signature, {"x": X, "at": np.array([2, 0, 2]), "d_x": X}, "sim_launch_pick_vjp")
        assert (status, found["d_x"].tolist()) == (OK, [1, 0, 2])


@pytest.mark.slow
def test_an_exported_time_loop(backend, tmp_path):
    (tmp_path / "k.krn").write_text(SOURCE)
    gradient = module(backend).wave.vjp("c")
    signature, given = gradient.kernel(["u", "loss"]).specialize().signature, {"c": C, "u": U, "steps": 7}
    seeds = {"d_u": U, "d_loss": np.array(2.0)}
    with Library(tmp_path / "k.krn", backend, tmp_path, "wave", "--vjp", "wave:c") as library:
        status, found = library.run(signature, given | seeds | {"d_c": U + 1}, "sim_launch_wave_vjp")
        assert status == OK
        assert_array_equal(found["d_c"], gradient(**given, **seeds))
        assert_array_equal(found["u"], U)


def test_a_gradient_whose_launches_have_no_domain():
    source = """program k(u: readwrite f64[H, W], w: readwrite f64[W] border fill(0.5), rate: f64, steps: i64) {
        for t in 0..steps {
            let factor = sin(rate);
            over (y in 0..H, x in y..W) { u[y, x] += 0.1 * rate; }
            w[W % W] *= sin(factor);
        }
    }"""
    u, w = np.ones((2, 3)), np.ones(3)
    found = krn.compile(source).k.vjp("w")(u, w, 0.5, 2, d_u=u, d_w=w)
    np.testing.assert_allclose(found, [np.sin(np.sin(0.5)) ** 2, 1, 1])
