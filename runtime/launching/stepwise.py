"""Of what a plan for many steps leaves out, moves what one step reads, as a pivot's row.

No directory lists these copies. It runs in each step, so it asks only for the boxes around what is read.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from krn.compiler.boxes import Boxes, clip, disjoint, extents, intersect
from krn.compiler.signature import Box
from krn.dsl.layout import round_up
from krn.runtime.arrays.host import raw_dtype, view_of
from krn.runtime.compiled.launch_shape import SweptLaunchShape
from krn.runtime.launching.arrangement import Arrangement, Operands
from krn.runtime.launching.slots import Integers, SliceNames
from krn.runtime.memory.store import DATA
from krn.runtime.planning.launches import SharedPlan
from krn.runtime.planning.moves import sources
from krn.runtime.planning.placement import Layout
from krn.runtime.planning.slicing import Slicing, ends_of
from krn.runtime.planning.uses import Use
from krn.runtime.process import COUNTERS
from krn.runtime.ranks.route import STAMP_BYTES, send_once


class _Lack(NamedTuple):
    """A box that its reader lacks, as the rank at one end sees it."""

    number: int  # of an accessor that has the store
    accessors: Sequence[tuple[str, Slicing | None, Sequence[str]]]  # each with its view, and the names of its begins
    dtype: np.dtype[Any]
    box: Box
    blocks: Sequence[tuple[int, Box]]  # that its pieces come from, or go to


class Stepwise:
    def __init__(
        self, arrangement: Arrangement, swept: SweptLaunchShape, parts: Layout, plans: Sequence[tuple[Use, SharedPlan]]
    ) -> None:
        self._arrangement, self._parts, self._communicator = arrangement, parts, arrangement.communicator
        self._reads_of = swept.instance.reads_around(swept.values, swept.all_ranges)
        self._sends: dict[int, list[_Lack]] = {}
        self._receives: dict[int, list[_Lack]] = {}
        numbers = {accessor.name: number for number, accessor in enumerate(arrangement.signature.accessors)}
        for use, plan in plans:
            accessors = []
            for accessor in use.accessors:
                sliced, pattern = use.slicing_of(accessor), arrangement.slots[numbers[accessor.name]].pattern
                accessors.append(
                    (
                        accessor.name,
                        sliced and ends_of(sliced).first,
                        SliceNames.of(accessor.name, pattern or ()).begins,
                    )
                )
            common, (sends, receives) = (
                (numbers[use.name], accessors, raw_dtype(use.placement.dtype.itemsize)),
                plan.stepwise,
            )
            for peer, box in sends:
                blocks = sources(plan.moves.during.blocks, box, arrangement.setting.device.name)
                self._sends.setdefault(peer, []).append(_Lack(*common, box, blocks))
            for peer, box in receives:
                self._receives.setdefault(peer, []).append(_Lack(*common, box, plan.moves.destinations(box)))

    def exchange(self, integers: Integers, operands: Operands) -> None:
        arrangement, communicator = self._arrangement, self._communicator
        values = arrangement.named(integers)
        domain = arrangement.specialization.domain(values)
        outgoing = [
            (peer, self._read(self._reads(values, domain, peer), values, own)) for peer, own in self._sends.items()
        ]
        mine = self._reads(values, domain, communicator.rank) if self._receives else {}
        incoming = [(peer, self._read(mine, values, own)) for peer, own in self._receives.items()]
        sizes = [sum([size for _, _, size in own]) for _, own in outgoing + incoming]
        if not any(sizes):
            return
        staging, end = communicator.staging(arrangement.setting.device, sum(sizes) + STAMP_BYTES * len(sizes)), 0
        sides: list[tuple[list[Any], list[Any]]] = []
        for side in (outgoing, incoming):
            sides.append((messages := [], pieces := []))
            for peer, boxes in side:
                begin, end = end, end + STAMP_BYTES * bool(boxes)
                for lack, box, size in boxes:
                    staged, end = np.ndarray(extents(box), lack.dtype, staging, end), end + size
                    chunks = operands[lack.number].chunks
                    for block, held in lack.blocks:
                        if (piece := intersect(held, box)) is not None:
                            pieces.append(
                                (chunks[block][DATA], piece, staged if piece == box else view_of(staged, piece, box))
                            )
                    if side is outgoing:
                        COUNTERS.bytes_sent += staged.nbytes
                    else:
                        COUNTERS.bytes_received += staged.nbytes
                messages += [(peer, staging[begin:end])] * bool(boxes)
        for plane, piece, staged in sides[0][1]:
            plane.read(piece, staged)
        send_once(communicator, sides[0][0], sides[1][0])
        for plane, piece, staged in sides[1][1]:
            plane.write(piece, staged)

    def _reads(self, values: dict[str, int], domain: Box, reader: int) -> dict[str, Boxes]:
        part = intersect(self._parts[reader] or (), domain)
        return {} if part is None else self._reads_of(values, part)

    @staticmethod
    def _read(reads: dict[str, Boxes], values: dict[str, int], lacks: Sequence[_Lack]) -> list[tuple[_Lack, Box, int]]:
        """What is read of some lacking boxes, with the bytes that each takes in a message."""
        found = []
        for lack in lacks if reads else ():
            boxes: Boxes = ()
            for name, view, begins in lack.accessors:
                own = view and Slicing(tuple([values[begin] for begin in begins]), view.steps, view.shape)
                boxes += clip(reads[name] if own is None else map(own.hull, reads[name]), lack.box)
            for box in disjoint(boxes) if len(boxes) > 1 else boxes:
                found.append((lack, box, round_up(prod(extents(box)) * lack.dtype.itemsize, STAMP_BYTES)))
        return found
