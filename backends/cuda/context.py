"""A device's primary context, which PyTorch and CuPy share."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any

from cuda.bindings import driver as bindings
from pycuda import driver

from krn.backends.device import Device
from krn.backends.errors import BackendError
from krn.backends.forks import inherited


class Context:
    """Current inside `with`, on any thread. Outside it the thread's own context is left as it was."""

    def __init__(self, device: Any, owner: Device, is_default: bool) -> None:
        self.name, self._owner, self._is_default = owner.name, owner, is_default
        self._require_own()
        try:
            self.primary = device.retain_primary_context()
        except driver.Error as error:
            raise self.failure(error) from error
        self.handle: int = self.primary.handle
        # pycuda tears down its objects noisily, or not at all, on any thread but the one that made the context.
        # So all that is in `kept` at exit, and the context, are left to the driver.
        self.kept: dict[int, Any] = {}
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def keep(self, resource: Any) -> Any:
        self.kept[id(resource)] = resource
        return resource

    def failure(self, error: BaseException) -> BackendError:
        return inherited(self.name) if self._owner.is_inherited else BackendError(f"{self.name}: {error}")

    def _require_own(self) -> None:
        if self._owner.is_inherited:
            raise inherited(self.name)

    def stays_current(self) -> bool:
        """A thread without a context gets that of device 0 for good, as from CUDA's runtime. That spares each push."""
        self._require_own()
        if not self._is_default or int(self.call(bindings.cuCtxGetCurrent)):
            return False
        self.call(bindings.cuCtxSetCurrent, self.handle)
        return True

    def __enter__(self) -> None:
        self._require_own()
        try:
            self.primary.push()
        except driver.Error as error:
            raise self.failure(error) from error

    def __exit__(self, _: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        driver.Context.pop()
        if isinstance(error, driver.Error):
            raise self.failure(error) from error

    def results(self, function: Callable[..., tuple[Any, ...]], *arguments: Any) -> list[Any]:
        """Of a function of cuda-bindings, for the little that pycuda lacks."""
        status, *results = function(*arguments)
        if status:
            raise BackendError(f"{self.name}: {function.__name__} failed: {status.name}")
        return results

    def call(self, function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
        results = self.results(function, *arguments)
        return results[0] if results else None

    def new_event(self) -> Any:
        return self.call(bindings.cuEventCreate, bindings.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)

    def new_stream(self) -> Any:
        return self.keep(driver.Stream(bindings.CUstream_flags.CU_STREAM_NON_BLOCKING.value))

    @contextmanager
    def beside_captures(self) -> Iterator[None]:
        """While any stream is captured, the driver refuses allocations and queries unless the thread asks for them."""
        relaxed = bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        before = self.call(bindings.cuThreadExchangeStreamCaptureMode, relaxed)
        try:
            yield
        finally:
            self.call(bindings.cuThreadExchangeStreamCaptureMode, before)
