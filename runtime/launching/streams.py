"""Puts a launch on CUDA in the order of other libraries' streams, and keeps their arrays alive until it has ended."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from krn.backends.device import Stream
from krn.runtime.arrays.libraries import current_streams, is_cupy, is_tensor
from krn.runtime.binding.binder import Call
from krn.runtime.containers.operands import DeviceArray
from krn.runtime.launching.setting import Setting
from krn.runtime.process import CAPTURING

# For each living CuPy array that owns memory which krn has used, by its id: the streams of those launches.
WATCHED: dict[int, set[Stream]] = {}


def arrays_on(device: object, call: Call) -> dict[str, DeviceArray]:
    return {name: own for name, own in call.operands.items() if isinstance(own, DeviceArray) and own.device is device}


def streams_of(arrays: Iterable[DeviceArray]) -> list[int]:
    return list(dict.fromkeys(array.stream for array in arrays if array.stream is not None))


def ongoing_capture(device: Any) -> Stream:
    """The stream on which this thread is capturing a graph. A launch beside it would be missing from the replays."""
    begun: Stream = device.captured_stream() if device in CAPTURING else None
    return begun or next(filter(device.is_captured, current_streams(device.ordinal)), None)


def with_stream(setting: Setting, call: Call, named: int | None) -> Setting:
    """A launch takes the stream that `on` named, or else that of its arrays, or else that of an ongoing capture."""
    device: Any = setting.device
    theirs = streams_of(arrays_on(device, call).values())
    streams = theirs if named is None else list(dict.fromkeys([named, *theirs]))
    if named is None and not any(streams) and (ongoing := ongoing_capture(device)):
        streams = [ongoing]
    if captured := [stream for stream in streams if device.is_captured(stream)]:
        others = tuple(captured[1:])
        return replace(setting, stream=captured[0], waits_for=others, holds_up=others, is_captured=True)
    stream = next(filter(None, streams), 0) if named is None else named
    others = tuple(other for other in streams if other != stream)
    return replace(setting, stream=stream or None, waits_for=others, holds_up=others if named is None else ())


@contextmanager
def in_order(call: Call, setting: Setting) -> Iterator[None]:
    device: Any = setting.device
    for other in setting.waits_for:
        device.order(other, setting.stream or 0)
    try:
        with device.using(setting.stream):
            yield
    finally:
        for other in setting.holds_up:
            device.order(setting.stream or 0, other)
        for array in () if setting.is_captured else arrays_on(device, call).values():
            keeper(array, setting)(array.source if is_tensor(array.source) or is_cupy(array.source) else array)


def keeper(array: DeviceArray, setting: Setting) -> Callable[[Any], None]:
    """What to call after a launch. It takes a tensor or a CuPy array of this kind, and else the `DeviceArray`."""
    device: Any = setting.device
    if is_cupy(array.source):
        return partial(_watch, device, setting.stream)
    if is_tensor(array.source):
        is_current = array.stream == (setting.stream or 0)
        current = sys.modules["torch"].cuda.current_stream(device.ordinal) if is_current else None
        return partial(_keep_tensor, device, setting.stream, current)
    return partial(device.keep_alive, size=array.twin.nbytes, stream=setting.stream)


def _keep_tensor(device: Any, stream: Stream, current: Any, tensor: Any) -> None:
    """PyTorch's allocator can wait for a stream of PyTorch's. Memory that it did not allocate is not resizable."""
    storage = tensor.untyped_storage()
    if current is not None and storage.resizable():
        tensor.record_stream(current)
    else:
        device.keep_alive(storage, storage.nbytes(), stream)


def _watch(device: Any, stream: Stream, array: Any) -> None:
    """An event after each launch would cost too much, so the memory is held only from when its array dies."""
    owner = array if array.base is None else array.base
    if id(owner) not in WATCHED:
        WATCHED[id(owner)] = set()
        weakref.finalize(owner, _keep_memory, device, id(owner), owner.data).atexit = False
    WATCHED[id(owner)].add(stream)


def _keep_memory(device: Any, key: int, pointer: Any) -> None:
    for stream in WATCHED.pop(key):
        device.keep_alive(pointer, pointer.mem.size, stream)
