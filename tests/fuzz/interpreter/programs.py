"""Runs a typed program as the language defines it, with the work-items of each launch in order."""

from collections import defaultdict
from collections.abc import MutableMapping
from itertools import product
from math import prod

from fuzz import values
from fuzz.interpreter import scalars
from fuzz.interpreter.memory import Memory, View
from fuzz.interpreter.state import Launch
from fuzz.interpreter.statements import Item
from krn.dsl import tree
from krn.dsl.checker.launches import cell_for


class RefusedError(Exception):
    """A fault, or arguments that a launch does not take."""


class Sliced(MutableMapping):
    """The cells of a slice. Each axis is an index or a range."""

    def __init__(self, cells, axes):
        self.cells, self.axes = cells, axes
        self.shape = tuple(len(axis) for axis in axes if isinstance(axis, range))

    def at(self, index):
        rest = iter(index)
        return tuple(axis[next(rest)] if isinstance(axis, range) else axis for axis in self.axes)

    def __getitem__(self, index):
        return self.cells[None if index is None else self.at(index)]

    def __setitem__(self, index, value):
        self.cells[self.at(index)] = value

    def __delitem__(self, index):
        del self.cells[self.at(index)]

    def __iter__(self):
        return (index for index in indices(self.shape) if self.at(index) in self.cells)

    def __len__(self):
        return len(list(iter(self)))


class Reshaped(Sliced):
    """The same cells in row-major order, under another shape."""

    def __init__(self, memory, shape):
        self.cells, self.shape = memory.cells, shape
        self.places = dict(zip(indices(shape), indices(memory.shape), strict=True))

    def at(self, index):
        return self.places[index]


def indices(shape):
    return product(*map(range, shape))


def sliced(memory, axes):
    for axis, extent in zip(axes, memory.shape, strict=True):
        if not (0 <= axis.start <= axis.stop <= extent if isinstance(axis, range) else 0 <= axis < extent):
            raise RefusedError("slice")
    cells = Sliced(memory.cells, axes)
    return Memory(memory.name, cells.shape, cells, defaultdict(list))


def reshaped(memory, shape):
    if min(shape) < 0 or prod(shape) != prod(memory.shape):
        raise RefusedError("shape")
    return Memory(memory.name, shape, Reshaped(memory, shape))


def run_source(program, given, arithmetic=scalars):
    """`given` has a `Memory` for each accessor, and each value and shape symbol."""
    _Host(Launch(None, {}, arithmetic=arithmetic), ()).start(program, given)


class _Host(Item):
    def fault(self, kind, *_):
        raise RefusedError(kind)

    def start(self, callee, given):
        for own in (*callee.symbols, *callee.parameters):
            value = given[own.name]
            self.variables[own] = View(value, value.shape, own) if isinstance(own, tree.Accessor) else value
        for own in callee.parameters:
            if isinstance(own, tree.Accessor) and tuple(map(self.value, own.dims)) != given[own.name].shape:
                raise RefusedError("shape")
        self.Over(callee) if isinstance(callee, tree.Kernel) else self.block(callee.body)

    def Over(self, node):
        for _ in self.steps(node.domain):
            self.block(node.body)

    def Buffer(self, node):
        accessor, shape = node.accessor, tuple(map(self.value, node.accessor.dims))
        if min(shape, default=0) < 0:
            raise RefusedError("shape")
        cells = dict.fromkeys(indices(shape), values.zero(accessor.element))
        self.variables[accessor] = View(Memory(accessor.name, shape, cells), shape, accessor)

    def Swap(self, node):
        first, second = (self.variables[own].memory for own in (node.first, node.second))
        if first.shape != second.shape:
            raise RefusedError("shape")
        for index in indices(first.shape):
            first.cells[index], second.cells[index] = second.cells[index], first.cells[index]

    def Region(self, node):
        if isinstance(node.base, tree.Variable):
            shape = tuple(dim.value for dim in cell_for(node.base).dims)
            cells = {index: values.part(self.variables[node.base], index) for index in indices(shape)}
            memory = self.cells[node.base] = Memory(node.base.name, shape, cells)
        else:
            view = self.variables[node.base]
            memory = view.memory
            if view.begin is not None:
                memory = sliced(memory, [*view.leading, range(view.begin, view.begin + view.shape[0])])
        if node.shape:
            return reshaped(memory, tuple(map(self.value, node.shape)))
        axes = [
            range(*map(self.value, (own.begin, own.end)))
            if own.end
            else self.value(own.begin)
            if own.begin
            else range(n)
            for own, n in zip(node.subscripts, memory.shape, strict=False)
        ]
        return sliced(memory, axes) if axes else memory

    def Launch(self, node):
        callee, self.cells = node.callee, {}
        given = {
            own.name: self.value(argument) for own, argument in zip(callee.parameters, node.arguments, strict=True)
        }
        given |= {own.name: self.value(value) for own, value in zip(callee.symbols, node.symbols, strict=True) if value}
        for own in callee.parameters:
            for dim, extent in zip(getattr(own, "dims", ()), getattr(given[own.name], "shape", ()), strict=True):
                if isinstance(dim, tree.Name):
                    given.setdefault(dim.variable.name, extent)
        cells = self.cells
        self.start(callee, given)
        for variable, memory in cells.items():
            for index, value in memory.cells.items():
                self.variables[variable] = values.with_part(self.variables[variable], index, value)
