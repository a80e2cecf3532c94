"""For the suites that run krn and PyTorch on the same tensors. A kernel's own parameters say what to make."""

from functools import cache
from importlib.metadata import version

import numpy as np
import torch

import krn
from benchmarks.harness.timing import timed
from krn.dsl.layout import dtype_of


def device_of(settings):
    return "cuda" if settings.gpu else "cpu"


@cache
def load(path, device):
    return krn.load(path, backend=device)


def start(settings):
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    place = torch.cuda.get_device_name() if settings.gpu else f"{torch.get_num_threads()} threads"
    return f"krn {version('krn')}, PyTorch {torch.__version__}, {place}"


def made_up(kernel, sizes, device):
    """Inputs and outputs, by name. Floats lie in -1..1. An integer input is an index, below the size called V."""
    torch.manual_seed(0)
    launch_shape, inputs, outputs = kernel.describe(**sizes), {}, {}
    for accessor in launch_shape.signature.accessors:
        dtype = torch.from_numpy(np.empty(0, dtype_of(accessor.element))).dtype
        tensor = torch.zeros(launch_shape.shapes[accessor.name], dtype=dtype, device=device)
        if accessor.mode in ("write", "reduce"):
            outputs[accessor.name] = tensor
        else:
            inputs[accessor.name] = tensor.uniform_(-1, 1) if dtype.is_floating_point else tensor.random_(sizes["V"])
    return inputs, outputs


def checked(run, expected, settings):
    """`run` returns a tensor or several. Gives what times it."""

    def wait():
        krn.sync()
        (torch.cuda if settings.gpu else torch.cpu).synchronize()

    found = run()
    wait()
    for got, wanted in zip(*([own] if torch.is_tensor(own) else own for own in (found, expected)), strict=True):
        tolerance = max(1e-3, 2 * torch.finfo(wanted.dtype).eps) if wanted.is_floating_point() else 0
        wrong = ~((got - wanted).abs() <= tolerance * wanted.abs().max())
        # Rounding may decide a search's result for a few items.
        assert got.shape == wanted.shape and wrong.sum() <= 1e-3 * wrong.numel() * (not wanted.is_floating_point())
    return lambda: timed(run, settings, wait=wait)
