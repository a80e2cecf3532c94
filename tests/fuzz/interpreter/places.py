"""What a name, an element, a field or an index stands for, once its indices are known."""

from dataclasses import dataclass

from fuzz import values
from fuzz.interpreter.memory import Touch, bordered
from krn.dsl.types import Array, Filled


@dataclass
class Nowhere:
    """After a fault: a load gives zero, and a store is skipped."""

    def load(self, type_, path=()):
        return values.zero(type_)

    def store(self, value, type_, path=()):
        pass


@dataclass
class Slot:
    variables: dict
    key: object

    def load(self, type_, path=()):
        return values.part(self.variables[self.key], path)

    def store(self, value, type_, path=()):
        self.variables[self.key] = values.with_part(self.variables[self.key], path, value)


@dataclass
class Inside:
    whole: object
    path: tuple

    def load(self, type_, path=()):
        return self.whole.load(type_, self.path + path)

    def store(self, value, type_, path=()):
        self.whole.store(value, type_, self.path + path)


@dataclass
class Cell:
    """An element of a view, or a row of elements where the index is short. Each use is checked."""

    item: object
    view: object
    index: tuple
    span: object
    kind: str | None = None  # "atomic", "reduce" or an update's operator, in place of "read" and "write"

    def load(self, type_, path=()):
        index, path = self._split(path)
        if len(index) < len(self.view.shape):
            done = index[len(self.index) :]
            return tuple(self.load(type_.indexed(1), (*done, k)) for k in range(type_.shape[0]))
        at = self._reach(index, "read", path)
        if isinstance(at, Filled):
            return values.part(values.from_tree(at.value, self.view.accessor.element), path)
        if at is not None and at not in self.view.memory.cells:
            self.item.launch.read_unwritten = True
        cell = self.view.memory.cells.get(at)
        return values.zero(type_) if cell is None else values.part(cell, path)

    def store(self, value, type_, path=()):
        index, path = self._split(path)
        if len(index) < len(self.view.shape):
            assert isinstance(type_, Array)
            for k, row in enumerate(value):
                self.store(row, type_.indexed(1), (*index[len(self.index) :], k))
        elif (at := self._reach(index, "write", path)) is not None:
            cells = self.view.memory.cells
            cells[at] = values.with_part(cells.get(at, values.zero(self.view.accessor.element)), path, value)

    def _split(self, path):
        missing = len(self.view.shape) - len(self.index)
        return self.index + path[:missing], path[missing:]

    def _reach(self, index, access, path):
        """Where in memory the element is, if anywhere, or else the `fill` that stands for it."""
        view, item = self.view, self.item
        rules = view.accessor.borders if view.begin is None else ()
        for axis, (at, extent) in enumerate(zip(index, view.shape, strict=True)):
            if not (0 <= at < extent or (rules and (extent or rules[axis] not in ("clamp", "wrap", "mirror")))):
                return item.fault("out-of-bounds", self.span, index, view.shape)
        at = view.in_buffer(index)
        if not all(box is None or box[0] <= k < box[1] for k, box in zip(at, item.window(view.accessor), strict=False)):
            return item.fault("outside-window", self.span, index, view.shape)
        if rules and None in (at := tuple(map(bordered, rules, at, view.shape))):
            last = [rule for rule, k in zip(rules, at, strict=True) if k is None][-1]
            return None if last == "zero" else last
        view.memory.touches[at].append(Touch(item.position, item.group_id, item.barriers, self.kind or access, path))
        return at
