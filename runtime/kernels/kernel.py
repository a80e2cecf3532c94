"""A kernel as a Python callable."""

from __future__ import annotations

import inspect
import keyword
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from krn.backends.device import Device
from krn.backends.errors import LaunchError
from krn.dsl.header import KernelHeader
from krn.runtime.arrays.libraries import note_write, stream_number
from krn.runtime.binding.binder import Binder, Call
from krn.runtime.compiled.checked import CheckedSource
from krn.runtime.compiled.launch_shape import LaunchShape
from krn.runtime.compiled.specialization import Specialization
from krn.runtime.containers.buffer import Buffer
from krn.runtime.containers.operands import DeviceArray
from krn.runtime.containers.stack import Stack
from krn.runtime.devices import backend_of, choose, is_cuda
from krn.runtime.launching.arrangement import Arrangement
from krn.runtime.launching.calls import AnySite, SiteFor, launch
from krn.runtime.launching.capture import launch_into_graph
from krn.runtime.launching.fast_path import LIBRARIES, fast_path
from krn.runtime.launching.outputs import allocate_outputs, initial_bytes, result_of
from krn.runtime.launching.readers import arguments_of
from krn.runtime.launching.script import MISS
from krn.runtime.launching.setting import Setting
from krn.runtime.launching.sites import site_for
from krn.runtime.launching.streams import in_order, with_stream
from krn.runtime.options import Options
from krn.runtime.process import CAPTURING, LOCK, RECORDING, Step, is_capturing, recorded_steps
from krn.runtime.ranks.world import SOLO
from krn.runtime.recent import Recent

if TYPE_CHECKING:
    from krn.compiler.gradients.request import Request
    from krn.runtime.kernels.derivative import Derivative

_KEPT_PATHS = 16
_KEPT_VARIATIONS = 64


