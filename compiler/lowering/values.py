"""Values of any type as scalars: in expressions, in variables, or in memory.

A path leads from a value to a part of it, with a name for a field and an i64 for each axis of an array.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from krn.compiler import build, ir
from krn.compiler.writer import Writer
from krn.dsl.layout import scalars_in
from krn.dsl.types import Array, Complex, Number, Scalar, Struct, Type, Value, stored_as

Path: TypeAlias = tuple[str | ir.Expr, ...]
_UNROLLED_SCALARS = 64  # larger values stay in memory, and are handled by loops


def type_at(type_: Type, path: Path) -> Type:
    for step in path:
        if isinstance(step, str):
            assert isinstance(type_, Struct)
            type_ = type_.field(step)
        else:
            assert isinstance(type_, Array)
            type_ = type_.indexed(1)
    return type_


def scalar_at(type_: Type, path: Path) -> Scalar:
    leaf = type_at(type_, path)
    assert not isinstance(leaf, Struct | Array)
    return stored_as(leaf)


def _steps(type_: Struct | Array) -> list[str | ir.Expr]:
    if isinstance(type_, Struct):
        return [name for name, _ in type_.fields]
    return [build.const(index) for index in range(type_.shape[0])]


def scalar_paths(type_: Type) -> Iterator[Path]:
    """In layout order."""
    if not isinstance(type_, Struct | Array):
        yield ()
        return
    for step in _steps(type_):
        for rest in scalar_paths(type_at(type_, (step,))):
            yield (step, *rest)


def scalars_of(value: Value) -> Iterator[Number]:
    """In layout order."""
    if isinstance(value, tuple):
        for part in value:
            yield from scalars_of(part)
    else:
        yield value


def each_scalar(out: Writer, type_: Type, action: Callable[[Path], object], path: Path = ()) -> None:
    if isinstance(type_, Array) and scalars_in(type_) > _UNROLLED_SCALARS:
        with out.counting(build.const(type_.shape[0])) as index:
            each_scalar(out, type_.indexed(1), action, (*path, index))
    elif isinstance(type_, Struct | Array):
        for step in _steps(type_):
            each_scalar(out, type_at(type_, (step,)), action, (*path, step))
    else:
        action(path)


def part_name(name: str, path: Path) -> str:
    steps = (step if isinstance(step, str) else build.integer_value(step) for step in path)
    return "_".join([name, *(str(step) for step in steps if step is not None)])


def _fields(path: Path) -> tuple[str, ...]:
    return tuple(step for step in path if isinstance(step, str))


def _indices(path: Path) -> tuple[ir.Expr, ...]:
    return tuple(step for step in path if not isinstance(step, str))


def columns(type_: Type) -> Iterator[tuple[tuple[str, ...], tuple[int, ...], Scalar]]:
    """A value as one array for each chain of fields: that chain, all the axes along it, and the scalar at its end."""
    if isinstance(type_, Struct):
        for name, field in type_.fields:
            yield from (((name, *fields), shape, scalar) for fields, shape, scalar in columns(field))
    elif isinstance(type_, Array):
        yield from ((fields, type_.shape + shape, scalar) for fields, shape, scalar in columns(type_.element))
    else:
        yield (), (), stored_as(type_)


def private_array(name: str, element: Scalar, shape: tuple[int, ...]) -> ir.Memory:
    extents = tuple(map(build.const, shape))
    return ir.Memory(name, ir.Space.PRIVATE, element, extents, build.dense_strides(extents))


class Holder(ABC):
    """Where a value's scalars are. Unless `when` holds, a read gives zero and a write does nothing."""

    @abstractmethod
    def read(self, path: Path, when: ir.Expr) -> ir.Expr:
        """The result keeps its value whatever is written later."""

    def write(self, path: Path, value: ir.Expr, when: ir.Expr) -> None:
        raise AssertionError("the type checker refuses assignments to this")


@dataclass(frozen=True)
class Ref:
    """A value, or a part of one."""

    holder: Holder
    type: Type
    path: Path = ()
    when: ir.Expr = ir.TRUE

    def part(self, *steps: str | ir.Expr, when: ir.Expr = ir.TRUE) -> Ref:
        return Ref(self.holder, type_at(self.type, steps), self.path + steps, build.op("and", self.when, when))

    def read(self, path: Path = ()) -> ir.Expr:
        return self.holder.read(self.path + path, self.when)

    def write(self, path: Path, value: ir.Expr) -> None:
        self.holder.write(self.path + path, value, self.when)

    def broadcast(self, path: Path) -> ir.Expr:
        """From an array's element, or from a single number as it is."""
        return self.read(path if isinstance(self.type, Array) else path[-1:] if isinstance(self.type, Complex) else ())


class Expressions(Holder):
    """A value that never changes. It is put in memory only if it is indexed by something other than a constant."""

    def __init__(self, out: Writer, name: str, type_: Type, scalars: dict[Path, ir.Expr]) -> None:
        self.out, self.name, self.type, self.scalars = out, name, type_, scalars
        self.home = out.gap() if isinstance(type_, Struct | Array) else None
        self.arrays: dict[tuple[str, ...], ir.Memory] = {}

    def read(self, path: Path, when: ir.Expr) -> ir.Expr:
        if path in self.scalars:
            return build.select(when, self.scalars[path], 0)
        fields = _fields(path)
        if fields not in self.arrays:
            self.arrays[fields] = self._in_memory(fields)
        place = ir.Place(self.arrays[fields], _indices(path), when=when)
        return self.out.load(part_name(self.name, path), scalar_at(self.type, path), place)

    def _in_memory(self, fields: tuple[str, ...]) -> ir.Memory:
        _, shape, scalar = next(column for column in columns(self.type) if column[0] == fields)
        array = private_array(part_name(self.name, fields), scalar, shape)
        entries = {_indices(path): value for path, value in self.scalars.items() if _fields(path) == fields}
        constants = tuple(value.value for value in entries.values() if isinstance(value, ir.Const))
        if len(constants) == len(entries):
            return replace(array, space=ir.Space.TABLE, writable=False, values=constants)
        with self.out.into(self.home):
            self.out.emit(ir.Allocate(array), *(ir.Store(ir.Place(array, at), value) for at, value in entries.items()))
        return array


