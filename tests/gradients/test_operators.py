"""`krn.torch.op` beside the same functions in PyTorch."""

import copy
import pickle
import runpy
import sys
from functools import cache
from types import SimpleNamespace

import pytest

import krn
from support.machine import ROOT, require_backend, require_torch
from support.processes import output_of

SOURCE = """
struct Line { slope: f64, offsets: f64[2] }

kernel layer<T>(x: read T[M, K], w: read T[K, N], gain: T = 1.0, y: write T[M, N]) over (i in 0..M, j in 0..N) {
    y[i, j] = gain * tanh(sum(x[i, k] * w[k, j] for k in 0..K));
}
kernel gated(x: read f64[M, K], w: read f64[N, K], y: write f64[M, N]) over (i in 1..M, j in 0..N) {
    let gate = sum(x[i, k] * w[j, k] for k in 0..K);
    y[i, j] = sin(gate) * sum(x[i - 1, k] * w[j, k] for k in 0..K);
}
kernel pick(x: read f64[N], at: read i64[M], y: write f64[M + 1], top: reduce(max) f64, signs: write i32[M])
    over (i in 0..M) {
    y[i] = x[at[i]] ** 2;
    top = max(top, x[at[i]]);
    signs[i] = i32(x[at[i]] > 0.0);
}
program decay(u: readwrite f64[N], rate: read f64, steps: i64) {
    for t in 0..steps { over (i in 0..N) { u[i] -= rate * sin(u[i]); } }
}
kernel turn(z: read c128[N], angle: read f64[N], w: write c128[N]) over (i in 0..N) {
    w[i] = z[i] * z[i] * exp(1j * angle[i]);
}
kernel spin(by: c128, z: read c128[N], w: write c128[N]) over (i in 0..N) { w[i] = by * z[i]; }
kernel ramp<T>(seed: u64, y: write T[N]) over (i in 0..N) { y[i] = T(i) + T(seed % 7); }
kernel mixed(line: Line, m: f64[2, 2], c: const f64[2, 2], lambda: bool, x: read f64[N], y: write f64[N])
    over (i in 0..N) {
    y[i] = line.slope * x[i] + line.offsets[1] + m[1, 0] * x[i] + c[0, 1] + f64(lambda);
}
kernel shared(x: read f64[N], y: write f64[N]) over (i in 0..N) group (4) { y[i] = group_max(x[i]); }
kernel lines(all: read Line[N], y: write f64[N]) over (i in 0..N) { y[i] = all[i].slope; }
"""


@cache
def module(backend):
    return krn.compile(SOURCE, backend=backend)


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    require_backend(request.param)
    return request.param


@pytest.fixture
def torch(place):
    torch = require_torch()
    torch.manual_seed(0)
    return torch


@pytest.fixture
def ops(torch, place):
    kernels = module(place).kernels
    return SimpleNamespace(**{name: krn.torch.op(own) for name, own in kernels.items() if name != "lines"})


@pytest.fixture
def random(torch, place):
    return lambda *shape, dtype=torch.float64: torch.randn(shape, dtype=dtype, device=place, requires_grad=True)


def test_krn_does_not_import_pytorch():
    script = "import krn, sys, inspect; inspect.getmembers(krn); print('torch' in sys.modules)"
    assert output_of([sys.executable, "-c", script]).strip() == "False"


def test_both_modes_and_a_value_as_a_tensor(torch, ops, random):
    arguments = random(3, 4), random(2, 4).T, torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(ops.layer(*arguments), 1.5 * (arguments[0] @ arguments[1]).tanh())
    assert torch.autograd.gradcheck(ops.layer, arguments, check_forward_ad=True, check_batched_grad=True)


def test_the_sums_of_products_are_kept_for_the_backward_pass(torch, ops, random):
    x, w = random(4, 3), random(5, 3)
    found, wanted = ops.gated(x, w), (x[1:] @ w.T).sin() * (x[:-1] @ w.T)
    torch.testing.assert_close(found.grad_fn.saved_tensors[0], torch.stack([x[1:] @ w.T, x[:-1] @ w.T]))
    torch.testing.assert_close(*(torch.autograd.grad(own.sum(), (x, w)) for own in (found, wanted)))


def test_several_outputs_of_which_some_are_unused(torch, ops, random, place):
    x, at = random(5), torch.tensor([4, 0, 4], device=place)
    y, top, signs = ops.pick(x, at)
    assert y[3] == 0
    assert top == x[at].max()
    assert not signs.requires_grad
    for found, wanted in ((y.sum(), x[at].square().sum()), (top, x[[0, 4]].max())):
        torch.testing.assert_close(*(torch.autograd.grad(own, x, retain_graph=True) for own in (found, wanted)))


def test_a_readwrite_input_is_not_changed(torch, ops, random):
    u, rate = random(6), random()
    wanted, before = u, u.detach().clone()
    for _ in range(9):
        wanted = wanted - rate * wanted.sin()
    found = ops.decay(u, rate, steps=9)
    torch.testing.assert_close((found, u), (wanted, before))
    torch.testing.assert_close(*(torch.autograd.grad(own.sum(), (u, rate)) for own in (found, wanted)))


def test_complex_numbers_follow_pytorchs_convention(torch, ops, random):
    z, angle, seed = random(4, dtype=torch.complex128), random(4), random(4, dtype=torch.complex128).detach()
    results = ops.turn(z.conj(), angle), z.conj() ** 2 * torch.exp(1j * angle)
    torch.testing.assert_close(*(torch.autograd.grad(own, (z, angle), seed.conj()) for own in results))


