"""krn, PyTorch or torch.compile, as BENCHMARK_PEER says. Each gives new tensors for the gradients of all inputs."""

import os
from functools import partial

import torch
import torch._functorch.config
from torch.nn import functional

import krn
from benchmarks.backward import CASES, SOURCE
from benchmarks.harness.timing import timed
from benchmarks.tensors import device_of, load, start

__all__ = ["prepare", "start"]

# Each function, and the axes of its inputs.
FUNCTIONS = {
    "softmax": (lambda x: x.softmax(1), ["MN"]),
    "layer_norm": (lambda x, w, b: functional.layer_norm(x, w.shape, w, b), ["MN", "N", "N"]),
    "linear": (lambda x, w, b: torch.addmm(b, x, w), ["MN", "NN", "N"]),
    "dense": (lambda x, w, b: torch.addmm(b, x, w).tanh(), ["MN", "NN", "N"]),
}


@torch.enable_grad()
def prepare(case, settings):
    (name, dtype, rows, length), device, peer = CASES[case], device_of(settings), os.environ["BENCHMARK_PEER"]
    function, shapes = FUNCTIONS[name]
    sizes = {"M": 24, "N": 100} if settings.small else {"M": rows if settings.gpu else rows // 32, "N": length}
    torch.manual_seed(0)

    def random(axes):
        values = torch.randn([sizes[axis] for axis in axes], device=device) / (sizes["N"] ** 0.5 if axes == "NN" else 1)
        return values.to(getattr(torch, dtype))

    inputs, seed = [random(axes).requires_grad_() for axes in shapes], random("MN")
    if peer == "krn":
        layer = krn.torch.op(load(SOURCE, device)[name])
    else:
        torch._functorch.config.donated_buffer = False  # or a graph could be passed only once
        layer = torch.compile(function, dynamic=False) if peer == "torch.compile" else function
    run = partial(torch.autograd.grad, layer(*inputs), inputs, seed, retain_graph=True)

    def wait():
        krn.sync()
        (torch.cuda if settings.gpu else torch.cpu).synchronize()

    wide = [own.detach().float().requires_grad_() for own in inputs]
    for found, wanted in zip(run(), torch.autograd.grad(function(*wide), wide, seed.float()), strict=True):
        tolerance = max(1e-4, 2 * torch.finfo(found.dtype).eps) * wanted.abs().max().item()
        torch.testing.assert_close(found.float(), wanted, rtol=0, atol=tolerance)
    return lambda: timed(run, settings, wait=wait)
