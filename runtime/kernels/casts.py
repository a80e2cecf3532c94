"""The kernels behind `Buffer.astype`, which lies in a layer that cannot launch."""

from __future__ import annotations

from functools import cache

from krn.backends.device import Device
from krn.runtime.arrays.dtypes import type_name
from krn.runtime.containers.buffer import Buffer
from krn.runtime.kernels.kernel import Kernel
from krn.runtime.kernels.module import compile


@cache
def _kernel(source: str, target: str, axes: int, backend: str | None) -> Kernel:
    """It needs no checks, and must not take the unwritten elements that it passes on for faults."""
    dims, index = (f"[{', '.join(f'{name}{axis}' for axis in range(axes))}]" * bool(axes) for name in "Ni")
    domain = f"over ({', '.join(f'i{axis} in 0..N{axis}' for axis in range(axes))})" * bool(axes)
    text = (
        f"kernel astype(x: read {source}{dims}, y: write {target}{dims}) {domain} {{ y{index} = {target}(x{index}); }}"
    )
    return compile(text, backend=backend, check="off", fast_math=False).kernels["astype"]


def cast(source: Buffer, target: Buffer, device: Device | None) -> None:
    _kernel(type_name(source.dtype), type_name(target.dtype), source.ndim, device and device.name)(source, target)


Buffer.cast = cast
