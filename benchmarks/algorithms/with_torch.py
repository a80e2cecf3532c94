"""PyTorch's cumsum, kept in 32 bits, and its stable sort."""

import torch

from benchmarks.algorithms import checked, shuffled, size_in_bits, spread
from benchmarks.kernels.with_torch import DEVICE, start

__all__ = ["prepare", "start"]

ALGORITHMS = {
    "scan": lambda keys: torch.cumsum(keys, 0, dtype=torch.int32),
    "sort": lambda keys: torch.sort(keys, stable=True).values,
    "argsort": lambda keys: torch.argsort(keys, stable=True),
}


def prepare(case, settings):
    bits = size_in_bits(settings)
    keys = spread(shuffled(torch.arange(2**bits, device=DEVICE), bits), bits).to(torch.int32)
    wait = torch.cuda.synchronize if DEVICE == "cuda" else torch.cpu.synchronize
    return checked(case, settings, ALGORITHMS, keys, lambda tensor: tensor.cpu().numpy(), wait)
