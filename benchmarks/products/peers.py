"""krn or PyTorch, as BENCHMARK_PEER says. krn's output is allocated beforehand."""

import os
from functools import partial

import torch
from torch.nn import functional

from benchmarks import tensors
from benchmarks.products import ON_THE_CPU, ON_THE_GPU, SOURCE

_DTYPES = {
    "f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64,
    "i8": torch.int8, "i32": torch.int32,
}  # fmt: skip
_SMALL = 32


def start(settings):
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    return tensors.start(settings)


def with_torch(name, result):
    """What a user of PyTorch would write."""

    def product(a, b):
        if a.dtype == torch.int8:
            return torch._int_mm(a, b)
        return a @ b if a.dtype == result else torch.mm(a, b, out_dtype=result)

    def channels_last(x, w):
        return functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)

    return {
        "matmul": product,
        "by_rows": lambda a, b: product(a, b.T),
        "by_columns": lambda a, b: product(a.T, b),
        "gram": lambda a: a.T @ a,
        "scaled": lambda a, b: torch.addmm(a[:1, :1], a, b, beta=0, alpha=1.5),
        "layer": lambda x, w, bias: functional.linear(x, w, bias).relu_(),
        "scores": lambda q, k: q * q.shape[2] ** -0.5 @ k.mT,
        "causal": lambda p, v: p @ v,  # which is given zeros above the diagonal
        "channels_last": channels_last,
        "channels_first": partial(functional.conv2d, padding=1),
    }[name]


def calls(case, settings):
    """What launches krn's kernel, and what calls PyTorch, on the same inputs."""
    (name, fixed), device = (ON_THE_GPU if settings.gpu else ON_THE_CPU)[case], tensors.device_of(settings)
    fixed = {key: min(own, _SMALL) if settings.small and isinstance(own, int) else own for key, own in fixed.items()}
    kernel = tensors.load(SOURCE, device)[name]
    *shapes, result_shape = kernel.describe(**fixed).shapes.values()
    torch.manual_seed(0)
    inputs = [torch.empty(shape, dtype=_DTYPES[fixed["T"]], device=device) for shape in shapes]
    inputs = [own.normal_() if own.is_floating_point() else own.random_(-128, 128) for own in inputs]
    if name == "causal":
        inputs[0].tril_()
    result = torch.zeros(result_shape, dtype=_DTYPES[fixed["R"]], device=device)

    def launch():
        kernel(*inputs, result, S=fixed["S"])
        return result

    return launch, partial(with_torch(name, result.dtype), *inputs)


def prepare(case, settings):
    launch, peer = calls(case, settings)
    return tensors.checked(launch if os.environ["BENCHMARK_PEER"] == "krn" else peer, peer(), settings)
