"""What follows from a launch's shapes and shaping integers alone. Launches that agree in those share one geometry."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count
from math import lcm, prod
from operator import add, mul
from typing import TYPE_CHECKING, Any
from zlib import crc32

from krn.backends.errors import LaunchError
from krn.compiler.boxes import Shape, is_empty
from krn.compiler.formula import evaluate
from krn.compiler.program.guards import message_of
from krn.compiler.signature import SMALL, Box, Footprint
from krn.runtime.compiled.work import Work
from krn.runtime.recent import Recent

if TYPE_CHECKING:
    from krn.compiler.instance import Instance
    from krn.runtime.compiled.specialization import Specialization

GEOMETRY_BITS = 24
_KEPT_PLANS = 64
_numbers = count()


class Geometry:
    def __init__(self, specialization: Specialization, values: dict[str, int]) -> None:
        self.specialization = specialization
        self.signature = signature = specialization.signature
        self.values = values
        self.number = next(_numbers) % (1 << GEOMETRY_BITS)
        holds, shapes, domain, slopes = specialization.measure(values)
        if not all(holds):
            failed = specialization.guards[list(map(bool, holds)).index(False)]
            raise LaunchError(f"kernel {signature.name}: {message_of(failed, values)}")
        names = (own.name for own in signature.accessors if own.mode != "push")
        self.shapes: dict[str, Shape] = dict(zip(names, shapes, strict=True))
        self.domain: Box = domain
        self.slopes: tuple[Shape, ...] = slopes
        self.group: Shape = signature.group or (1,) * len(self.domain)
        self.is_empty = is_empty(self.domain)
        # What the runtime has prepared for launches of this geometry, under keys of its own.
        self.plans: Recent[Any, Any] = Recent(_KEPT_PLANS)
        self.runs: Recent[Any, Any] = Recent(_KEPT_PLANS)
        self._own_elements: dict[tuple[str, str], bool] = {}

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

    @cached_property
    def checked(self) -> frozenset[int]:
        """The sites that are not proved safe."""
        sites: frozenset[int] = self._ask("unproved")
        return sites

    @cached_property
    def apart(self) -> frozenset[int]:
        """See `Variant.apart`."""
        return self._ask("apart") if self.signature.may_be_apart else frozenset()

    def own_elements(self, first: str, second: str) -> bool:
        """Whether each work-item touches only its own elements through both accessors."""
        if (first, second) not in self._own_elements:
            self._own_elements[first, second] = self._ask("own_elements", first, second)
        return self._own_elements[first, second]

    @property
    def may_fault(self) -> bool:
        return bool(self.checked)

    @cached_property
    def small(self) -> bool:
        sizes = [prod(shape) for shape in self.shapes.values()]
        symbols = [self.values[symbol] for symbol in self.signature.symbols]
        return all(abs(number) <= SMALL for number in (*sizes, *symbols, *sum(self.domain, ())))

    def footprints(self, part: Box, windows: Mapping[str, Box] | None = None) -> dict[str, Footprint]:
        return self.instance.footprints(self.values, part, windows)

    @cached_property
    def whole_footprints(self) -> dict[str, Footprint]:
        footprints: dict[str, Footprint] = self._ask("footprints", self.domain)
        return footprints

    @cached_property
    def digest(self) -> int:
        """The same on all ranks that make the same launch."""
        return crc32(ascii((self.specialization.identity, self.values)).encode())
