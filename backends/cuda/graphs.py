"""Launches and fills as a CUDA graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from cuda.bindings import driver as bindings

from krn.backends.cuda.streams import Streams


class Graph:
    def __init__(self, streams: Streams, run: Callable[[], object]) -> None:
        """`run` gives its work to the device, which only notes it, and returns the memory that must outlive that."""
        self._streams, self._context = streams, streams.context
        call = self._context.call
        with self._context:
            streams.join()
            with streams.diverted() as stream:
                call(bindings.cuStreamBeginCapture, stream, bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
                try:
                    self._held = run()
                finally:
                    graph = call(bindings.cuStreamEndCapture, stream)
            self._executable = call(bindings.cuGraphInstantiate, graph, 0)
            call(bindings.cuGraphDestroy, graph)
        weakref.finalize(self, bindings.cuGraphExecDestroy, self._executable).atexit = False

    def play(self) -> None:
        with self._context:
            self._streams.join()
            self._context.call(bindings.cuGraphLaunch, self._executable, 0)
