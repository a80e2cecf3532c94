"""Kernels and programs as PyTorch operators. Nothing else in krn imports PyTorch."""

from importlib.util import find_spec

from krn.backends.errors import BackendError

if find_spec("torch") is None:
    raise BackendError("krn.torch needs PyTorch: pip install torch")

from krn.torch.operators import Operator, op

__all__ = ["Operator", "op"]
