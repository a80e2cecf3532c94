"""Shadow memory: something of our own for each scalar of an array, indexed as that array is."""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.lowering.values import each_scalar, scalar_at
from krn.compiler.writer import Writer
from krn.dsl.types import Array, ElementType, Scalar, Struct, Type


def shadow_of(memory: ir.Memory, name: str, leaf: Scalar | Struct) -> ir.Memory:
    return replace(memory, name=name, element=_mirrored(memory.element, leaf), writable=True)


def _mirrored(element: ElementType, leaf: Scalar | Struct) -> ElementType:
    def field(type_: Type) -> Type:
        return (
            Array(_mirrored(type_.element, leaf), type_.shape) if isinstance(type_, Array) else _mirrored(type_, leaf)
        )

    if not isinstance(element, Struct):
        return leaf
    return Struct(f"{element.name}.{leaf.name}", tuple((name, field(type_)) for name, type_ in element.fields))


def local_number(kernel: ir.Kernel) -> ir.Expr:
    """Row-major, in the group."""
    return build.row_major([axis.local_id for axis in kernel.axes], [*map(build.const, kernel.group or ())])


def clear(out: Writer, kernel: ir.Kernel, shadow: ir.Memory) -> None:
    """The group zeroes a local shadow together. A barrier must follow."""
    count, items = build.product(shadow.extents), build.product(map(build.const, kernel.group or ()))
    with out.counting(build.op("div", build.add(count, build.sub(items, 1)), items)) as turn:
        number = out.let("element", build.add(build.mul(turn, items), local_number(kernel)))
        indices = [build.op("div", number, stride) for stride in shadow.strides]
        indices[1:] = [build.op("mod", index, n) for index, n in zip(indices[1:], shadow.extents[1:], strict=True)]
        with out.when(build.op("lt", number, count)):
            each_scalar(
                out,
                shadow.element,
                lambda path: out.emit(
                    ir.Store(ir.Place(shadow, tuple(indices), path), build.const(0, scalar_at(shadow.element, path)))
                ),
            )
