"""A schedule is a tuple of steps as plain data, so that it can be printed, cached, and forced in a test.

A step is a function from a nest to a nest with the same results. It raises `Refused` where it is not legal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from krn.compiler import ir
from krn.compiler.nest.collapsing import collapse, reorder, unflatten
from krn.compiler.nest.distribution import compute_root, distribute, parallelize
from krn.compiler.nest.extents import Extents
from krn.compiler.nest.extracting import extract
from krn.compiler.nest.faults import deferred
from krn.compiler.nest.fusing import fuse_rows
from krn.compiler.nest.interchanging import interchange
from krn.compiler.nest.layout import bind, broadcast, limit, split, transpose
from krn.compiler.nest.model import Nest, Refused
from krn.compiler.nest.normal_form import FoldOrder, unscheduled
from krn.compiler.nest.operands import stage_operands
from krn.compiler.nest.peeling import peel
from krn.compiler.nest.privatizing import bound, privatize
from krn.compiler.nest.serializing import serialize
from krn.compiler.nest.strip_mining import fission, strip_mine
from krn.compiler.nest.symmetry import mirror
from krn.compiler.nest.tensorizing import tensorize
from krn.compiler.nest.widening import widen
from krn.compiler.signature import Schedule, Sizes

Step = Callable[..., Nest]
STEPS: dict[str, Step] = {
    step.__name__: step
    for step in (
        widen, unflatten, reorder, deferred, interchange, distribute, extract, parallelize, serialize, compute_root,
        mirror, privatize, strip_mine, fission, fuse_rows, bound, peel, collapse, split, stage_operands, tensorize,
        transpose, broadcast, limit, bind,
    )
}  # fmt: skip


def scheduled(kernel: ir.Kernel, fold_order: FoldOrder, schedule: Schedule) -> Nest:
    """Replays a schedule. What its steps assume of the sizes is not checked again."""
    nest = unscheduled(kernel, fold_order)
    for name, *arguments in schedule:
        nest = STEPS[name](nest, *arguments)
    return nest


class Scheduler:
    """What a policy works with."""

    def __init__(self, kernel: ir.Kernel, fold_order: FoldOrder, sizes: Sizes) -> None:
        self.nest = replace(unscheduled(kernel, fold_order), sizes=sizes)
        self.extents = Extents(kernel, sizes)
        self.steps: Schedule = ()
        self.notes = list(kernel.notes)  # why something stays slow, for `krn explain`
        self.refusal = ""  # the reason for the last

    def apply(self, step: Step, *arguments: Any) -> None:
        """Raises `Refused`."""
        nest = step(self.nest, *arguments)
        if len({stage.name for stage in nest.stages}) < len(nest.stages):
            raise Refused("two stages would have one name")
        self.nest = nest
        self.steps += ((step.__name__, *(tuple(own) if isinstance(own, list) else own for own in arguments)),)

    def attempt(self, step: Step, *arguments: Any) -> bool:
        with self.together():
            self.apply(step, *arguments)
            return True
        return False

    @contextmanager
    def together(self) -> Iterator[None]:
        """A refusal undoes all the steps inside, and goes no further."""
        nest, steps = self.nest, self.steps
        try:
            yield
        except Refused as refusal:
            self.nest, self.steps, self.refusal = nest, steps, str(refusal)
            # From Python 3.12 on it is in a cycle with its frames, which would keep the caller's buffers.
            refusal.__traceback__ = None

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
