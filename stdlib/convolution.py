"""Direct convolution."""

from __future__ import annotations

from typing import Any, Literal, get_args

from krn.dsl.types import Border
from krn.runtime.arrays.halves import computed_in
from krn.runtime.errors import UsageError
from krn.stdlib.call import Array, Call

Extent = Literal["full", "same", "valid"]


def convolve2d(
    image: Array,
    weights: Array,
    mode: Extent = "full",
    border: Border = "zero",
    *,
    out: Array | None = None,
    **options: Any,
) -> Array:
    """As `scipy.signal.convolve2d`. Past the image's edge, `border` is one of the language's rules."""
    call = Call("convolve2d", options, image=image, weights=weights, out=out)
    for name, value, choices in (("mode", mode, get_args(Extent)), ("border", border, get_args(Border))):
        if value not in choices:
            raise UsageError(f"convolve2d: {name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    sizes, taps = call.shape("image", axes=2), call.shape("weights", axes=2)
    if 0 in taps or (mode == "valid" and (taps[0] > sizes[0] or taps[1] > sizes[1])):
        raise UsageError(f"convolve2d: weights of shape {taps} give no {mode!r} result on an image of shape {sizes}")

    (top, height), (left, width) = (_cut(mode, size, count) for size, count in zip(sizes, taps, strict=True))
    if out is None:
        out = call.output((height, width), call.dtype("image"))
    kernel = call.kernels("convolve")[f"with_{border}"]
    wide = computed_in(call.dtype("image"))
    kernel(image, weights, out, A=wide, R=taps[0], C=taps[1], top=top, left=left, Y=height, X=width)
    return out


def _cut(mode: Extent, size: int, taps: int) -> tuple[int, int]:
    """Where the result begins on one axis of the full convolution, and its length."""
    match mode:
        case "full":
            return 0, size + taps - 1
        case "same":
            return (taps - 1) // 2, size
        case "valid":
            return taps - 1, size - taps + 1
