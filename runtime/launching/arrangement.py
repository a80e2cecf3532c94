"""All that stays the same between the launches of one site."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias
from zlib import crc32

from krn.compiler.program.guards import is_empty
from krn.compiler.program.launches import Address, LaunchForm
from krn.compiler.signature import SMALL, Indirection, Signature, Variant
from krn.runtime.compiled.launch_shape import LaunchShape
from krn.runtime.compiled.specialization import Specialization
from krn.runtime.launching.script import Script
from krn.runtime.launching.setting import Setting
from krn.runtime.launching.slots import Integers, Names, SliceNames, Slot
from krn.runtime.planning.indirect import regular_split
from krn.runtime.planning.slicing import Sliced, Slicing, Sweep
from krn.runtime.planning.splits import Split
from krn.runtime.planning.uses import Use, uses_of
from krn.runtime.ranks.communicator import Communicator

Operands: TypeAlias = Sequence[Any]  # one for each accessor, as its slot says


@dataclass(frozen=True)
class Arrangement:
    specialization: Specialization
    setting: Setting
    communicator: Communicator
    slots: tuple[Slot, ...]
    aliased: bool = False  # see `Variant.aliased`
    gated: bool = False  # see `Variant.gated`; the gate is one more operand

    @property
    def signature(self) -> Signature:
        return self.specialization.signature

    @cached_property
    def names(self) -> Names:
        return Names.of(self.signature, self.slots)

    @cached_property
    def stores(self) -> list[tuple[int, bool]]:
        """The accessors that are given one, by number, and whether the launch writes that through any."""
        pairs = list(zip(self.signature.accessors, self.slots, strict=True))
        written = {slot.first for accessor, slot in pairs if accessor.mode != "read"}
        return [(number, slot.first in written) for number, slot in enumerate(self.slots) if slot.kind == "store"]

    @cached_property
    def stacks(self) -> list[int]:
        return [number for number, slot in enumerate(self.slots) if slot.kind == "stack"]

    @cached_property
    def digest(self) -> int:
        """The same on all ranks that make the same launch."""
        shared = [(number, self.slots[number].first, self.slots[number].pattern) for number, _ in self.stores]
        return crc32(ascii((self.specialization.identity, self.setting.check, self.setting.axes, shared)).encode())

    @cached_property
    def obstacles(self) -> dict[str, str]:
        """Why some stores with indices from data cannot be inspected."""
        accessors, found = self.signature.accessors, {}
        firsts = [slot.first for slot in self.slots]
        twice = {accessors[own].name for own, is_written in self.stores if is_written and firsts.count(firsts[own]) > 1}
        for name, own in self.specialization.indirections.items():
            if own.obstacle is not None:
                found[name] = own.obstacle
            elif self.aliased and twice & {name, *own.inputs}:
                found[name] = "one buffer is passed twice, and is written"
        return found

    @cached_property
    def indirections(self) -> dict[str, Indirection]:
        """Of the stores that can be inspected."""
        found = self.specialization.indirections
        names = (self.signature.accessors[number].name for number, _ in self.stores)
        return {name: found[name] for name in names if name in found and name not in self.obstacles}

    def split(self, integers: Integers, uses: Sequence[Use], ranks: int) -> tuple[LaunchShape, Split]:
        """As `regular_split`."""
        setting, indirections = self.setting, self.indirections if ranks > 1 else {}
        return regular_split(
            self.launch_shape(integers), uses, ranks, setting.axes, setting.check == "full", indirections
        )

    def named(self, integers: Integers) -> dict[str, int]:
        return dict(zip(self.names.all, integers, strict=True))

    def launch_shape(self, integers: Integers) -> LaunchShape:
        return self.specialization.launch_shape(self.named(integers))

    @cached_property
    def has_work(self) -> Callable[[Integers], bool]:
        """Raises `LaunchError` if a guard fails."""
        script, names = Script(self.names.all), self.names.all
        script.ranges = dict.fromkeys(self.specialization.scalars, (-SMALL, SMALL))
        in_range = [f"{-SMALL} <= {script.variable(name)} <= {SMALL}" for name in script.ranges]
        holds = (script.formula(guard.condition) for guard in self.specialization.guards)
        script.add(
            f"[{', '.join(map(script.variable, names))}] = integers",
            f"if {' and '.join(['True', *in_range, *holds])}: return not {script.formula(is_empty(self.signature))}",
            f"return not {script.name(self.launch_shape)}(integers).is_empty",
        )
        return script.function("integers")

    def form(self, addresses: Mapping[str, Address], is_clipped: bool = False, **variant: Any) -> LaunchForm:
        setting = self.setting
        base = Variant(
            full=setting.is_full, aliased=self.aliased, fast_math=setting.fast_math, gated=self.gated, **variant
        )
        conditions = self.specialization.conditions
        return LaunchForm(self.signature, conditions, base, addresses, setting.check != "off", is_clipped)

    def slicing(self, number: int, integers: Integers, ranges: Mapping[str, tuple[int, int]] = {}) -> Sliced | None:
        """Of an accessor's operand. With `ranges`, it stands for all in which those integers lie there."""
        name, pattern = self.signature.accessors[number].name, self.slots[number].pattern
        if pattern is None:
            return None
        values, names = self.named(integers), SliceNames.of(name, pattern)
        steps, shape = tuple(values[own] for own in names.steps), self.specialization.launch_shape(values).shapes[name]
        if ranges.keys().isdisjoint(names.begins):
            return Slicing(tuple(values[own] for own in names.begins), steps, shape)
        return Sweep.of([ranges.get(own, values[own]) for own in names.begins], steps, shape)

    def uses(
        self, integers: Integers, operands: Operands, ranges: Mapping[str, tuple[int, int]] = {}
    ) -> list[tuple[int, Use]]:
        """Each with the number of an accessor that has its store."""
        groups: dict[int, list[int]] = {}
        for number, _ in self.stores:
            groups.setdefault(self.slots[number].first, []).append(number)
        found = []
        for first, numbers in groups.items():
            accessors = [self.signature.accessors[number] for number in numbers]
            slicings = [self.slicing(number, integers, ranges) for number in numbers]
            found += [(first, use) for use in uses_of(accessors, slicings, operands[first].placement)]
        return found
