"""What follows from a program's launches for whoever runs it: the shapes of their slices, and which integers step."""

from __future__ import annotations

from functools import cached_property

from krn.compiler.formula import Formula, names_in, substituted
from krn.compiler.program import host
from krn.compiler.slices import Pattern
from krn.dsl.layout import pack, size_of
from krn.dsl.types import BOOL, ElementType, Scalar


def extent(buffer: str, axis: int) -> str:
    """The variable that has it. Whoever runs a program sets these for parameters, and at each `Allocate`."""
    return f"{buffer}.length{axis}"


class Calls:
    def __init__(self, program: host.Program) -> None:
        self.program = program
        self.statements = list(host.walk(program.body))
        self.launches = [own for own in self.statements if isinstance(own, host.Launch)]
        self.elements: dict[str, ElementType] = {own.name: own.element for own in program.signature.accessors}
        self.elements |= {own.name: own.element for own in program.temporaries}
        self.axes = {own.name: len(own.dims) for own in program.signature.accessors}
        self.axes |= {own.name: own.axes for own in program.temporaries}
        swaps = (own for own in self.statements if isinstance(own, host.Swap))
        self.swapped = frozenset(name for swap in swaps for name in (swap.first, swap.second))
        self.filled = frozenset(own.buffer for own in self.statements if isinstance(own, host.Fill))
        self.lasting = frozenset(own.name for own in program.temporaries) - self.swapped  # whose memory is their own

    @cached_property
    def reshaped(self) -> frozenset[str]:
        """The buffers whose elements may come to lie in another shape than their own."""
        swaps = [own for own in self.statements if isinstance(own, host.Swap)]
        found = {own.buffer for launch in self.launches for own in launch.operands if own.is_reshaped}
        found |= {own.first for own in swaps if own.is_reshaped}
        while linked := [own for own in swaps if (own.first in found) != (own.second in found)]:
            found |= {name for own in linked for name in (own.first, own.second)}
        return frozenset(found)

    def shapes(self, launch: host.Launch) -> dict[str, Formula]:
        """In which a launch takes those."""
        shapes: dict[str, Formula] = {}
        for accessor, own in zip(self.program.kernels[launch.kernel].accessors, launch.operands, strict=True):
            if own.is_reshaped:
                shapes[own.buffer] = substituted(("tuple", *accessor.dims), dict(launch.scalars))
            elif own.buffer in self.reshaped:
                shapes[own.buffer] = ("tuple", *(extent(own.buffer, axis) for axis in range(self.axes[own.buffer])))
        return shapes

    @cached_property
    def loops(self) -> list[host.For | host.Loop]:
        return [own for own in self.statements if isinstance(own, host.For | host.Loop)]

    @cached_property
    def varying(self) -> frozenset[str]:
        """The variables that may change from one turn of a loop to the next."""
        found = {loop.name for loop in self.loops if isinstance(loop, host.For)}
        inside = [own for loop in self.loops for own in host.walk(loop.body)]
        found |= {own.name for own in inside if isinstance(own, host.Fetch)}
        sets = [(own.name, own.value) for own in self.statements if isinstance(own, host.Set)]
        found |= {own.name for own in inside if isinstance(own, host.Set) and sum(n == own.name for n, _ in sets) > 1}
        for own in inside:
            if isinstance(own, host.Allocate):
                sets += [(extent(own.buffer, axis), dim) for axis, dim in enumerate(own.dims)]
        while more := {name for name, value in sets if name not in found and not found.isdisjoint(names_in(value))}:
            found |= more
        return frozenset(found)

    @cached_property
    def predictable(self) -> list[host.For | host.Loop]:
        """The loops that wait only for conditions, and do nothing that a gate cannot stop or the host take back."""

        def allows(statement: host.Statement, is_nested: bool) -> bool:
            match statement:
                case host.Fetch(_, cell):
                    return self.elements[cell] == BOOL and not is_nested
                case host.Fill(buffer):
                    return not self.axes[buffer] and isinstance(self.elements[buffer], Scalar)
                case host.Allocate() | host.Free() | host.Loop():
                    return False
            is_nested |= isinstance(statement, host.For)
            return all(allows(inner, is_nested) for block in host.blocks_of(statement) for inner in block)

        waiting = (loop for loop in self.loops if any(isinstance(own, host.Fetch) for own in host.walk(loop.body)))
        return [loop for loop in waiting if all(allows(statement, False) for statement in loop.body)]

    def period(self, loop: host.For | host.Loop) -> int:
        """After how many turns the same launches come again, or 0."""
        if not isinstance(loop, host.For):
            return 0
        holders: dict[str, str] = {}  # after a turn, each swapped buffer has the memory of this one
        for own in loop.body:
            match own:
                case host.Swap(first, second):
                    holders |= {first: holders.get(second, second), second: holders.get(first, first)}
                case host.Launch(_, scalars, operands):
                    begins = (subscript.begin for operand in operands for subscript in operand.subscripts)
                    if loop.name in names_in(*dict(scalars).values(), *begins):
                        return 0
                case _ if not isinstance(own, host.Fill):
                    return 0
        period, now = 1, holders
        while any(name != holder for name, holder in now.items()):
            period, now = period + 1, {name: holders[holder] for name, holder in now.items()}
        return period

    def stepping(self, launch: host.Launch) -> frozenset[str]:
        """Of the kernel's scalars."""
        return frozenset(name for name, value in launch.scalars if not self.varying.isdisjoint(names_in(value)))

    def filling(self, fill: host.Fill) -> bytes:
        element = self.elements[fill.buffer]
        return bytes(size_of(element)) if fill.value is None else pack(fill.value, element)

    def pattern(self, operand: host.Operand) -> Pattern | None:
        if not operand.subscripts:
            return None
        return tuple(
            "index" if own.end is None else "whole" if own.begin == 0 and own.end == dim else "range"
            for own, dim in zip(operand.subscripts, self._dims[operand.buffer], strict=True)
        )

    @cached_property
    def _dims(self) -> dict[str, tuple[Formula | None, ...]]:
        """None where a formula might no longer have the value that it had."""
        found: dict[str, tuple[Formula | None, ...]] = {own.name: own.dims for own in self.program.signature.accessors}
        names = [own.name for own in self.statements if isinstance(own, host.Set | host.Fetch)]
        reset = {name for name in names if names.count(name) > 1}
        for own in self.statements:
            if isinstance(own, host.Allocate):
                dims = (
                    dim if own.buffer not in found and reset.isdisjoint(names_in(dim)) else None for dim in own.dims
                )
                found[own.buffer] = tuple(dims)
        return found
