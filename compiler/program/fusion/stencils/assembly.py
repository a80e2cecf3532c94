"""Finishes a pipeline: which fields are carried from turn to turn, where its results go, and its kernel.

Tiles overlap, so a buffer that the pipeline reads cannot take its own new contents. They go to a shadow, which the host
then swaps in. A buffer whose contents are not needed serves as one, and else there is a new temporary. Only a loop
without margins works in place.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from krn.compiler import build, ir
from krn.compiler.formula import Formula
from krn.compiler.nest.interiors import with_interiors
from krn.compiler.nest.model import Refused
from krn.compiler.nest.pipelines import Carry, Field, Pipeline, Stage, hull
from krn.compiler.outline import Tiling
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.program import host
from krn.compiler.program.facts import joined
from krn.compiler.program.fusion.binding import with_memories
from krn.compiler.program.fusion.kernels import assemble
from krn.compiler.program.fusion.stencils.instance import PipelineInstance
from krn.compiler.program.fusion.stencils.outlines import outline_of
from krn.compiler.program.fusion.stencils.region import Region, Slot, dims_of
from krn.compiler.program.fusion.stencils.room import bytes_of, require_known_sizes
from krn.compiler.program.fusion.stencils.stages import Box, Draft, Stages, contains, gap
from krn.compiler.traverse import accesses_in, rewrite
from krn.dsl.types import I64


def _inside(buffer: str, role: str) -> str:
    """No buffer has this name."""
    return f"{buffer}.{role}"


class Plan:
    def __init__(self, region: Region, live: Collection[str], is_loop: bool, repeats: bool = True) -> None:
        """Raises `Refused`. The `live` buffers are needed after the region, and if it `repeats` so is what it reads."""
        if not region.layouts:
            raise Refused("no launch reads what another has written")
        self.region, self.context, self.is_loop, self._turn = region, region.context, is_loop, region.turn
        self._made = made = Stages(region)
        self.surveys = made.surveys
        self._slots = {entry: slot for slot, entry in made.entries.items()}
        self._is_swapped = any(name != holder for name, holder in region.holders.items())
        if self._is_swapped and not region.allocated.isdisjoint(region.holders):
            raise Refused("a buffer that is declared in the loop is swapped")
        self.read = {slot.buffer for slot in made.entries if self._is_read(slot)}
        if is_loop:
            self._follow_swaps(live)
        live = {*live, *((*self.read, *self._passed_around_moving_boxes()) if repeats else ())}
        self.results = [name for name in region.layouts if name in (self.read if is_loop else live)]
        # A loop does not store these, and needs a turn of the launches after it for their sake.
        self.stale = [name for name in region.layouts if name in live and name not in self.results]
        self.stale += region.cells.stale(live)
        self.shadows: dict[str, str] = {}
        self.loans: dict[str, tuple[str, Box]] = {}  # see `lend_insides`
        self._carries = [Carry(made.entries[slot], self._exit(slot)) for slot in self._result_slots] if is_loop else []
        self._stages = self._needed(carry.next for carry in self._carries) if is_loop else self._with_results()
        if not self._stages:
            raise Refused("no turn needs the results of the one before" if is_loop else "")
        self.outline = outline_of(region, self._stages, self._carries, made.position, is_loop)
        has_margins = any(low or high for low, high in self.outline.reach)
        for buffer in self.results if is_loop and has_margins else ():
            self._shadow(buffer)

    @cached_property
    def tiling(self) -> Tiling:
        """Raises `Refused`."""
        if not (found := self.context.target.tiling(self.outline)).depth:
            raise Refused(found.refusal)
        return found

    @property
    def _result_slots(self) -> list[Slot]:
        return [slot for slot in self._made.entries if slot.buffer in self.results]

    def _is_read(self, slot: Slot) -> bool:
        """Whether its old contents matter, other than at positions that never change."""
        made = self._made
        entry = made.entries[slot]
        if entry in made.loaded or (made.versions[slot] is entry and not self._is_swapped):
            return True
        box = made.passed.get(entry)
        return box is not None and (self._is_swapped or not all(contains(box, own) for own in made.changed[slot]))

    def _passed_around_moving_boxes(self) -> Iterator[str]:
        """When an outer loop comes again, what was stored inside the box may lie outside it, and be read."""
        for entry, box in self._made.passed.items():
            ends = (self.region.names.formula(end) for bounds in box for end in bounds)
            if entry in self._slots and not self.context.is_fixed(*ends):
                yield self._slots[entry].buffer

    @property
    def carries_edges(self) -> bool:
        """Whether a buffer is carried only since swaps move the elements that no launch changes."""
        made = self._made
        return self._is_swapped and any(own in made.passed and own not in made.loaded for own in self._slots)

    def _version(self, slot: Slot) -> Field | ir.Const:
        """That a name has at the end."""
        return self._made.versions[replace(slot, buffer=self.region.holders.get(slot.buffer, slot.buffer))]

    def _follow_swaps(self, live: Collection[str]) -> None:
        """What a needed buffer takes over unchanged is needed too."""
        while True:
            needed = (self._version(slot) for slot in self._made.entries if slot.buffer in (*self.read, *live))
            if (more := {self._slots[own].buffer for own in needed if own in self._slots}) <= self.read:  # type: ignore[index]
                return
            self.read |= more

    def _exit(self, slot: Slot) -> Field:
        if isinstance(version := self._version(slot), ir.Const):
            raise Refused(f"{slot.buffer} is filled, and not written again")
        return version

    # Stages

    def _needed(self, fields: Iterable[Field], last: Iterable[Draft] = ()) -> tuple[Stage, ...]:
        needed, stages = set(fields), list[Stage]()
        carried = {carry.field for carry in self._carries}
        for draft in reversed((*self._made.drafts, *last)):
            results = {own: value for own, value in draft.results.items() if own in needed}
            if results or draft.box:
                results |= {own: draft.results[own] for own in draft.visited.values()}
                stages.insert(0, stage := self._stage(draft, results, carried))
                needed |= {own for own, _ in stage.reads}
        return tuple(stages)

    def _stage(self, draft: Draft, results: dict[Field, ir.Var], carried: Collection[Field]) -> Stage:
        made = self._made

        def from_buffer(statement: ir.Statement) -> ir.Block:
            if isinstance(statement, ir.Load) and (place := statement.place).memory not in carried:
                slot = self._slots.get(place.memory)  # type: ignore[call-overload]
                statement = replace(statement, place=made.place(slot, place.indices, place.when)) if slot else statement
            return (statement,)

        stores = (ir.Store(ir.Place(own, made.position), value) for own, value in results.items())
        body = simplify_block((*rewrite(draft.out.draft.block, from_buffer), *stores))
        reads = dict(draft.reaches)
        for load in accesses_in(body):
            if isinstance(load, ir.Load) and isinstance(memory := load.place.memory, Field):
                reach = made.reaches.get(load.var, hull((), self.region.axes))
                reads[memory] = hull((reach, reads.get(memory, reach)), self.region.axes)
        whole = tuple(None if wraps else own for own, wraps in zip(made.domain, made.periodic, strict=True))
        visits = tuple(replace(own, body=simplify_block(own.body)) for own in draft.visits)
        return Stage(draft.name, draft.box or whole, body, tuple(reads.items()), tuple(results), visits=visits)

    def _copies(self, buffer: str, source: Callable[[Slot], Field], target: str, box: Box | None = None) -> Draft:
        made, layout = self._made, self.region.layouts[buffer]
        slots = layout.slots(buffer)
        extent = made.extent_of(slots[0])
        if box and not contains(extent, box):
            pairs = zip(box, extent, strict=True)
            box = tuple((build.op("max", a, c), build.op("min", b, d)) for (a, b), (c, d) in pairs)
        draft = Draft(buffer, box or extent)
        for slot in slots:
            value = draft.out.load(buffer, layout.type_of(slot), ir.Place(source(slot), made.position))
            draft.out.emit(ir.Store(made.place(slot, made.position, ir.TRUE, target), value))
        return draft

    def _with_results(self) -> tuple[Stage, ...]:
        """A chain's. Where old contents are only passed on, the rest is stored in place."""
        made, sinks = self._made, []
        for buffer in self.results:
            boxes = {made.passed.get(made.entries[slot]) for slot in self.region.layouts[buffer].slots(buffer)}
            if buffer in self.read or len(boxes) > 1:
                sinks.append(self._copies(buffer, self._exit, self._shadow(buffer)))
                continue
            sinks.append(self._copies(buffer, self._exit, buffer, boxes.pop()))
        return self._needed((), sinks)

    def _spare_like(self, buffer: str) -> Iterator[str]:
        """The buffers of its type and shape that a loop does not carry."""
        layouts, lenders = self.region.layouts, (lender for lender, _ in self.loans.values())
        taken, layout = {*self.results, *self.region.allocated, *self.shadows.values(), *lenders}, layouts[buffer]
        for name, other in layouts.items() if self.is_loop else ():
            is_alike = other.element == layout.element and len(other.extents) == len(layout.extents)
            if name not in taken and is_alike and all(own == 0 for own in map(gap, other.extents, layout.extents)):
                yield name

    def _shadow(self, buffer: str) -> str:
        """A loop may borrow a buffer that each turn overwrites. Its stages never touch that one's memory."""
        passed = {self._slots[own].buffer for own in self._made.passed if own in self._slots}
        spare = next((name for name in self._spare_like(buffer) if name not in passed), None)
        return self.shadows.setdefault(buffer, spare or self.context.fresh(f"{buffer}_shadow"))

    def lend_insides(self) -> None:
        """Saves new shadows, for a loop whose launches come in pairs.

        Of a buffer whose edges alone matter, the inside can take another's, if only that changes. Each launch then
        reads the edges where they are, and the second of a pair puts the inside back.
        """
        made = self._made
        for buffer in self.new_shadows if not any(made.periodic) else ():
            changed = [box for slot in self.region.layouts[buffer].slots(buffer) for box in made.changed[slot]]
            for lender in self._spare_like(buffer):
                box, *others = (made.passed.get(made.entries[own]) for own in self.region.layouts[lender].slots(lender))
                if box and all(own == box for own in others) and all(contains(box, own) for own in changed):
                    self.loans[buffer] = lender, box
                    del self.shadows[buffer]
                    break

    # The launch

    @property
    def lengths(self) -> list[Formula]:
        return [self.region.names.formula(end) for _, end in self._made.domain]

    @property
    def _min_points(self) -> int:
        with_shadows = (self.tiling.shadow_points or 0) if self.new_shadows else 0
        return max(self.tiling.min_points, with_shadows, self.surveys.min_points)

    @property
    def is_large(self) -> Formula:
        """Whether each rank's part is large enough to gain."""
        points = self._min_points * self.context.target.ranks
        sides = [(self.lengths[-1], self.tiling.min_row), *zip(self.lengths, self.tiling.min_sides, strict=False)]
        return joined("and", [("ge", ("mul", 1, *self.lengths), points), *(("ge", *side) for side in sides)])

    @property
    def new_shadows(self) -> list[str]:
        return [buffer for buffer, shadow in self.shadows.items() if shadow not in self.region.layouts]

    def _ends(self, buffer: str) -> tuple[Stage, Stage]:
        """The stages that load a carried buffer and store it. A loan's two insides have names of their own."""
        made, layout, draft = self._made, self.region.layouts[buffer], Draft(buffer)
        box = self.loans[buffer][1] if buffer in self.loans else None
        for slot in layout.slots(buffer):
            type_, exists = layout.type_of(slot), made.exists(slot)
            draft.results[made.entries[slot]] = value = draft.out.let(buffer, build.const(0, type_), mutable=True)
            sides = []
            for name in (_inside(buffer, "from"), ""):
                place = made.place(slot, made.position, exists, name)
                sides.append((ir.Load(loaded := ir.Var(buffer, type_), place), ir.Assign(value, loaded)))
            draft.out.emit(ir.If(build.all_of(made.tests(box, made.position)) if box else ir.FALSE, sides[0], sides[1]))
        target = _inside(buffer, "to") if box else self.shadows.get(buffer, buffer)
        copies = self._copies(buffer, made.entries.__getitem__, target, box)
        return self._stage(draft, draft.results, ()), self._stage(copies, {}, self._slots)

    def launches(self, turns: Formula, pays: Formula) -> tuple[host.Block, list[host.Block]]:
        """What must come once before them, and a launch with its swaps: with loans, two. None runs unless it `pays`."""
        region, made, context, names = self.region, self._made, self.context, self.region.names
        ends = [self._ends(buffer) for buffer in self.results if self.is_loop]
        before, after = [stage for stage, _ in ends], [stage for _, stage in ends]
        count = names.scalar(turns, I64, "turns")
        pipeline = Pipeline(
            made.periodic,
            tuple(before),
            self._stages,
            tuple(after),
            tuple(self._carries),
            self._turn,
            count,
            self.outline,
            self.tiling.depth,
        )
        bounds = [count, *(end for stage in pipeline.all_stages for own in stage.box for end in own or ())]
        code = (
            *(own for stage in pipeline.all_stages for own in stage.code),
            *self.surveys.uses(),
            *(ir.Let(self._turn, own) for own in bounds),
        )
        first = region.sweeps[0].launch
        name = "_".join(dict.fromkeys(context.kernels[sweep.launch.kernel].signature.name for sweep in region.sweeps))
        built = assemble(names, f"{name[:60]}_tiled", first.span, made.position, made.domain, code)
        by_name = {memory.name: memory for memory in built.kernel.buffers}
        memories = {memory: by_name[memory.name] for memory in names.views if memory.name in by_name}
        kernel = replace(built.kernel, body=(), pipeline=pipeline.with_bodies(lambda own: with_memories(own, memories)))
        with_interiors(kernel)  # for its refusal
        instance = PipelineInstance(kernel, built.signature)
        self._count_shadows(pays if context.is_fixed(pays) else 1)
        allocations = tuple(map(self._allocation, self.new_shadows))
        swaps = [host.Swap(buffer, shadow) for buffer, shadow in self.shadows.items()]
        outer = first.loops[: len(first.loops) - self.is_loop]
        launch, blocks = context.launch(built, instance, replace(first, loops=outer)), list[host.Block]()
        for roles in (("from", "to"), ("to", "from"))[: 1 + bool(self.loans)]:
            given = {_inside(buffer, roles[0]): buffer for buffer in self.loans}
            given |= {_inside(buffer, roles[1]): lender for buffer, (lender, _) in self.loans.items()}
            operands = tuple(replace(own, buffer=given.get(own.buffer, own.buffer)) for own in launch.operands)
            blocks.append((replace(launch, operands=operands), *swaps))
        return allocations, blocks

    def note(self, text: str, turns: int = 0, point_turns: int = 0) -> None:
        limits = [f"{self._min_points:,} positions"] * (self._min_points > 1)
        shape = " x ".join(map(str, (*self.tiling.min_sides, self.tiling.min_row)))
        limits += [f"{'a shape' if self.tiling.min_sides else 'rows'} of {shape}"] * (self.tiling.min_row > 1)
        limits += [f"{turns} turns"] * (turns > 1)
        limits += [f"{point_turns:,} positions times turns"] * (point_turns > 1)
        text += f", from {' and '.join(limits)}" * bool(limits)
        text += self.surveys.note()
        text += f"; {', '.join(self.new_shadows)} must fit in memory twice" * bool(self.new_shadows)
        self.context.note(self.region.sweeps[0].launch.span.line, text, is_fused=True)

    def _count_shadows(self, may_run: Formula) -> None:
        """A borrowed buffer may have to outlive its last use, unless the loop swaps the two anyway."""
        region, context = self.region, self.context
        if extra := self.surveys.bytes_at_a_position():
            require_known_sizes(context)
            dims = dims_of(context, next(iter(region.layouts)))
            context.shadow_bytes.append(("select", may_run, ("mul", extra, *(("max", dim, 0) for dim in dims)), 0))
        for buffer, shadow in self.shadows.items():
            if shadow not in region.swapped_with(buffer):
                require_known_sizes(context)
                size = bytes_of(context, buffer, dims_of(context, buffer))
                context.shadow_bytes.append(("select", may_run, size, 0))

    def _allocation(self, buffer: str) -> host.Allocate:
        layout, name = self.region.layouts[buffer], self.shadows[buffer]
        self.context.temporaries[name] = host.Temporary(name, name, layout.element, len(layout.extents))
        return host.Allocate(name, tuple(map(self.region.names.formula, layout.extents)))
