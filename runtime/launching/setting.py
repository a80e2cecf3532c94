"""Where and how a launch runs."""

from __future__ import annotations

from dataclasses import dataclass

from krn.backends.device import Device, Stream
from krn.backends.portable import portable_target
from krn.compiler.program.fusion.target import Target


@dataclass(frozen=True)
class Setting:
    device: Device
    check: str
    fast_math: bool = False
    stream: Stream = None
    axes: tuple[int, ...] | None = None  # to split, if the user named them
    # Other libraries' CUDA streams, whose earlier work comes before the launch, and whose later work comes after it.
    waits_for: tuple[int, ...] = ()
    holds_up: tuple[int, ...] = ()
    is_captured: bool = False  # into another library's graph
    finds_unwritten: bool = False  # it loads what was never written, so it gets all checks to say where
    fuse: bool = False  # a program may be fused

    @property
    def is_full(self) -> bool:
        return self.check == "full" or self.finds_unwritten

    def fusion_target(self, ranks: int) -> Target | None:
        """None if a program's launches run one at a time, as they do where each must look for races."""
        if not self.fuse or self.is_full:
            return None
        device, backend = self.device, self.device.name.partition(":")[0]
        if ranks > 1:
            return portable_target(backend, ranks, on_processors=not getattr(device, "is_gpu", True))
        return Target(backend, ranks, device.tiling, f"{device.fingerprint} {device.threads}")