@pytest.mark.filterwarnings("error:Casting complex")
def test_a_real_tensor_for_a_complex_value(torch, ops, random, place):
    by = random()
    ops.spin(by, torch.tensor([2 + 3j], dtype=torch.complex128, device=place)).imag.sum().backward()
    assert by.grad == 3


def test_halves(torch, ops, random):
    x, w = random(3, 4, dtype=torch.bfloat16), random(4, 2, dtype=torch.bfloat16)
    found, wanted = (torch.autograd.grad(own.sum(), x) for own in (ops.layer(x, w), (x @ w).tanh()))
    torch.testing.assert_close(found, wanted, atol=0.05, rtol=0.05)


@pytest.mark.slow
def test_symbols_types_structs_and_fixed_arrays(torch, ops, random, place):
    def both(x):
        ramp = ops.ramp(2**64 - 1, N=x.shape[0], T=torch.float64, device=place)
        return ramp + ops.mixed({"offsets": [1.0, 2.0], "slope": 3.0}, [[0, 0], [4.0, 0]], [[0, 10.0], [0, 0]], True, x)

    x = random(3)
    for function in (both, torch.compile(both, fullgraph=True, backend="eager")):
        torch.testing.assert_close(function(x), 7 * x + 14 + torch.arange(3, device=place))


@pytest.mark.slow
def test_opcheck(torch, ops, random, place):
    torch.library.opcheck(ops.layer, (random(3, 4), random(4, 2), 2.0))
    torch.library.opcheck(ops.pick, (random(5), torch.tensor([4, 0, 4], device=place)))


@pytest.mark.slow
def test_one_compilation_serves_all_sizes(torch, ops, random, place):
    def loss(x, at):
        return ops.pick(x, at)[0].cumsum(0).sum()

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="inductor" if place == "cuda" else "aot_eager")
    for count, stance in ((3, "default"), (6, "fail_on_recompile")):
        x, at = random(count + 1), torch.randint(count, (count,), device=place)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(*(torch.autograd.grad(own(x, at), x) for own in (compiled, loss)))


@pytest.mark.slow
def test_function_transforms(torch, ops, random):
    x, w = random(3, 4).detach(), random(4, 2).detach()
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(transform(ops.layer)(x, w), transform(lambda x, w: (x @ w).tanh())(x, w))
    with pytest.raises(krn.UsageError, match="no second derivative"):
        torch.func.hessian(lambda x: ops.layer(x, w).sum())(x)


def test_double_backward_is_refused(torch, ops, random):
    x = random(3, 4)
    (first,) = torch.autograd.grad(ops.layer(x, random(4, 2).detach()).sum(), x, create_graph=True)
    with pytest.raises(krn.UsageError, match=r"kernel layer: .* no double backward"):
        (first.sum() + x.sum()).backward()


def test_an_input_that_was_changed_meanwhile_is_refused(torch, ops, random):
    y = ops.layer(x := random(3, 4) + 1, random(4, 2).detach())
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_mistakes_name_their_cause(torch, ops, random, place):
    x, w = random(3, 4), random(4, 2)
    for message, call in {
        r"`w: read T\[K, N\]`: expected shape \(4, 4\), got \(3, 4\)": lambda: ops.layer(x, x),
        "expected 2 axes": lambda: ops.layer(x.to("meta"), w[0].to("meta")),
        "on different devices": lambda: ops.layer(x, w.to("meta")),
        "krn never casts": lambda: ops.layer(x, w.float()),
        "no parameter 'gian'; did you mean 'gain'": lambda: ops.layer(x, w, gian=2),
        "returns y, and does not take it": lambda: ops.layer(x, w, y=x),
        r"takes 3 \(x, w, gain\)": lambda: ops.layer(x, w, 2, x),
        r"`w: read T\[K, N\]` is missing": lambda: ops.layer(x),
        "no tensors of structs": lambda: krn.torch.op(module(place).lines),
        "takes a kernel or a program": lambda: krn.torch.op(module(place)),
    }.items():
        with pytest.raises(krn.LaunchError, match=message):
            call()
    with pytest.raises(krn.CompileError):
        ops.shared(random(8)).sum().backward()


def test_a_model_with_an_operator_can_be_copied_and_saved(ops):
    assert copy.deepcopy(ops.layer) is pickle.loads(pickle.dumps(ops.layer)) is ops.layer


@pytest.mark.slow
def test_the_sample(torch, place, capsys, monkeypatch):
    monkeypatch.delenv("KRN_BACKEND")
    runpy.run_path(str(ROOT / "samples/torch_op/main.py"))["main"](place)
    assert capsys.readouterr().out.startswith(f"torch_op: on {place}")


@pytest.mark.parametrize("place", ["cuda"], indirect=True)
@pytest.mark.parametrize("way", ["capture", "graphed_callables", "reduce-overhead"])
def test_cuda_graphs(torch, ops, random, way):
    def loss(x, w, rate):
        return ops.decay(ops.layer(x, w).flatten(), rate, 20).sum()

    def step(function=loss):
        return torch.autograd.grad(function(*inputs), inputs)

    inputs = random(30, 40), random(40, 20), (random().detach() / 10).requires_grad_()
    if way == "capture":
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        with torch.cuda.graph(graph, stream=side):
            captured = step()
    elif way == "graphed_callables":
        graphed = torch.cuda.make_graphed_callables(loss, inputs)
    else:
        graphed = torch.compile(loss, mode=way, fullgraph=True)
    for _ in range(4):
        inputs[0].data.normal_()
        found = graph.replay() or captured if way == "capture" else step(graphed)
        torch.testing.assert_close(found, step())
