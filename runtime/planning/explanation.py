"""What a launch would do on any number of ranks, worked out in one process and without memory.

It shows a step of a time loop: each buffer lies where this launch would leave it, and no rank has a halo yet.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from krn.compiler.boxes import Boxes, Shape, clip, disjoint, volume
from krn.compiler.signature import Box
from krn.dsl.layout import dtype_of
from krn.runtime.planning.directory import Directory
from krn.runtime.planning.excess import Excess, worst_excesses
from krn.runtime.planning.grids import default_layout
from krn.runtime.planning.indirect import regular_split, without_ghosts
from krn.runtime.planning.launches import SharedPlan, plan_launch, plan_private
from krn.runtime.planning.moves import receives_of
from krn.runtime.planning.placement import Layout, Placement, pieces
from krn.runtime.planning.rooms import lodgings
from krn.runtime.planning.splits import Split, grid_of
from krn.runtime.planning.uses import Use

if TYPE_CHECKING:
    from krn.runtime.compiled.launch_shape import LaunchShape


@dataclass(frozen=True)
class Message:
    buffer: str
    source: int
    target: int
    box: Box
    bytes: int


@dataclass(frozen=True)
class BufferUse:
    """Each tuple has an item for each rank."""

    name: str
    shape: Shape
    home: Layout  # what it owns
    reads: tuple[Boxes, ...]
    writes: tuple[Boxes, ...]
    held: Layout  # its largest block; across a `wrap` border this runs on past the end
    is_combined: bool  # ranks reduce into copies of their own, which are then sent to the owners
    depends_on_data: bool  # these boxes leave out its ghosts, which a real launch finds


@dataclass(frozen=True)
class Explanation:
    parts: Layout  # of the domain; None for a rank without work
    grid: Shape  # the number of parts along each axis
    unsplit: str | None  # why one rank runs it all
    buffers: tuple[BufferUse, ...]  # stacks that are pushed to never move, and are left out
    transfers: tuple[Message, ...]
    excesses: tuple[Excess, ...] = ()

    @property
    def bytes_moved(self) -> int:
        return sum(message.bytes for message in self.transfers)


def explain(
    launch_shape: LaunchShape,
    ranks: int,
    axes: tuple[int, ...] | None = None,
    only_rank: int | None = None,
    obstacles: Mapping[str, str] | None = None,
) -> Explanation:
    """With `only_rank`, the transfers are the halos in that rank's own plan.

    `obstacles` are an arrangement's. Without them, it does not look for excesses.
    """
    rank = only_rank or 0
    uses = []
    for accessor in launch_shape.signature.accessors:
        if accessor.mode != "push":
            shape = launch_shape.shapes[accessor.name]
            unwritten = Placement.unwritten(shape, dtype_of(accessor.element), rank, ranks)
            uses.append(Use((accessor,), _at_home(unwritten, default_layout(shape, ranks))))
    if launch_shape.is_empty:
        split = Split((None,) * ranks, (None,) * ranks, (None,) * len(uses))
    else:
        indirections = launch_shape.specialization.indirections.items() if ranks > 1 else ()
        inspectable = {name: own for name, own in indirections if not own.obstacle and name not in (obstacles or ())}
        launch_shape, split = regular_split(launch_shape, uses, ranks, axes, False, inspectable)
        split = without_ghosts(launch_shape, uses, split)
    uses = [
        use if home is None else Use(use.accessors, _at_home(use.placement, home))
        for use, home in zip(uses, split.homes, strict=True)
    ]
    if only_rank is None:
        transfers = [message for use in uses for message in _all_messages(launch_shape, use, split)]
    else:
        transfers = _own_messages(launch_shape, uses, split, rank)
    buffers = tuple(_buffer_use(launch_shape, use, split) for use in uses)
    excesses = () if obstacles is None else worst_excesses(launch_shape, uses, split, obstacles)
    return Explanation(split.parts, grid_of(split.parts), split.unsplit, buffers, tuple(transfers), excesses)


def _at_home(placement: Placement, home: Layout) -> Placement:
    owners = tuple(sorted((box, rank) for rank, box in enumerate(home) if box is not None))
    return placement.but(home=home, directory=Directory(owners, ((),) * len(home)))


def _message(use: Use, source: int, target: int, box: Box) -> Message:
    return Message(use.name, source, target, box, volume(box) * use.placement.dtype.itemsize)


def _all_messages(launch_shape: LaunchShape, use: Use, split: Split) -> list[Message]:
    directory = use.placement.directory
    if (private := plan_private(use, split)) is not None:
        return [
            Message(use.name, source, target, common, volume(common) * use.copy_bytes(part, launch_shape))
            for source, (copy, part) in enumerate(zip(private.boxes, split.parts, strict=True))
            for target, home in enumerate(use.placement.home or ())
            if source != target and copy is not None and part is not None and home is not None
            for common in clip(pieces(copy, use.placement.shape), home)
        ]
    return [
        _message(use, source, target, box)
        for target, own in enumerate(split.footprints)
        if own
        for source, box in receives_of(directory, use.needs(own, launch_shape.may_fault), target)
    ]


def _own_messages(launch_shape: LaunchShape, uses: list[Use], split: Split, rank: int) -> list[Message]:
    messages = []
    for use, own in zip(uses, plan_launch(launch_shape, uses, split, rank, "cpu").uses, strict=True):
        if isinstance(own, SharedPlan):
            messages += [_message(use, rank, peer, box) for peer, box in own.moves.sends]
            messages += [_message(use, peer, rank, box) for peer, box in own.moves.receives]
    return messages


def _buffer_use(launch_shape: LaunchShape, use: Use, split: Split) -> BufferUse:
    found = (lodgings(launch_shape, use, split, rank, is_full=False) for rank in range(len(split.parts)))
    return BufferUse(
        use.name,
        use.placement.shape,
        use.placement.home or (),
        reads=tuple(disjoint(use.reads(own)) if own else () for own in split.footprints),
        writes=tuple(use.writes(own) if own else () for own in split.footprints),
        held=tuple(own[0].room.box if own else None for own in found),
        is_combined=plan_private(use, split) is not None,
        depends_on_data=use.name in split.reaches,
    )
