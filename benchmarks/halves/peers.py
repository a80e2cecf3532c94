"""krn, PyTorch or torch.compile, as BENCHMARK_PEER says. krn's output is allocated beforehand."""

import os
from functools import partial

import torch
from torch.nn import functional

import krn
from benchmarks.halves import CASES, ELEMENTS, SOURCE
from benchmarks.harness.timing import timed
from benchmarks.tensors import device_of, load, start

__all__ = ["prepare", "start"]

# Each function, and the number of axes of each of its inputs.
FUNCTIONS = {
    "softmax": (lambda x: x.softmax(1), [2]),
    "layer_norm": (lambda x, w, b: functional.layer_norm(x, w.shape, w, b), [2, 1, 1]),
    "rms_norm": (lambda x, w: functional.rms_norm(x, w.shape, w, 1e-5), [2, 1]),
    "swiglu": (lambda gate, up: functional.silu(gate) * up, [2, 2]),
}


def prepare(case, settings):
    (name, length), device, peer = CASES[case], device_of(settings), os.environ["BENCHMARK_PEER"]
    (function, axes), shape = FUNCTIONS[name], (ELEMENTS[0 if settings.small else 1 + settings.gpu] // length, length)
    torch.manual_seed(0)
    inputs = [torch.randn(shape[-own:], dtype=torch.bfloat16, device=device) for own in axes]
    if peer == "krn":
        output = torch.empty_like(inputs[0])
        run = partial(load(SOURCE, device)[name], *inputs, output)
        run()
    else:
        run = partial(torch.compile(function, dynamic=False) if peer == "torch.compile" else function, *inputs)
        output = run()

    def wait():
        krn.sync()
        (torch.cuda if settings.gpu else torch.cpu).synchronize()

    wait()
    expected = function(*(own.float() for own in inputs))
    torch.testing.assert_close(output.float(), expected, rtol=2**-6, atol=1e-5 * expected.abs().max().item())
    return lambda: timed(run, settings, wait=wait, bytes_moved=sum(own.nbytes for own in (*inputs, output)))
