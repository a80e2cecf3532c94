"""torch.compile on a whole chain, or on one step of a time loop."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn.functional import pad

from benchmarks.fusion import arguments, by_slices, checker
from benchmarks.harness.timing import timed
from benchmarks.tensors import device_of, start

__all__ = ["prepare", "start"]

TORCH = SimpleNamespace(
    where=torch.where,
    zeros_around=lambda a, margin: pad(a, (margin,) * 2 * a.ndim),
    edges_around=lambda a: pad(a[None], (1,) * 4, "replicate")[0],
    compile=cache(lambda function: torch.compile(function, dynamic=False, fullgraph=True)),
)


def prepare(case, settings):
    given = arguments(case, settings)
    check = checker(case, given)
    tensors = [torch.from_numpy(own).to(device_of(settings)) if isinstance(own, np.ndarray) else own for own in given]
    check(by_slices.run(TORCH, case, tensors).cpu().numpy())
    wait = (torch.cuda if settings.gpu else torch.cpu).synchronize
    return lambda: timed(lambda: by_slices.run(TORCH, case, tensors), settings, wait=wait)
