"""A case's spelling or, with BENCHMARK_PLAIN set, its family's plain one."""

import os

import torch

from benchmarks.spellings import COLUMN_MAJOR, SOURCE
from benchmarks.tensors import checked, device_of, load, made_up, start

__all__ = ["prepare", "start"]

EXPECTED = {
    "product": torch.matmul,
    "rows": lambda x: x.sum(1),
    "columns": lambda x: x.sum(0),
    "softmax": lambda x: x.softmax(1),
    "sweep": lambda x: x.cumsum(1),
}


def _sizes(family, settings):
    if family == "product":
        return dict.fromkeys("MKN", 37 if settings.small else 2000 if settings.gpu else 600)
    return dict(zip("MN", (37, 45) if settings.small else (16000, 4000) if settings.gpu else (4000, 1000), strict=True))


def prepare(case, settings):
    family, _, spelling = case.partition("_")
    spelling = "" if "BENCHMARK_PLAIN" in os.environ else spelling
    module, sizes = load(SOURCE, device_of(settings)), _sizes(family, settings)
    inputs, outputs = made_up(module[family], sizes, device_of(settings))
    expected, tensors = EXPECTED[family](*inputs.values()), [*inputs.values(), *outputs.values()]
    kernel = module[family if spelling in ("", COLUMN_MAJOR) else case]
    if spelling == COLUMN_MAJOR:
        tensors = [tensor.t().contiguous().t() for tensor in tensors]
    elif spelling == "transposed":
        tensors = [tensors[0].t().contiguous(), tensors[1].t().contiguous(), tensors[2]]
    result = tensors[-1]
    if spelling == "flat":
        tensors = [tensor.view(-1) for tensor in tensors]
    is_reduced = kernel.header.parameters[-1].kind == "reduce"
    arguments = dict(zip([*inputs, *outputs], tensors, strict=True)) | sizes

    def run():
        if is_reduced:
            result.zero_()
        kernel(**arguments)
        return result

    return checked(run, expected, settings)