class Kernel:
    """Call it with arguments by position or by name. Omitted `write` and `reduce` arguments are made and returned."""

    def __init__(
        self, binder: Binder, options: Options, stream: int | None = None, axes: tuple[int, ...] | None = None
    ) -> None:
        self.header: KernelHeader = binder.header
        self.options, self.name = options, binder.header.name
        self.__name__, self.__doc__ = self.name, binder.header.doc
        self._binder, self._stream, self._axes = binder, stream, axes
        self._stream_owners: dict[type, object] = {}  # a library destroys a stream with its object
        self._site_for: SiteFor = _program_site_for if binder.header.is_program else site_for
        self._seen: Recent[Hashable, bool] = Recent(_KEPT_VARIATIONS)  # kinds of call, and whether each has a fast path
        self._fast_paths: tuple[Callable[..., Any], ...] = ()  # the last to be used comes first
        self._variations: Recent[object, Kernel] = Recent(_KEPT_VARIATIONS)

    def __call__(self, /, *positional: Any, **keywords: Any) -> Any:
        with LOCK:
            if not (RECORDING or (CAPTURING and is_capturing())):
                for path in (paths := self._fast_paths):
                    result = path(positional, keywords)
                    if result is not MISS:
                        if path is not paths[0]:
                            self._fast_paths = tuple(dict.fromkeys((path, *paths)))
                        return result
            return self._launch(positional, keywords)

    def bind(self, given: Mapping[str, Any]) -> Call:
        return self._binder.bind(given, self._stream)

    @property
    def placing(self) -> tuple[Options, int | None, tuple[int, ...] | None]:
        """Its options, its stream and the axes that it splits."""
        return self.options, self._stream, self._axes

    def _launch(self, positional: Sequence[Any], keywords: dict[str, Any]) -> Any:
        given = self._binder.by_name(positional, keywords)
        call = self.bind(given)
        setting = self._setting(call)
        if (steps := recorded_steps()) is not None:
            outputs = allocate_outputs(call)
            steps += self._recorded(given, call)
            return result_of(outputs)
        _note_writes(call, given)
        if setting.is_captured:
            return result_of(launch_into_graph(call, setting, self._site_for))
        outputs = allocate_outputs(call)
        with _ordered(call, setting):
            site, operands = launch(call, setting, self._site_for)
        if operands.is_plain:
            self._add_fast_path(site, call, given, tuple(keywords))
        return result_of(outputs)

    def _add_fast_path(self, site: AnySite, call: Call, given: dict[str, Any], keywords: Sequence[str]) -> None:
        """For a kind of call that has come before."""
        if (
            arguments := arguments_of(self.header, call, given, keywords, site.arrangement.communicator.size > 1)
        ) is None:
            return
        key = site, tuple(arguments.items()), tuple(call.aliases.items()), *(own in sys.modules for own in LIBRARIES)
        if key not in self._seen:
            self._seen.add(key, False)
        elif not self._seen[key]:
            path, self._seen[key] = fast_path(site, call, arguments, len(keywords)), True
            if len(self._fast_paths) == _KEPT_PATHS:
                self._seen.clear()
            self._fast_paths = path, *self._fast_paths[: _KEPT_PATHS - 1]

    @property
    def device(self) -> Device:
        """Where it runs, unless its arguments are on another GPU."""
        return choose(self.options.backend)

    def _setting(self, call: Call) -> Setting:
        device = self.device
        arrays = (operand for operand in call.operands.values() if isinstance(operand, DeviceArray))
        theirs = [array.device for array in arrays if backend_of(array.device) == backend_of(device)]
        if is_cuda(device) and len(set(theirs)) > 1:
            names = " and ".join(sorted({own.name for own in theirs}))
            raise LaunchError(f"{self.header.keyword} {self.name}: its arrays are on different devices, {names}")
        device = next(iter(theirs), device)
        axes = len(call.launch_shape.domain)
        if self._axes and self.header.is_program:
            raise LaunchError(f"program {self.name}: split is for a kernel; each of its launches chooses its own axes")
        if self._axes and max(self._axes) >= axes:
            raise LaunchError(
                f"{self.header.keyword} {self.name}: cannot split axis {max(self._axes)} of a domain with {axes} axes"
            )
        options = self.options
        setting = Setting(device, options.kernel_check, options.fast_math, axes=self._axes, fuse=options.fuse)
        # The other devices have one order, which serves for any stream.
        return with_stream(setting, call, self._stream) if is_cuda(device) else setting

    def _recorded(self, given: dict[str, Any], call: Call) -> list[Step]:
        for name, operand in call.operands.items():
            if isinstance(operand, np.ndarray):
                raise LaunchError(
                    f"{self.header.keyword} {self.name}: only buffers can be recorded, but {name} is on the host"
                )
        accessors = call.launch_shape.signature.accessors
        outputs: dict[str, Any] = {
            own.name: call.operands[own.name] for own in accessors if given.get(own.name) is None
        }
        frozen = {name: value if name in call.operands else deepcopy(value) for name, value in given.items()}
        frozen = {name: value for name, value in frozen.items() if name not in outputs}
        stacks = [own for own in accessors if isinstance(call.operands[own.name], Stack)]
        if outputs and any(own.mode != "push" for own in stacks):
            return [Step(partial(self._replay_into, frozen, outputs))]
        fills = [(outputs[own.name], initial_bytes(own)) for own in accessors if own.name in outputs]
        resets = [Step(partial(output.fill_with, pattern), fill=(output, pattern)) for output, pattern in fills]
        return [*resets, Step(partial(self, **frozen, **outputs), launch=(self, frozen | outputs))]

    def _replay_into(self, given: dict[str, Any], outputs: dict[str, Buffer]) -> None:
        """The outputs' shapes may follow a stack's size, so they get new memory each time."""
        result = self(**given)
        for output, new in zip(outputs.values(), result if len(outputs) > 1 else [result], strict=True):
            output.take_over(new)

    def on(self, *, stream: Any = None, split: int | Sequence[int] | None = None) -> Kernel:
        """The same kernel on a CUDA stream, or split between ranks on these axes. With no axes, one rank runs it."""
        key = (
            self._stream if stream is None else _stream_handle(stream),
            self._axes if split is None else _axes(split),
        )
        kernel = self._variations.get(key) or self._variations.add(key, Kernel(self._binder, self.options, *key))
        kernel._stream_owners = (
            self._stream_owners if stream is None else {type(stream): stream}
        ) | kernel._stream_owners
        return kernel

    def vjp(self, *names: str, value: bool = False) -> Derivative:
        """The gradient by these inputs. It takes the inputs, and `d_NAME=` for outputs; `value` adds the outputs."""
        from krn.runtime.kernels.derivative import Derivative

        return Derivative(self, "vjp", names, value)

    def jvp(self, *names: str, value: bool = False) -> Derivative:
        """The tangents of the float outputs. It takes the inputs, and `d_NAME=` for each of these."""
        from krn.runtime.kernels.derivative import Derivative

        return Derivative(self, "jvp", names, value)

    def with_binder(self, binder: Binder) -> Kernel:
        """A program with the same options and stream. Each of its launches chooses its own split, if there is one."""
        kernel = Kernel(binder, self.options, self._stream, None if self._axes else self._axes)
        kernel._stream_owners = self._stream_owners
        return kernel

    def __reduce__(self) -> tuple[object, ...]:
        """A stream belongs to its process, so it stays behind."""
        return _unpickled, (self.source, self.name, self.options, self._axes, self._binder.request)

    def __copy__(self) -> Kernel:
        return self

    def __deepcopy__(self, memo: object) -> Kernel:
        return self

    @property
    def request(self) -> Request | None:
        """If it computes a derivative."""
        return self._binder.request

    @property
    def source(self) -> CheckedSource:
        return self._binder.source

    def describe(self, /, *positional: Any, **keywords: Any) -> LaunchShape:
        """What a launch would be, without running it. An array needs only a shape and a dtype, and may be left out."""
        with LOCK:
            return self._binder.describe(self._binder.by_name(positional, keywords))

    def specialize(self, /, **types_and_constants: Any) -> Specialization:
        """The kernel with its type parameters and `const` parameters fixed. Arrays may stand for types."""
        with LOCK:
            return self._binder.specialize(self._binder.by_name((), types_and_constants))

    def emit(self, target: str, /, **types_and_constants: Any) -> str:
        """The source for "cuda", "opencl" or "llvm". It serves all sizes up to 2^30, with the checks they need.

        A program gives its host's steps as a comment, and then the source of each of its kernels.
        """
        from krn.runtime.kernels.emitting import TARGETS, sources_of

        if target not in TARGETS:
            raise LaunchError(f"emit: the target must be one of {', '.join(TARGETS)}, not {target!r}")
        with LOCK:
            specialization, options = self.specialize(**types_and_constants), self.options
            sources = sources_of(specialization, target, options.kernel_check, options.fast_math, options.fuse)
            return "\n".join(sources.values())

    @property
    def __signature__(self) -> inspect.Signature:
        """A name that Python reserves has an underscore added here, and goes by position or through `**`."""
        kinds = inspect.Parameter
        parameters: list[inspect.Parameter] = []
        for own in reversed(self.header.parameters):
            may_be_left_out = own.kind in ("write", "reduce") or own.default is not None
            is_optional = may_be_left_out and all(later.default is not kinds.empty for later in parameters)
            annotation = (own.declaration if is_optional else own.written).partition(":")[2].strip()
            default = own.default if is_optional else kinds.empty
            parameters.insert(
                0, kinds(_spelled(own.name), kinds.POSITIONAL_OR_KEYWORD, default=default, annotation=annotation)
            )
        named = (*self.header.symbols, *self.header.type_parameters)
        return inspect.Signature(
            parameters + [kinds(_spelled(name), kinds.KEYWORD_ONLY, default=None) for name in named]
        )

    def __repr__(self) -> str:
        generics = f"<{', '.join(self.header.type_parameters)}>" if self.header.type_parameters else ""
        parameters = ", ".join(own.written for own in self.header.parameters)
        return f"<{self.header.keyword} {self.name}{generics}({parameters})>"


