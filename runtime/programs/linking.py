"""Joins a program's launches to the sites of their kernels."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeAlias

from krn.compiler import arguments
from krn.compiler.formula import Formula, names_in
from krn.compiler.program import host
from krn.compiler.program.calls import Calls, extent
from krn.dsl.layout import format_code, layout_of, size_of
from krn.dsl.types import Scalar, Struct, Type
from krn.runtime.launching.arrangement import Arrangement
from krn.runtime.launching.script import Script, as_tuple
from krn.runtime.launching.sites import Site, site_for
from krn.runtime.launching.slots import SliceNames, Slot

Variables: TypeAlias = dict[str, Any]  # integers and bools as they are, and any other value as its bytes


def is_integral(type_: Type) -> bool:
    """Whether the host computes with it."""
    return isinstance(type_, Scalar) and not type_.is_float


def packing_of(block: Struct) -> struct.Struct:
    """Of a kernel's or a program's values, as `Variables` hold them."""
    codes, end = "=", 0
    for (_, type_), offset in zip(block.fields, layout_of(block).offsets, strict=True):
        codes += f"{offset - end}x{format_code(type_) if is_integral(type_) else f'{size_of(type_)}s'}"  # type: ignore[arg-type]
        end = offset + size_of(type_)
    return struct.Struct(f"{codes}{size_of(block) - end}x")


class Link:
    def __init__(
        self, outer: Arrangement, calls: Calls, launch: host.Launch, kinds: Mapping[str, Any], gated: bool = False
    ) -> None:
        """`kinds` has the kind of slot that each of the program's buffers takes."""
        self.launch, self._name = launch, outer.signature.name if calls.program.keyword == "program" else ""
        self.kernel = outer.specialization.kernels[launch.kernel]
        self.stepping = calls.stepping(launch)
        slots, formulas = [], dict(launch.scalars)
        buffers = [operand.buffer for operand in launch.operands]
        for operand in launch.operands:
            pattern = calls.pattern(operand)
            slots.append(Slot(kinds[operand.buffer], buffers.index(operand.buffer), pattern=pattern))
            formulas[arguments.capacity(operand.accessor)] = arguments.capacity(operand.buffer)
            names = SliceNames.of(operand.accessor, pattern or ())
            for axis, own in enumerate(operand.subscripts):
                formulas[names.begins[axis]], formulas[names.steps[axis]] = own.begin, int(own.end is not None)
                formulas[names.shape[axis]] = extent(operand.buffer, axis)
        self.arrangement = Arrangement(
            self.kernel, outer.setting, outer.communicator, tuple(slots), launch.aliased, gated
        )
        self.integers: tuple[Formula, ...] = tuple(formulas[name] for name in self.arrangement.names.all)
        block = self.kernel.value_block
        # Each value's type, its offset, and its formula or the name of its bytes.
        self.values = [
            (own, at, formulas[name]) for (name, own), at in zip(block.fields, layout_of(block).offsets, strict=True)
        ]
        self.names = names_in(*self.integers, *(formula for _, _, formula in self.values))

    @cached_property
    def site(self) -> Site:
        return site_for(self.arrangement)

    @cached_property
    def arguments(self) -> Callable[[Variables, Mapping[str, Any]], tuple[Any, ...]]:
        """From the variables and the buffers: the site, and the values, integers and operands that it takes."""
        script = Script()
        script.add(*(f"{script.variable(name)} = variables[{script.name(name)}]" for name in sorted(self.names)))
        items = [script.formula(formula) for _, _, formula in self.values]
        pack = packing_of(self.kernel.value_block).pack
        buffers = [operand.buffer for operand in self.launch.operands] + [arguments.GATE] * self.arrangement.gated
        operands = as_tuple(f"buffers[{script.name(buffer)}]" for buffer in buffers)
        values = f"{script.name(pack)}({', '.join(items)})" if items else "b''"
        script.add(
            f"return {script.name(self.site)}, {values}, {as_tuple(map(script.formula, self.integers))}, {operands}"
        )
        return script.function("variables", "buffers")

    @cached_property
    def where(self) -> Callable[[Variables], Any]:
        script = Script()
        counters = as_tuple(f"variables[{script.name(name)}]" for _, name in self.launch.loops)
        # The launches of a recording, or of a kernel's derivative, are reported as they would be by themselves.
        script.add(
            f"return {script.name(self._name)}, {script.name(self.launch)}, {counters}" if self._name else "pass"
        )
        return script.function("variables")