class Variables(Holder):
    """A variable for each scalar outside arrays, and a private array for each chain of fields through arrays."""

    def __init__(self, out: Writer, name: str, type_: Type, initial: Callable[[Path], ir.Expr] | None) -> None:
        self.out, self.type = out, type_
        self.cells: dict[tuple[str, ...], ir.Var | ir.Memory] = {}
        for fields, shape, scalar in columns(type_):
            if shape:
                self.cells[fields] = array = private_array(part_name(name, fields), scalar, shape)
                out.emit(ir.Allocate(array))
            else:
                value = initial(fields) if initial else build.const(0, scalar)
                self.cells[fields] = out.let(part_name(name, fields), value, mutable=True)
        if initial:
            each_scalar(out, type_, lambda path: self.write(path, initial(path), ir.TRUE) if _indices(path) else None)

    def read(self, path: Path, when: ir.Expr) -> ir.Expr:
        cell = self.cells[_fields(path)]
        if isinstance(cell, ir.Var):
            return self.out.let(cell.name, cell)
        place = ir.Place(cell, _indices(path), when=when)
        return self.out.load(part_name(cell.name, _indices(path)), scalar_at(self.type, path), place)

    def write(self, path: Path, value: ir.Expr, when: ir.Expr) -> None:
        cell = self.cells[_fields(path)]
        if isinstance(cell, ir.Var):
            self.out.emit(ir.Assign(cell, value))
            self.out.note_product(cell, value)
        else:
            self.out.emit(ir.Store(ir.Place(cell, _indices(path), when=when), value))


class Registers(Holder):
    """A variable for every scalar, as folds and accumulators need. Paths are constant."""

    def __init__(self, out: Writer, variables: dict[Path, ir.Var]) -> None:
        self.out, self.variables = out, variables

    def read(self, path: Path, when: ir.Expr) -> ir.Expr:
        return self.out.let(self.variables[path].name, self.variables[path])

    def write(self, path: Path, value: ir.Expr, when: ir.Expr) -> None:
        self.out.emit(ir.Assign(self.variables[path], value))

    def current(self, name: str, type_: Type) -> Ref:
        scalars = {path: self.read(path, ir.TRUE) for path in self.variables}
        return Ref(Expressions(self.out, name, type_, scalars), type_)


class Stored(Holder):
    """An element of a buffer, a local array or an argument, or the rows of elements after fewer indices."""

    def __init__(
        self, out: Writer, memory: ir.Memory, indices: tuple[ir.Expr, ...], sites: dict[str, int] | None = None
    ) -> None:
        self.out, self.memory, self.indices, self.sites = out, memory, indices, sites or {}

    def place(self, path: Path, when: ir.Expr, access: str) -> ir.Place:
        missing = len(self.memory.extents) - len(self.indices)
        return ir.Place(
            self.memory, self.indices + _indices(path[:missing]), path[missing:], when, self.sites.get(access)
        )

    def read(self, path: Path, when: ir.Expr) -> ir.Expr:
        place = self.place(path, when, "read")
        name = part_name(self.memory.name, path or ("at",))
        return self.out.load(name, scalar_at(self.memory.element, place.path), place)

    def write(self, path: Path, value: ir.Expr, when: ir.Expr) -> None:
        self.out.emit(ir.Store(self.place(path, when, "write"), value))


def single(out: Writer, value: ir.Expr) -> Ref:
    return Ref(Expressions(out, "t", value.type, {(): out.bounded(value)}), value.type)


def constant(out: Writer, name: str, type_: Type, value: Value) -> Ref:
    pairs = zip(scalar_paths(type_), scalars_of(value), strict=True)
    scalars: dict[Path, ir.Expr] = {path: build.const(number, scalar_at(type_, path)) for path, number in pairs}
    return Ref(Expressions(out, name, type_, scalars), type_)


def variable(out: Writer, name: str, type_: Type, initial: Callable[[Path], ir.Expr] | None) -> Ref:
    """Without `initial`, each scalar must be written before it is read."""
    return Ref(Variables(out, name, type_, initial), type_)


def is_large(type_: Type) -> bool:
    return scalars_in(type_) > _UNROLLED_SCALARS


def computed(out: Writer, name: str, type_: Type, scalar: Callable[[Path], ir.Expr]) -> Ref:
    """A new value that never changes."""
    if is_large(type_):
        return variable(out, name, type_, scalar)
    return Ref(Expressions(out, name, type_, {path: out.bounded(scalar(path)) for path in scalar_paths(type_)}), type_)


def named(out: Writer, name: str, value: Ref) -> Ref:
    """A value that never changes, with each scalar computed once."""
    if is_large(value.type):
        return value
    return computed(out, name, value.type, lambda path: out.named(part_name(name, path), value.read(path)))


def assign(out: Writer, target: Ref, value: Ref) -> None:
    each_scalar(out, target.type, lambda path: target.write(path, value.read(path)))


def zero_of(type_: Type) -> Callable[[Path], ir.Expr]:
    return lambda path: build.const(0, scalar_at(type_, path))
