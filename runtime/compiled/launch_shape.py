"""What follows from a launch's shapes and shaping integers alone. Launches that agree in those share one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from math import lcm, prod
from operator import add, mul
from typing import TYPE_CHECKING, Any, Self

from krn.backends.errors import LaunchError
from krn.compiler.boxes import Shape, is_empty, volume, whole
from krn.compiler.formula import Ranges, bounds, evaluate, is_surely_true
from krn.compiler.program.guards import message_of
from krn.compiler.records import MAX_WORK_ITEMS
from krn.compiler.signature import SMALL, AccessorParameter, Box, Footprint, Indirection, Selection
from krn.runtime.compiled.work import Work

if TYPE_CHECKING:
    from krn.compiler.instance import Instance
    from krn.runtime.compiled.specialization import Specialization


class LaunchShape:
    def __init__(self, specialization: Specialization, values: dict[str, int]) -> None:
        self.specialization = specialization
        self.signature = signature = specialization.signature
        self.values = values
        holds, shapes, domain, slopes = specialization.measure(values)
        if not all(holds):
            failed = specialization.guards[list(map(bool, holds)).index(False)]
            raise LaunchError(f"{specialization.title}: {message_of(failed, values)}")
        names = (own.name for own in signature.accessors if own.mode != "push")
        self.shapes: dict[str, Shape] = dict(zip(names, shapes, strict=True))
        self.domain: Box = domain
        self.slopes: tuple[Shape, ...] = slopes
        self.group: Shape = signature.group or (1,) * len(self.domain)
        self.is_empty = is_empty(self.domain)
        self._own_elements: dict[tuple[str, str], bool] = {}
        self.inspected: Mapping[str, Indirection] = {}
        self._regular: Selection = {}

    def work_item(self, position: Sequence[int]) -> tuple[int, ...]:
        """The source's variables at a position in `domain`."""
        shifts = [sum(map(mul, own, position)) for own in self.slopes] or [0] * len(position)
        return tuple(map(add, position, shifts))

    @cached_property
    def work(self) -> Work | None:
        """None if every position in `domain` is a work-item."""
        return Work(self.signature.bounds, self.domain, self.values) if self.signature.bounds else None

    @cached_property
    def quanta(self) -> Shape:
        """For each axis: ranks may cut it only at multiples of this from its begin."""
        quanta = list(self.group)
        for axis, formula in self.signature.quanta:
            begin, end = self.domain[axis]
            quanta[axis] = max(1, min(lcm(quanta[axis], evaluate(formula, self.values)) or end - begin, end - begin))
        return tuple(quanta)

    def split_axes(self, *parts: Box) -> frozenset[int]:
        """See `Variant.split`."""
        return frozenset(a for a, _ in self.signature.quanta if any(part[a] != self.domain[a] for part in parts))

    @property
    def instance(self) -> Instance:
        return self.specialization.instance

    def _ask(self, question: str, *arguments: object) -> Any:
        return self.specialization.ask(question, self.values, *arguments)

    @property
    def is_in_range(self) -> bool:
        """Whether the kernel's `Conditions` speak of it."""
        return all(abs(value) <= SMALL for value in self.values.values())

    @cached_property
    def checked(self) -> frozenset[int]:
        """The sites that are not proved safe."""
        conditions, values = self.specialization.conditions, self.values
        if self.is_empty or not self.is_in_range or not evaluate(conditions.complete, values):
            return frozenset(self._ask("unproved"))
        return conditions.checked.union(*(sites for own, sites in conditions.proofs if not evaluate(own, values)))

    @cached_property
    def apart(self) -> frozenset[int]:
        """See `Variant.apart`."""
        return self._ask("apart") if self.signature.may_be_apart else frozenset()

    def own_elements(self, first: str, second: str) -> bool:
        """Whether each work-item touches only its own elements through both accessors."""
        if self.specialization.is_program:
            return False
        if (first, second) not in self._own_elements:
            self._own_elements[first, second] = self._ask("own_elements", first, second)
        return self._own_elements[first, second]

    @cached_property
    def overwritten(self) -> frozenset[str]:
        """The accessors whose old contents do not matter."""
        if (program := self.specialization.program) is not None:
            return program.overwritten
        if self.is_empty or not self.is_in_range or self.may_fault:
            return frozenset()
        pairs = self.specialization.conditions.overwritten
        return frozenset(name for formula, name in pairs if evaluate(formula, self.values))

    @property
    def may_fault(self) -> bool:
        return bool(self.checked)

    @cached_property
    def small(self) -> bool:
        sizes = [prod(shape) for shape in self.shapes.values()]
        symbols = [self.values[symbol] for symbol in self.signature.symbols]
        return all(abs(number) <= SMALL for number in (*sizes, *symbols, *sum(self.domain, ())))

    def without(self, inspected: Mapping[str, Indirection]) -> Self:
        """The same launch, whose footprints leave out the sites that the inspector will look at."""
        other = copy(self)
        other.inspected, sites = inspected, self.specialization.access_sites
        other._regular = {name: (name, sites.get(name, frozenset()) - own.sites) for name, own in inspected.items()}
        vars(other).pop("whole_footprints", None)
        return other

    def select(self, part: Box, selection: Selection | None) -> dict[Any, Footprint]:
        return self.instance.footprints(self.values, part, selection)

    def footprints(self, part: Box) -> dict[str, Footprint]:
        footprints = self.select(part, None)
        return footprints | self.select(part, self._regular) if self.inspected else footprints

    @cached_property
    def whole_footprints(self) -> dict[str, Footprint]:
        if self.specialization.is_program:
            return {own.name: self._all_of(own) for own in self.signature.accessors if own.mode != "push"}
        if self.inspected:
            return self.footprints(self.domain)
        footprints: dict[str, Footprint] = self._ask("footprints", self.domain)
        return footprints

    def _all_of(self, accessor: AccessorParameter) -> Footprint:
        boxes = (whole(self.shapes[accessor.name]),)
        is_read = accessor.mode != "write" and accessor.name not in self.overwritten
        return Footprint(boxes * is_read, boxes * (accessor.mode != "read"))


class SweptLaunchShape(LaunchShape):
    """Stands for all launches like `first` whose integers lie in `ranges`. Its domain is the box around theirs."""

    def __init__(self, first: LaunchShape, ranges: Ranges) -> None:
        super().__init__(first.specialization, first.values)
        self.inspected, self._regular = first.inspected, first._regular
        self.first, self._ranges = first, {name: own for name, own in ranges.items() if name in self.values}
        self.all_ranges = ranges  # with those of views' begins
        self._known = known = {name: (value, value) for name, value in self.values.items()} | self._ranges
        self.domain = tuple((bounds(begin, known)[0], bounds(end, known)[1]) for begin, end in self.signature.domain)
        self.is_valid = volume(self.domain) <= MAX_WORK_ITEMS and all(abs(n) <= SMALL for n in sum(self.domain, ()))

    @property
    def may_fault(self) -> bool:
        conditions = self.specialization.conditions
        always = (is_surely_true(formula, self._known) for formula, _ in conditions.proofs)
        return bool(conditions.checked) or not all(always) if self._ranges else self.first.may_fault

    def select(self, part: Box, selection: Selection | None) -> dict[Any, Footprint]:
        return self.instance.footprints_over(self.values, self._ranges, part, selection)

    @cached_property
    def whole_footprints(self) -> dict[str, Footprint]:
        return self.footprints(self.domain)
