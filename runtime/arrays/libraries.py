"""What PyTorch and CuPy know of an array and DLPack does not tell. krn never imports either."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

from krn.runtime.arrays.values import MismatchError
from krn.runtime.errors import UsageError
from krn.runtime.process import CAPTURING, is_capturing


def is_tensor(given: object) -> bool:
    return isinstance(given, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_bf16_tensor(given: Any) -> bool:
    """NumPy cannot take one."""
    return is_tensor(given) and given.dtype is sys.modules["torch"].bfloat16


def is_cupy(given: object) -> bool:
    return isinstance(given, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_lazy(given: Any) -> bool:
    """Whether it is a view whose values PyTorch negates or conjugates only when it reads them."""
    return is_tensor(given) and bool(given.is_neg() or given.is_conj())


def stream_number(handle: int) -> int:
    """0 and 1 both name the default stream."""
    return handle if handle > 1 else 0


def current_stream(given: Any, ordinal: int) -> int | None:
    """On which the library of a CUDA array would work on it now, if the library has such a notion."""
    if is_tensor(given):
        return stream_number(sys.modules["torch"].cuda.current_stream(ordinal).cuda_stream)
    if is_cupy(given):
        return stream_number(sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr)
    return None


def current_streams(ordinal: int) -> list[int]:
    """Of each library that is loaded and may use CUDA. No library's default stream is among them."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    handles = [torch.cuda.current_stream(ordinal).cuda_stream] if torch and torch.cuda.is_initialized() else []
    handles += [cupy.cuda.get_current_stream(ordinal).ptr] if cupy else []
    return list(filter(stream_number, handles))


def refuse_while_capturing(what: str) -> None:
    """For a change of a buffer that would happen once now, and not in the replays of a CUDA graph."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if (
        (CAPTURING and is_capturing())
        or (torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        or (cupy and _is_cupy_capturing(cupy))
    ):
        raise UsageError(f"{what} cannot be captured in a CUDA graph; do it before the capture, or with a kernel")


def _is_cupy_capturing(cupy: Any) -> bool:
    with suppress(RuntimeError):  # there is no device
        return bool((stream := cupy.cuda.get_current_stream()).ptr and stream.is_capturing())
    return False


def plain_tensor(tensor: Any) -> Any:
    """One whose memory holds its values, and that autograd does not follow."""
    if tensor.requires_grad:
        if sys.modules["torch"].is_grad_enabled():
            raise MismatchError(
                "the tensor requires a gradient, and autograd cannot follow a kernel; use krn.torch.op, launch "
                "under torch.no_grad(), or pass its .detach()"
            )
        tensor = tensor.detach()
    return tensor.resolve_conj().resolve_neg()


def require_writable(given: Any) -> None:
    if is_lazy(given):
        verb, method = ("negates", "resolve_neg") if given.is_neg() else ("conjugates", "resolve_conj")
        raise MismatchError(f"the kernel writes it, but PyTorch {verb} this view lazily; pass its .{method}()")


def note_write(given: Any) -> None:
    """Autograd then refuses a gradient that needs the old values."""
    if is_tensor(given):
        sys.modules["torch"].autograd.graph.increment_version(given)
