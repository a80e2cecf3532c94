"""Where and how a launch runs."""

from __future__ import annotations

from dataclasses import dataclass

from krn.backends.device import Device, Stream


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

    @property
    def is_full(self) -> bool:
        return self.check == "full" or self.finds_unwritten
