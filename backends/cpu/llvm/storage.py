"""Where each memory lies, and the address of a place in it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from krn.backends.cpu.llvm.accesses import Address
from krn.backends.cpu.llvm.operations import operate
from krn.backends.cpu.llvm.vectors import Value, Vectors, literal, stored_type
from krn.backends.cpu.llvm.writer import Writer
from krn.backends.cpu.lowering.plan import View
from krn.compiler import arguments, build, ir
from krn.compiler.nest.allocation import Workspace
from krn.dsl.layout import offset_of, size_of
from krn.dsl.types import I32, I64, U8, Array, Id, Scalar, Struct, Type, stored_as

PADDING = 512  # bytes around a thread's own arrays, so that a whole vector may reach past either end
_MAX_STACK_ARRAY = 8 << 10
_MAX_STACK = 64 << 10


@dataclass(frozen=True)
class Scratch:
    """A part of a thread's block of heap memory."""

    pointer: str
    bytes: ir.Expr


class Storage:
    def __init__(self, out: Writer, kernel: ir.Kernel) -> None:
        self.out = out
        self.kernel = kernel
        self.scratch: list[Scratch] = []
        self.streams: dict[ir.Memory, str] = {}  # see `Address`
        self._stack_bytes = 0
        self._pointers = {memory: f"%buffer{number}" for number, memory in enumerate(kernel.buffers)}
        self._lanes: dict[ir.Memory, int] = {}  # a private array that varies has each element's lanes side by side

    def allocate(self, memory: ir.Memory, lanes: int) -> None:
        self._lanes[memory] = lanes
        self._pointers[memory] = self._reserve(build.mul(bytes_of(memory), lanes), padding=0, on_stack=True)

    def locate(self, memory: ir.Memory, pointer: str) -> None:
        self._pointers[memory] = pointer

    def _reserve(self, size: ir.Expr, padding: int, on_stack: bool) -> str:
        fixed = build.integer_value(size)
        if on_stack and fixed is not None and fixed <= min(_MAX_STACK_ARRAY, _MAX_STACK - self._stack_bytes):
            self._stack_bytes += fixed + 2 * padding
            return self.out.array(fixed, padding)
        self.scratch.append(Scratch(f"%scratch{len(self.scratch)}", size))
        return self.scratch[-1].pointer

    def _pointer(self, memory: ir.Memory) -> str:
        if memory.space == ir.Space.ARGUMENT:
            return "%block"
        if isinstance(memory, View):
            return self._pointer(memory.base)
        if memory not in self._pointers:
            if memory.space == ir.Space.TABLE:
                self._pointers[memory] = self._table(memory)
            else:
                assert memory.space == ir.Space.LOCAL, memory.name
                # On the stack, LLVM would take a read of what was never written as any value at each use.
                on_stack = memory not in self.kernel.locals
                self._pointers[memory] = self._reserve(bytes_of(memory), PADDING, on_stack)
        return self._pointers[memory]

    def _table(self, table: ir.Memory) -> str:
        assert isinstance(table.element, Scalar)
        type_ = U8 if table.element.kind == "bool" else table.element
        element, name = stored_type(type_), f"@table{len(self.out.declarations)}"
        values = ", ".join(f"{element} {literal(value, type_)}" for value in table.values)
        self.out.declarations[name] = (
            f"{name} = private constant [{len(table.values)} x {element}] [{values}], align 64"
        )
        return name

    def address(self, place: ir.Place, lanes: Vectors, evaluate: Callable[[ir.Expr], Value]) -> Address:
        memory = place.memory
        type_, terms = terms_of(place)
        size, copies = type_.bits // 8, self._lanes.get(memory, 1)
        base = self._pointer(memory)
        if memory.space == ir.Space.ARGUMENT:
            base = self.out.value(f"getelementptr i8, ptr {base}, i64 {offset_of(self.kernel.block, memory.name)}")
        stride, scattered = int(copies > 1), []
        for index, factor in terms:
            position, scale = evaluate(index), evaluate(build.mul(factor, copies))
            if position.is_uniform and scale.is_uniform and (origin := _origin_in(index, memory)):
                # The origin comes off the pointer, outside all loops, and not off each index from data.
                back = operate(lanes, "mul", evaluate(build.op("neg", origin)), scale)
                base = self.out.value(f"getelementptr {stored_type(type_)}, ptr {base}, i64 {back.text}")
                position = evaluate(index.args[0])  # type: ignore[union-attr]
            step = operate(lanes, "mul", position, scale) if position.stride is not None else None
            if step is not None and step.stride is not None:
                base = self.out.value(f"getelementptr {stored_type(type_)}, ptr {base}, i64 {step.text}")
                stride += step.stride
            else:
                scattered.append((position, scale))
        if not scattered:
            is_own = memory.space in (ir.Space.LOCAL, ir.Space.PRIVATE)
            return Address(type_, base, stride, None, is_own and place.when == ir.TRUE, self.streams.get(memory))
        # An active lane's index is inside its axis, so each term fits if the whole memory does.
        fixed = build.integer_value(bytes_of(memory))
        is_short = fixed is not None and memory.space != ir.Space.BUFFER and fixed * copies < 1 << 31
        is_small = self.kernel.small and memory.space == ir.Space.BUFFER and not isinstance(memory, Workspace)
        narrow = is_short or (is_small and size_of(memory.element) == size)
        offsets = Value(I32 if narrow else I64, "0", stride)
        for position, scale in scattered:
            if narrow:
                position, scale = lanes.low_half(position), lanes.low_half(scale)
            offsets = operate(lanes, "add", offsets, operate(lanes, "mul", _as_vector(lanes, position), scale))
        return Address(type_, base, None, offsets, pitch=self._pitch(scattered, stride))

    def _pitch(self, terms: list[tuple[Value, Value]], stride: int) -> tuple[str, str] | None:
        """Lanes that step through rows need no vector of offsets."""
        if not all(
            position.stride is not None and position.type == I64 and scale.is_uniform for position, scale in terms
        ):
            return None
        first, step, value = "0", str(stride), self.out.value
        for position, scale in terms:
            first = value(f"add i64 {first}, " + value(f"mul i64 {position.text}, {scale.text}"))
            step = value(f"add i64 {step}, " + value(f"mul i64 {position.stride}, {scale.text}"))
        return first, step


