"""krn, PyTorch or torch.compile, as BENCHMARK_PEER says. krn's outputs are allocated beforehand."""

import os
from functools import partial

import torch

from benchmarks.broad import SIZES, SOURCE, with_torch
from benchmarks.tensors import checked, device_of, load, made_up, start

__all__ = ["prepare", "start"]


def prepare(case, settings):
    sizes = {name: own[0 if settings.small else 1 + settings.gpu] for name, own in SIZES[case].items()}
    kernel, peer = load(SOURCE, device_of(settings))[case], os.environ["BENCHMARK_PEER"]
    inputs, outputs = made_up(kernel, sizes, device_of(settings))
    function = getattr(with_torch, case)
    if case == "scatter_rows":
        function = partial(function, rows=sizes["V"])
    expected = function(*inputs.values())
    if peer != "krn":
        function = torch.compile(function, dynamic=False) if peer == "torch.compile" else function
        return checked(partial(function, *inputs.values()), expected, settings)
    totals = [outputs[own.name] for own in kernel.header.parameters if own.kind == "reduce"]
    launch = partial(kernel, **inputs, **outputs, **sizes)

    def run():
        for total in totals:
            total.zero_()
        launch()
        return tuple(outputs.values())

    return checked(run, expected, settings)
