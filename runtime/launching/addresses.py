"""How a rank's code reaches the blocks of one plan. Plans that differ only in numbers share their code."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial

from krn.compiler import ghosts
from krn.compiler.boxes import Shape, extents, whole
from krn.compiler.program.launches import clip_names
from krn.compiler.signature import Box, Ghosted, Part
from krn.runtime.compiled.launch_shape import LaunchShape
from krn.runtime.launching.arrangement import Arrangement
from krn.runtime.launching.ghosting import Ghosting
from krn.runtime.launching.runs import Dispatcher
from krn.runtime.launching.slots import Integers, address_in
from krn.runtime.planning.launches import PrivatePlan, SharedPlan
from krn.runtime.planning.splits import Reach
from krn.runtime.planning.uses import Use


class Addresses:
    def __init__(self, arrangement: Arrangement) -> None:
        self._arrangement, self._accessors = arrangement, arrangement.signature.accessors
        # Each pointer's place among the handles, the accessor that has its store, and its block.
        self.targets: list[tuple[int, int, int | None]] = []
        self.ghostings: list[Ghosting] = []
        self._numbers = {accessor.name: number for number, accessor in enumerate(self._accessors)}  # parts' too
        self._blocks: dict[str, tuple[Shape, Shape]] = {}  # the origins and extents of those that are not whole buffers
        self._counts: dict[str, int] = {}  # see `Partials.count`
        self._parts: list[Part] = []
        self._ghosted: dict[Ghosted, Integers] = {}  # with their fields
        self._circular: list[tuple[str, tuple[int, ...]]] = []
        self._tracked, self._wide = frozenset[str](), frozenset[str]()

    def _add_block(self, name: str, shape: Shape, box: Box | None, origin: Shape | None = None) -> None:
        if (box := ((0, 0),) * len(shape) if box is None else box) != whole(shape):
            self._blocks[name] = origin or tuple(begin for begin, _ in box), extents(box)

    def add_private(self, use: Use, plan: PrivatePlan, count: int, is_wide: bool) -> None:
        for accessor in use.accessors:
            pointer = next(iter(plan.pointers[accessor.name]), None)
            self._add_block(
                accessor.name, use.placement.shape, plan.boxes[use.placement.rank], pointer.origin if pointer else None
            )
            if pointer and pointer.circular:
                self._circular.append((accessor.name, tuple(sorted(pointer.circular))))
            self._counts[accessor.name] = count
            self._tracked |= {accessor.name} if use.placement.tracked and self._arrangement.setting.is_full else set()
        self._wide |= {use.name} if is_wide else set()

    def add_shared(self, launch_shape: LaunchShape, use: Use, plan: SharedPlan, reaches: Mapping[str, Reach]) -> None:
        arrangement, shape = self._arrangement, use.placement.shape
        for accessor in use.accessors:
            name, number, pointers = accessor.name, self._numbers[accessor.name], plan.pointers[accessor.name]
            self._tracked |= {name} if use.placement.tracked and arrangement.setting.is_full else set()
            if not pointers:
                self._add_block(name, shape, None)
                self.targets.append((number, number, None))
            for at, pointer in enumerate(pointers):
                own, place = (f"{name}.part{at}", len(self._accessors) + len(self._parts)) if at else (name, number)
                self._parts += [Part(own, name, tuple(sorted(pointer.sites)))] * (at > 0)
                self._circular += [(own, tuple(sorted(pointer.circular)))] * bool(pointer.circular)
                self._numbers[own] = number
                self._add_block(own, shape, plan.moves.during.blocks[pointer.target].box, pointer.origin)
                self.targets.append((place, number, pointer.target))
            if (reach := reaches.get(name)) is not None and reach.is_listed:
                target = next((own.target for own in pointers if not own.sites or own.sites & reach.sites), None)
                slicing = arrangement.slots[number].pattern and partial(arrangement.slicing, number)
                indirection, device = launch_shape.inspected[name], arrangement.setting.device
                self.ghostings.append(
                    Ghosting(number, accessor, indirection, reach.axes, target, device, slicing or None)
                )
                if reach.table is not None:
                    near = (reach.near or ((0, 0),) * reach.axes)[: reach.axes]
                    bounds = tuple(number for begin, end in near for number in (begin, end - begin))
                    self._ghosted[Ghosted(name, reach.axes, tuple(sorted(reach.sites)))] = bounds + reach.table

    @property
    def more_pointers(self) -> Sequence[str]:
        """Those that follow the accessors'."""
        return [
            *(part.name for part in self._parts),
            *(name for own in self._ghosted for name in ghosts.pointers(own.accessor)),
        ]

    @property
    def tables(self) -> list[tuple[str, int]]:
        """The accessors that look ghosts up, each with the place of the first of its `ghosts.pointers`."""
        first = len(self._accessors) + len(self._parts)
        return [(own.accessor, first + 2 * at) for at, own in enumerate(self._ghosted)]

    @property
    def kind(self) -> Hashable:
        lists: list[Iterable[Hashable]] = [self._blocks, self._counts, self._parts, self._ghosted, self._circular]
        return tuple(map(tuple, lists)), self._tracked, self._wide

    @property
    def constants(self) -> Integers:
        """For its dispatcher, which takes the bounds of a part after them."""
        blocks = (origin + lengths for origin, lengths in self._blocks.values())
        return sum((*blocks, *self._ghosted.values(), tuple(self._counts.values())), ())

    def dispatcher(self) -> Dispatcher:
        arrangement, addresses = self._arrangement, {}
        blocks = {
            name: tuple(
                tuple(f"{name}.block_{kind}{axis}" for axis in range(len(origin))) for kind in ("origin", "extent")
            )
            for name, (origin, _) in self._blocks.items()
        }
        for name, number in self._numbers.items():
            block = (blocks[name][0], blocks[name][1]) if name in blocks else None
            address = address_in(self._accessors[number], arrangement.slots[number], block)
            if name in self._counts:
                address = address._replace(elements=("mul", address.elements, f"{name}.copy_count"))
            addresses[name] = address
        names = [*arrangement.names.all, *(name for block in blocks.values() for own in block for name in own)]
        names += [name for own in self._ghosted for name in ghosts.fields(own.accessor, own.axes)]
        names += [f"{name}.copy_count" for name in self._counts]
        names += [name for axis in range(len(arrangement.signature.domain)) for name in clip_names(axis)]
        form = arrangement.form(
            addresses,
            is_clipped=True,
            tracked=self._tracked,
            partial=self._wide,
            parts=tuple(self._parts),
            ghosted=tuple(self._ghosted),
            circular=tuple(self._circular),
        )
        return Dispatcher(arrangement.specialization, arrangement.setting.device, form, names)