def _origin_in(index: ir.Expr, memory: ir.Memory) -> ir.Var | None:
    """That of a block's first axis, if the index is a variable less that."""
    match index:
        case ir.Op("sub", (ir.Var() | ir.Op("cast"), ir.Var(name) as origin)):
            return origin if name == arguments.origin(memory.name, 0) else None
    return None


def _as_vector(lanes: Vectors, value: Value) -> Value:
    return Value(value.type, lanes.vector(value), None, value.known)


def bytes_of(memory: ir.Memory) -> ir.Expr:
    return build.mul(build.product(memory.extents), size_of(memory.element))


def terms_of(place: ir.Place) -> tuple[Scalar, list[tuple[ir.Expr, ir.Expr]]]:
    """The scalar's type, and the indices and factors whose products add up to its offset in such scalars."""
    type_: Type = place.memory.element
    in_bytes: list[tuple[ir.Expr, int]] = []
    for step in place.path:
        if isinstance(step, str):
            assert isinstance(type_, Struct)
            in_bytes.append((build.ONE, offset_of(type_, step)))
            type_ = type_.field(step)
        else:
            assert isinstance(type_, Array)
            type_ = type_.indexed(1)
            in_bytes.append((build.cast(step, I64), size_of(type_)))
    assert isinstance(type_, Scalar | Id)
    size = size_of(type_)
    per_element = size_of(place.memory.element) // size
    strides = [build.mul(stride, per_element) for stride in place.memory.strides]
    terms = list(zip(place.indices, strides, strict=True))
    if place.memory.shift != build.ZERO:
        terms.append((place.memory.shift, build.const(per_element)))
    return stored_as(type_), terms + [(index, build.const(count // size)) for index, count in in_bytes]
