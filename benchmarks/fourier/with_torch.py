"""cuFFT, through PyTorch."""

import torch

from benchmarks.fourier import checked
from benchmarks.kernels.with_torch import DEVICE, start

__all__ = ["prepare", "start"]


def prepare(case, settings):
    wait = torch.cuda.synchronize if DEVICE == "cuda" else torch.cpu.synchronize
    return checked(
        case, settings, torch.fft.fftn, lambda x: torch.from_numpy(x).to(DEVICE), lambda y: y.cpu().numpy(), wait
    )