@lru_cache(maxsize=_KEPT_VARIATIONS)
def _unpickled(
    source: CheckedSource, name: str, options: Options, axes: tuple[int, ...] | None, request: Request | None
) -> Kernel:
    """A worker that is sent a kernel with each task prepares it only once."""
    if request is None:
        return Kernel(Binder(source, source.kernels[name]), options, axes=axes)
    from krn.runtime.binding.derivatives import binder_for

    return Kernel(binder_for(source, name, request), options, axes=axes)


def _program_site_for(arrangement: Arrangement) -> AnySite:
    from krn.runtime.programs.sites import program_site_for

    return program_site_for(arrangement)


def _note_writes(call: Call, given: dict[str, Any]) -> None:
    for accessor in call.launch_shape.signature.accessors:
        if accessor.mode != "read":
            note_write(given.get(accessor.name))


def _ordered(call: Call, setting: Setting) -> AbstractContextManager[None]:
    if not is_cuda(setting.device):
        return nullcontext()
    if setting.stream is not None:  # a capture may follow, and some leave no stream on which to clear this
        SOLO.watch.for_graphs(setting.device)
    return in_order(call, setting)


def _spelled(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


def _stream_handle(stream: Any) -> int:
    """From a handle, or from a stream of PyTorch, CuPy, pycuda or cuda.core."""
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        stream = (protocol() if callable(protocol) else protocol)[1]
    for attribute in ("cuda_stream", "ptr", "handle"):
        stream = getattr(stream, attribute, stream)
    if not isinstance(stream, int | np.integer) or stream < 0:
        raise LaunchError(f"on: stream must be a CUDA stream or its handle, not {stream!r}")
    return stream_number(int(stream))


def _axes(split: Any) -> tuple[int, ...]:
    axes = tuple(split) if isinstance(split, tuple | list) else (split,)
    if not all(isinstance(axis, int | np.integer) and axis >= 0 for axis in axes) or len(set(axes)) < len(axes):
        raise LaunchError(f"on: split must be different axes of the domain, counted from 0, not {split!r}")
    return tuple(sorted(map(int, axes)))
