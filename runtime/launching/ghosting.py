"""What a launch does with an accessor's ghosts, before and after its code runs.

| The kernel | Its ghosts start as | Their homes then take |
|---|---|---|
| Loads them | Their homes' rows, which are fetched if those have changed | Nothing |
| Updates them with one operator | Its identity | Their own rows combined with them |
| Stores to all of each | Anything | Them |
| Does anything else | Their homes' rows, with the identity in fields that are only updated | Each changed scalar |
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np

from krn.backends.device import Device
from krn.compiler.signature import AccessorParameter, Indirection
from krn.dsl.layout import dtype_of
from krn.runtime.arrays.dtypes import type_of
from krn.runtime.arrays.host import Array, as_raw, converted
from krn.runtime.launching.arrangement import Operands
from krn.runtime.launching.partials import fold_into, neutral_of
from krn.runtime.launching.slots import Integers
from krn.runtime.memory.ghosts import Ghosts
from krn.runtime.memory.store import DATA, Store

_Path = tuple[str, ...]


def _paths(dtype: np.dtype[Any]) -> Iterator[_Path]:
    """To each scalar or array of scalars, by the language's names."""
    if dtype.names is None:
        yield from [("re",), ("im",)] if dtype.kind == "c" else [()]
    for name in dtype.names or ():
        yield from ((name, *rest) for rest in _paths(dtype[name].base))


def _field(elements: Array, path: _Path) -> Array:
    for name in path:
        elements = elements[name] if elements.dtype.names else elements.real if name == "re" else elements.imag
    return elements


class Ghosting:
    def __init__(
        self,
        number: int,
        accessor: AccessorParameter,
        indirection: Indirection,
        axes: int,
        target: int | None,
        device: Device,
        slicing: Callable[[Integers], Any] | None,
    ) -> None:
        """Of the accessor with this number, whose near box is in the block `target`. `slicing` gives its view."""
        self.name, self.number, self.target, self._device = accessor.name, number, target, device
        self.slicing = slicing
        self.scatters, self._dtype = indirection.scatters, dtype_of(accessor.element)
        if indirection.by_column:
            count = prod(
                dim for dim in accessor.dims[len(accessor.dims) - accessor.whole_axes :] if isinstance(dim, int)
            )
            self._dtype = np.dtype([(str(column), self._dtype) for column in range(count)])
        self._operators = dict(indirection.updates or ())
        self._paths, nothing = list(_paths(self._dtype)), np.empty(0, self._dtype)
        types = {path: _field(nothing, path).dtype for path in self._operators}
        self._neutrals = {
            path: converted(np.array(neutral_of(self._operators[path], type_of(own))), own)
            for path, own in types.items()
        }
        self._overwrites = indirection.overwrites and axes == len(accessor.dims) - accessor.whole_axes
        self._fetches = not self._overwrites and len(self._operators) < len(self._paths)
        self._sent: Array | None = None
        is_sum = self._operators == {(): "add"} and self._dtype.char in "fdiIlL" and not self._overwrites
        self._merging = self._add if is_sum else self._merge

    def bring(self, ghosts: Ghosts, integers: Integers, operands: Operands) -> bool:
        """Returns whether they are still under way; see `Ghosts.fetch`."""
        if ghosts.is_idle:
            return False
        store: Store = operands[self.number]
        plane = None if self.target is None else store.chunks[self.target][DATA]
        slicing = self.slicing and self.slicing(integers)
        if not self.scatters:
            return ghosts.fetch(self._device, store, plane, slicing)
        self._sent = ghosts.lend(self._device, store, plane, slicing, self._fetches, self._reset)
        return False

    def _reset(self, rows: Array) -> None:
        for path, neutral in self._neutrals.items():
            _field(rows.view(self._dtype), path)[...] = neutral

    def send_back(self, ghosts: Ghosts, integers: Integers, operands: Operands) -> None:
        if ghosts.is_idle:
            return
        plane = None if self.target is None else operands[self.number].chunks[self.target][DATA]
        sent, self._sent = self._sent, None
        ghosts.send_back(self._device, plane, self.slicing and self.slicing(integers), self._merging, sent)

    @np.errstate(all="ignore")
    def _add(self, rows: Array, returned: Array, sent: Array | None) -> None:
        """The usual `_merge`, in few calls."""
        np.add(own := rows.view(self._dtype), returned.view(self._dtype), own)

    def _merge(self, rows: Array, returned: Array, sent: Array | None) -> None:
        if self._overwrites:
            rows[:] = returned
            return
        for path in self._paths:
            own, new = _field(rows.view(self._dtype), path), _field(returned.view(self._dtype), path)
            if op := self._operators.get(path):
                fold_into(op, own, [new])
            elif sent is not None:
                np.copyto(as_raw(own), as_raw(new), where=as_raw(new) != as_raw(_field(sent.view(self._dtype), path)))
