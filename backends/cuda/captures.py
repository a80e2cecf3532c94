"""The graphs that other libraries capture krn's launches into, and the memory that their replays use."""

from __future__ import annotations

import ctypes
import threading
from dataclasses import dataclass, field
from typing import Any

from cuda.bindings import driver as bindings

from krn.backends.cuda.context import Context

# The driver tells of a graph's end from a thread of its own, perhaps while Python exits. So its callback is a C
# function that does no more than store something other than 0 at the address that it is given.
_SET_FLAG = ctypes.cast(ctypes.CDLL(None).time, ctypes.c_void_p).value


def is_capturing(stream: int) -> bool:
    """The context must be current."""
    failed, status = bindings.cuStreamIsCapturing(stream)
    return not failed and bool(status)


@dataclass(eq=False)
class Capture:
    stream: int  # the user's, which may be gone once the capture has ended
    twin: Any  # a pycuda stream, which is part of the capture until then
    thread: int = field(default_factory=threading.get_ident)
    kept: list[object] = field(default_factory=list)  # for as long as the graph exists
    is_destroyed: ctypes.c_int64 = field(default_factory=ctypes.c_int64)


class Captures:
    """All methods need the context current."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._open: dict[int, Capture] = {}  # by the driver's number
        self._graphs: list[Capture] = []
        self._spare_twins: list[Any] = []
        context.keep(self)  # the driver has the addresses of the flags

    def __bool__(self) -> bool:
        """False if there is certainly no capture and no graph. This one needs no context."""
        return bool(self._open or self._graphs)

    def open(self) -> list[Capture]:
        """Those that are still going on."""
        for number, capture in list(self._open.items()):
            if not is_capturing(capture.twin.handle) and self._open.pop(number, None) is not None:
                self._spare_twins.append(capture.twin)
        return list(self._open.values())

    def has_graphs(self) -> bool:
        """Whether a replay may run, on any stream."""
        self._graphs = [capture for capture in self._graphs if not capture.is_destroyed.value]
        return bool(self._graphs)

    def of(self, stream: int) -> Capture:
        """The stream is being captured. If the capture is new, the caller must order its twin after the stream."""
        call = self._context.call
        _, number, graph, *_ = self._context.results(bindings.cuStreamGetCaptureInfo, stream)
        if int(number) not in self._open:
            self.open()
            self.has_graphs()
            capture = Capture(stream, self._spare_twins.pop() if self._spare_twins else self._context.new_stream())
            flags = bindings.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC.value
            flag = ctypes.addressof(capture.is_destroyed)
            token = call(bindings.cuUserObjectCreate, flag, bindings.CUhostFn(_SET_FLAG), 1, flags)
            self._graphs.append(capture)
            move = bindings.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE.value
            call(bindings.cuGraphRetainUserObject, graph, token, 1, move)
            self._open[int(number)] = capture
        return self._open[int(number)]
