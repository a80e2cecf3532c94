"""An array that belongs to no back end and no rank."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, ClassVar
from zlib import crc32

import numpy as np

from krn.backends.device import Device, MemoryKind
from krn.backends.errors import LaunchError
from krn.compiler.boxes import Shape, slices, whole
from krn.runtime import options
from krn.runtime.arrays.dlpack import Strided
from krn.runtime.arrays.dtypes import native, type_name
from krn.runtime.arrays.host import Array
from krn.runtime.arrays.libraries import refuse_while_capturing
from krn.runtime.callers import user_line
from krn.runtime.containers import exports
from krn.runtime.containers.base import (
    about,
    checked_dtype,
    checked_path,
    checked_shape,
    data_key,
    element_bytes,
    elements,
    host_call,
    read_only,
)
from krn.runtime.containers.indexing import Selection, select
from krn.runtime.containers.valued import Valued
from krn.runtime.containers.view import MODES, HostView
from krn.runtime.devices import host
from krn.runtime.errors import BadIndexError, UsageError, WrongTypeError
from krn.runtime.faults.fault import KernelFault
from krn.runtime.formats import npy, writing
from krn.runtime.formats.datasets import Dataset
from krn.runtime.memory import access, copies, sliced
from krn.runtime.memory.store import Store
from krn.runtime.planning.directory import BLANK
from krn.runtime.planning.slicing import Slicing
from krn.runtime.process import LOCK, Step, recorded_steps, refuse_while_recording
from krn.runtime.ranks import background
from krn.runtime.ranks.communicator import Communicator
from krn.runtime.ranks.world import SOLO


class Buffer(Valued):
    """Made by `krn.buffer`, `zeros`, `full`, `empty`, `from_parts`, `read_npy` and `read_hdf5`, or by a launch.

    All but `shape`, `dtype` and `local_parts` is collective: every rank makes the same calls.
    """

    communicator: Communicator
    slicing: Slicing | None = None  # of a view that is less than the whole store
    base: Buffer | None = None  # of a view: the buffer that owns the elements
    cast: ClassVar[Callable[[Buffer, Buffer, Device | None], None]]  # set above this layer, since it launches a kernel

    def __init__(self, store: Store, name: str | None = None) -> None:
        self.store, self.communicator, self.dtype, self.name = store, store.communicator, store.placement.dtype, name
        self.is_busy = 0  # freed, or open for writing in this many host views: then no launch may use it
        self._views: list[HostView] = []  # those
        self._made_at = user_line()
        self._freed_at: tuple[str, int] | None = None

    @property
    def shape(self) -> Shape:
        return self.store.placement.shape

    @property
    def elements(self) -> Slicing:
        """Which of its store's it has."""
        return self.slicing or Slicing.whole(self.shape)

    @property
    def _owner(self) -> Buffer:
        return self if self.base is None else self.base

    @property
    def view(self) -> Viewer:
        """`b.view[index]` is a buffer that shares the elements which integers and slices select."""
        return Viewer(self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def memory(self) -> str:
        return self.store.kind

    @property
    def comm(self) -> Any:
        """What to pass as `comm=` to make another buffer on the same ranks."""
        return self.communicator if self.communicator.user_comm is None else self.communicator.user_comm

    @property
    def label(self) -> str:
        return f"buffer {self.name!r}" if self.name else "a buffer"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a buffer without axes has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        state = (
            "freed"
            if self._owner._freed_at
            else f"on {self.communicator.size} rank{'s' * (self.communicator.size > 1)}"
        )
        state = state if self.base is None else f"a view, {state}"
        return f"<krn.Buffer{name} {type_name(self.dtype)}{list(self.shape)}, {state}>"

    def host_fault(self, kind: str, message: str, notes: tuple[str, ...], **fields: Any) -> KernelFault:
        file, line = user_line()
        notes = (*notes, "the buffer was made at {}:{}".format(*self._owner._made_at))
        if self._owner._freed_at is not None:
            notes += ("and freed at {}:{}".format(*self._owner._freed_at),)
        fields = {"shape": self.shape, "name": self.name, "rank": self.communicator.rank, "device": "host"} | fields
        excerpt = f"{' ' * len(f' {line}')}--> {file}:{line}"
        return KernelFault(kind=kind, message=message, file=file, line=line, excerpt=excerpt, notes=notes, **fields)

    def require_unfreed(self, access: str | None = None) -> None:
        if self._owner._freed_at is not None:
            raise self.host_fault("use-after-free", f"{self.label} was used after it was freed", (), access=access)

    def require_alive(self) -> None:
        self.require_unfreed()
        if self.is_busy:
            raise LaunchError(f"{self.label} is open for writing in a host view; launch after the `with` block")

    def _call(self, method: str, key: int = 0, reads: bool = False) -> AbstractContextManager[None]:
        self.require_unfreed("read" if reads else "write")
        return host_call(self.communicator, f"{self._subject}.{method}", key, reads, self.store.suspect)

    @property
    def _subject(self) -> str:
        return f"buffer {self.store.number}{'' if self.slicing is None else f'.view{self._text(self.slicing)}'}"

    def numpy(self, root: int | None = None) -> Any:
        """A copy on every rank. With `root`, only that rank gets it, and the others None."""
        if root is not None and not (isinstance(root, int | np.integer) and 0 <= root < self.communicator.size):
            raise UsageError(f"numpy: root must be a rank from 0 to {self.communicator.size - 1}, not {root!r}")
        with self._call(f"numpy({'' if root is None else f'root={root}'})", reads=True):
            root = None if root is None else int(root)
            if self.slicing is None:
                data = access.read(self.store, whole(self.shape), root)
            else:
                data = sliced.read(self.store, self.slicing, root)
        return None if data is None else data.view(self.dtype)

    def __iter__(self) -> Iterator[Any]:
        yield from read_only(self.numpy())

    def _select(self, index: Any) -> Selection:
        """Of the store."""
        selection = select(index, self.shape)
        return selection if self.slicing is None else replace(selection, slicing=self.slicing.then(selection.slicing))

    def _read(self, slicing: Slicing) -> Array:
        data = sliced.read(self.store, slicing)
        assert data is not None
        return data.view(self.dtype)

    def __getitem__(self, index: Any) -> Any:
        """A read-only copy."""
        selection = self._select(index)
        with self._call(f"read{self._text(selection.slicing)}", reads=True):
            return read_only(self._read(selection.slicing))[selection.inner]

    def _text(self, slicing: Slicing) -> str:
        """For ranks to compare."""
        return slicing.describe() if self.communicator.size > 1 else "[...]"

    def __setitem__(self, index: Any, value: Any) -> None:
        refuse_while_capturing("a store from the host")
        selection = self._select(index)
        if isinstance(value, Buffer) and self._assign(selection, value):
            return
        with about(f"writing to {self.label}"):
            given = elements(value, self.dtype)
        data = _broadcast(given, selection.shape).reshape(selection.slicing.shape)
        with self._call(f"write{self._text(selection.slicing)}", data_key(self.communicator, given, self.dtype)):
            self._write(selection.slicing, data)

    def _assign(self, selection: Selection, source: Buffer) -> bool:
        """Copy where the data lies, unless the host must check the values or take them from other ranks."""
        converts = source.dtype != self.dtype
        is_plain = not converts or (
            source.dtype.names is None and (self.dtype.kind == "f" or np.can_cast(source.dtype, self.dtype))
        )
        if source.communicator is not self.communicator or not is_plain:
            return False
        source.require_unfreed("read")
        _broadcast(np.broadcast_to(False, source.shape), selection.shape)
        if converts:
            source = source.astype(self.dtype)
        # Drop the axes of length 1 that the target's slicing does not have.
        inner = ((None,) * source.ndim + selection.inner)[len(selection.inner) :]
        kept = Slicing.of(0 if item is None else range(n) for item, n in zip(inner, source.shape, strict=True))
        into, slicing = selection.slicing, source.elements.then(kept)
        with self._call(f"write{self._text(into)} from buffer {source.store.number}{self._text(slicing)}"):
            copies.assign(self.store, into, source.store, slicing)
            self._refresh(self._owner._views, into)
        return True

    def _write(self, slicing: Slicing, data: Array, stored: Array | None = None) -> None:
        sliced.write(self.store, slicing, data, stored)
        self._refresh(self._owner._views, slicing)

    def _refresh(self, views: list[HostView], changed: Slicing) -> None:
        """A host view writes all of itself back, so it must take in what others store there while it is open."""
        for view in views:
            if view.slicing.meets(changed) and (box := view.slicing.within(changed.hull())) is not None:
                view.take_in(box, self._read(view.slicing.part(box)))

    def fill(self, value: Any) -> None:
        with about("fill"):
            pattern = element_bytes(value, self.dtype)
        if (steps := recorded_steps()) is None:
            self.fill_with(pattern)
        else:
            self.require_unfreed("write")
            steps.append(Step(partial(self.fill_with, pattern), fill=(self, pattern)))

    def fill_with(self, pattern: bytes) -> None:
        refuse_while_capturing("fill")
        with LOCK:
            self.require_unfreed("write")
            self.communicator.note(f"{self._subject}.fill(...)", crc32(pattern))
            if self.slicing is None:
                access.fill(self.store, pattern)
            else:
                sliced.fill(self.store, self.slicing, pattern)
            if views := self._owner._views:
                self._refresh(views, self.elements)

    def host(self, mode: str = "readwrite", index: Any = ...) -> AbstractContextManager[HostView]:
        """`with b.host("read", index=np.s_[1:3]) as view:` gives a view of that region, indexed from 0."""
        if mode not in MODES:
            raise UsageError(f"host: the mode must be one of {', '.join(map(repr, MODES))}, not {mode!r}")
        self.require_unfreed()
        return self._host(mode, index)

    @contextmanager
    def _host(self, mode: str, index: Any) -> Iterator[HostView]:
        selection, began_at = self._select(index), "{}:{}".format(*user_line())
        with self._call(f"host({mode!r}, {self._text(selection.slicing)})", reads=True):
            data = self._read(selection.slicing)
            view = HostView(self, mode, selection, data, options.resolve().checks_host)
            if mode != "read":
                self._owner._views.append(view)
                self._owner.is_busy += 1
        try:
            yield view
        finally:
            view.closed_at = began_at
            if mode != "read":
                self._owner._write_back(view, data)

    def _write_back(self, view: HostView, data: Array) -> None:
        with LOCK:
            self._views.remove(view)
            self.is_busy -= 1
            if self._freed_at is None:
                is_marked = bool(self.store.holes()) or self.store.placement.tracked
                key = hash((data_key(self.communicator, data), is_marked and bool(view.stored.all())))
                with self._call("host(...) ends", key):
                    if self.store.exported is not None:  # another library's stores pass unseen
                        self._refresh([view], view.slicing)
                    self._write(view.slicing, data, view.stored)

    def copy(self) -> Buffer:
        """An independent buffer, copied where the data lies."""
        self.require_unfreed("read")
        refuse_while_capturing("copy")
        with self._call("copy()"):
            if self.slicing is not None:
                return Buffer(copies.compacted(self.store, self.slicing), self.name)
            access.adopt_outside_writes(self.store)
            return Buffer(self.store.copy(), self.name)

    def astype(self, dtype: Any) -> Buffer:
        """A new buffer, with each element converted as a cast in a kernel does."""
        wanted = checked_dtype("astype", dtype)
        if wanted == self.dtype:
            return self.copy()
        if wanted.names or self.dtype.names:
            raise UsageError(f"astype: there is no cast from {type_name(self.dtype)} to {type_name(wanted)}")
        self.require_unfreed("read")
        refuse_while_capturing("astype")
        with self._call(f"astype({type_name(wanted)})"):
            # A launch would refuse a buffer that a host view has open, but like `copy` this reads what is stored.
            source, made = (
                Buffer(self.store),
                Buffer(Store(self.shape, wanted, self.communicator, self.store.kind), self.name),
            )
            source = source if self.slicing is None else View(source, self.slicing)
            if self.slicing is not None and self.slicing.has_gaps and self.communicator.size > 1:
                source = source.copy()
            access.fill(made.store, BLANK)
            Buffer.cast(source, made, sliced.device_holding(self.store, self.elements))
            copies.copy_holes(made.store, source.store, source.elements)
            made.store.suspect = self.store.suspect
            return made

    def reshaped(self, shape: Any) -> Buffer:
        """A new buffer with the same elements in row-major order. One length may be -1."""
        lengths = _lengths_for(shape, self.shape)
        if lengths == self.shape:
            return self.copy()
        self.require_unfreed("read")
        refuse_while_capturing("reshaped")
        with self._call(f"reshaped({lengths})"):
            return Buffer(copies.reshaped(self.store, self.elements, lengths), self.name)

    def take_over(self, new: Buffer) -> None:
        """Become a buffer that nobody else has. Shared memory stays in use for as long as the shape does."""
        self.require_alive()
        if self.store.exported is not None and new.shape == self.shape:
            self[...] = new
        else:
            self.store = new.store

    def __reduce__(self) -> tuple[Any, ...]:
        self.require_one_rank_to_pickle()
        return _unpickled, (self.numpy(), self.name, self.store.kind)

    def local_parts(self) -> list[tuple[tuple[slice, ...], Array]]:
        """The parts that this rank owns, each as its slices and a copy. All ranks' parts cover each element once."""
        with LOCK:
            self.require_unfreed("read")
            refuse_while_recording("local_parts()")
            if self.communicator.size == 1:
                self.communicator.settle(suspect=self.store.suspect)
            boxes = (box for own in access.owned_parts(self.store) if (box := self.elements.within(own)) is not None)
            parts = ((box, sliced.read_local(self.store, self.elements.part(box))) for box in boxes)
            return [(slices(box), data.view(self.dtype)) for box, data in parts]

    def write_npy(self, path: str | os.PathLike[str], *, wait: bool = True) -> Any:
        """Each rank writes its own parts. The file appears whole or not at all. Without `wait`, gives a future."""
        target = checked_path("write_npy", path)
        background.wait_for_turn(target, self.nbytes // self.communicator.size, wait)
        with LOCK:
            dataset = self.as_dataset(f"write_npy({str(target)!r}{'' if wait else ', wait=False'})")
            lay_out = partial(npy.lay_out, self.shape, self.dtype)
            return writing.write(self.communicator, target, [dataset], lay_out, wait)

    def as_dataset(self, call: str) -> Dataset:
        """For a file, while the caller holds the lock. Like any read, it raises a pending fault."""
        with self._call(call, reads=True):
            return Dataset.of_store(self.store, self.elements)

    def free(self) -> None:
        """Release the memory now."""
        if self._freed_at is not None:
            raise self.host_fault("double-free", f"{self.label} was freed a second time", ())
        with self._call("free()"):
            self.store.release()
            self._freed_at = user_line()
            self.is_busy += 1

    def exported_layout(self) -> Strided | None:
        return None if self.store.exported is None else exports.layout_of(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """A copy, unless `copy` is False."""
        if copy is False:
            return np.asarray(exports.share(self, host()).as_numpy(), dtype, copy=False)
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return exports.announce(self.store)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        return exports.capsule(self, stream, max_version, dl_device, copy)

    def pyopencl(self) -> Any:
        """A pyopencl array that shares its memory, on the queue that krn uses."""
        return exports.opencl_array(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return exports.cuda_interface(self)


class View(Buffer):
    """What `b.view[index]` gives. Its store, its host views and its end are those of its base."""

    base: Buffer

    def __init__(self, base: Buffer, slicing: Slicing) -> None:
        self.base, self.communicator, self.dtype, self.name = base, base.communicator, base.dtype, base.name
        self.slicing = None if slicing == Slicing.whole(base.shape) else slicing
        self._shape, self._base_shape = slicing.shape, base.shape

    @property
    def store(self) -> Store:  # type: ignore[override]
        return self.base.store

    @property
    def is_busy(self) -> int:  # type: ignore[override]
        return self.base.is_busy or self.base.shape != self._base_shape

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def label(self) -> str:
        return f"a view of {self.base.label}"

    def require_unfreed(self, access: str | None = None) -> None:
        super().require_unfreed(access)
        if self.base.shape != self._base_shape:  # see `take_over`
            message = f"{self.label} was used after a replay gave that buffer another shape"
            raise self.host_fault("use-after-free", message, (), access=access)

    def free(self) -> None:
        raise UsageError("free: a view has no memory of its own; free its .base")


class Viewer:
    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer

    def __getitem__(self, index: Any) -> Buffer:
        self._buffer.require_unfreed()
        selection = self._buffer._select(index)
        if None in selection.inner:
            raise BadIndexError("a view takes integers, slices and ..., but cannot add an axis; use reshaped")
        return View(self._buffer._owner, selection.slicing)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._buffer[index] = value

    def __call__(self, *_: object) -> None:
        raise WrongTypeError("view takes an index, as in b.view[1:]; for another type or shape use astype or reshaped")


def _lengths_for(shape: Any, old: Shape) -> Shape:
    given = tuple(shape) if isinstance(shape, tuple | list) or np.ndim(shape) else (shape,)
    free = [axis for axis, n in enumerate(given) if isinstance(n, int | np.integer) and n == -1]
    lengths = checked_shape("reshaped", [1 if axis in free else n for axis, n in enumerate(given)])
    known, size = prod(lengths), prod(old)
    if len(free) > 1 or (free and not known):
        raise UsageError(f"reshaped: the shape {given} does not say what -1 stands for")
    lengths = tuple(size // known if axis in free else n for axis, n in enumerate(lengths))
    if prod(lengths) != size:
        raise UsageError(f"reshaped: the {size} elements of shape {old} do not fill {given}")
    return lengths


def _broadcast(given: Array, shape: Shape) -> Array:
    try:
        return np.broadcast_to(given, np.broadcast_shapes(given.shape, shape)).reshape(shape)
    except ValueError:
        raise UsageError(f"cannot write shape {given.shape} to a region of shape {shape}") from None


def _unpickled(data: Array, name: str | None, memory: MemoryKind) -> Buffer:
    """It belongs to this process alone, as the pickled one did."""
    with LOCK:
        store = Store(data.shape, native(data.dtype), SOLO, memory)
        access.write(store, whole(data.shape), data)
    return Buffer(store, name)
