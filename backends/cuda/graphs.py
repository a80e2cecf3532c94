"""Replays a round of launches and fills as a CUDA graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as bindings

from krn.backends.cuda.streams import Streams

_NODES = 128  # in one graph, if the rounds allow it: launching a graph costs as much as several of its kernels


class Graphs:
    def __init__(self, streams: Streams, run_round: Callable[[], object], steps: int) -> None:
        """`run_round` gives `steps` kernels and fills to the device, and returns the memory that must outlive them."""
        self._streams, self._context, self._run_round = streams, streams.context, run_round
        self._batch = max(1, _NODES // steps)
        self._graphs: dict[int, Any] = {}  # by their number of rounds
        self._held: list[object] = []

    def play(self, rounds: int) -> None:
        with self._context:
            self._streams.join()
            for length in [self._batch] * (rounds // self._batch) + [1] * (rounds % self._batch):
                if length not in self._graphs:
                    self._graphs[length] = self._capture(length)
                self._context.call(bindings.cuGraphLaunch, self._graphs[length], 0)

    def _capture(self, rounds: int) -> Any:
        call = self._context.call
        with self._streams.diverted() as stream:
            call(bindings.cuStreamBeginCapture, stream, bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                for _ in range(rounds):
                    self._held.append(self._run_round())
            finally:
                graph = call(bindings.cuStreamEndCapture, stream)
        executable = call(bindings.cuGraphInstantiate, graph, 0)
        call(bindings.cuGraphDestroy, graph)
        weakref.finalize(self, bindings.cuGraphExecDestroy, executable).atexit = False
        return executable
