"""The pass that merges and inlines. It rewrites each run of launches that nothing else comes between."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import prod

from krn.compiler import build, ir
from krn.compiler.formula import Formula
from krn.compiler.instance import Instance
from krn.compiler.nest.model import Refused
from krn.compiler.passes.single_stores import with_single_stores
from krn.compiler.program import host
from krn.compiler.program.facts import Facts
from krn.compiler.program.fusion import costs
from krn.compiler.program.fusion.binding import BoundLaunch, buffers_in
from krn.compiler.program.fusion.context import Context, either
from krn.compiler.program.fusion.kernels import Assembled, assemble, structure_of
from krn.compiler.program.fusion.merging import obstacle_in
from krn.compiler.program.fusion.notes import what_is_fused, why_not
from krn.compiler.program.fusion.parts import Item, Origin, Part
from krn.compiler.program.fusion.plans import Plan, Surroundings
from krn.compiler.program.fusion.sharing import may_meet, shared
from krn.compiler.program.fusion.temporaries import needs_more_memory, with_upkeep
from krn.compiler.program.lifetimes import buffers_of, live_after
from krn.compiler.traverse import walk
from krn.dsl.layout import size_of

_MAX_LAUNCHES = 48  # in a run
_SHORT_AXIS = 32
_MAX_BOUND = 512  # in a program
_KERNELS_FOR_EACH = 2  # new kernels for each of the program's own, so that a first call stays quick


def merge_launches(body: host.Block, context: Context) -> host.Block:
    return _Rewriter(body, context).block(body)


class _Rewriter:
    def __init__(self, body: host.Block, context: Context) -> None:
        self._context, self._body, statements = context, body, list(host.walk(body))
        swapped = {name for own in statements if isinstance(own, host.Swap) for name in buffers_of(own)}
        self._removable = frozenset(context.temporaries) - swapped
        uses = (own for own in statements if isinstance(own, host.Launch | host.Fetch))
        self._uses = Counter(name for own in uses for name in buffers_of(own))
        fills = Counter(own.buffer for own in statements if isinstance(own, host.Fill))
        self._allocations = {own.buffer: own for own in statements if isinstance(own, host.Allocate)}
        blocks = (body, *(inner for own in statements for inner in host.blocks_of(own)))
        self._filled = {
            second.buffer: second
            for block in blocks
            for first, second in pairwise(block)
            if isinstance(first, host.Allocate) and isinstance(second, host.Fill)
            if first.buffer == second.buffer and fills[first.buffer] == 1
        }
        self._live = live_after(
            body, context.kernels, frozenset(own.name for own in context.program.signature.accessors)
        )
        self._is_fallback = False
        self._made: dict[object, tuple[Assembled, int]] = {}
        self._kernels, self._bound = Counter[costs.Tier](), 0

    def block(self, block: host.Block) -> host.Block:
        result: list[host.Statement] = []
        run: list[host.Statement] = []
        bound: dict[int, BoundLaunch] = {}
        has_company = sum(isinstance(own, host.Launch) for own in block) > 1
        for own in block:
            found = self._bind(own) if isinstance(own, host.Launch) and has_company else None
            is_again = isinstance(own, host.Allocate) and any(own.buffer in buffers_of(each) for each in run)
            belongs = found or isinstance(own, host.Allocate | host.Free | host.Fill)
            if not belongs or is_again or (found and len(bound) == _MAX_LAUNCHES):
                result += self._run(run, bound)
                run, bound = [], {}
            bound |= {len(run): found} if found else {}
            (run if belongs else result).append(self._inside(own))
        return (*result, *self._run(run, bound))

    def _inside(self, statement: host.Statement) -> host.Statement:
        if isinstance(statement, host.If) and self._has_pipeline(statement.then):
            return host.If(statement.condition, self.block(statement.then), self._fallback(statement.otherwise))
        is_remainder = isinstance(statement, host.For) and statement.begin in self._context.remainders
        return host.map_blocks(statement, self._fallback if is_remainder else self.block)

    def _fallback(self, block: host.Block) -> host.Block:
        outer, self._is_fallback = self._is_fallback, True
        block, self._is_fallback = self.block(block), outer
        return block

    def _has_pipeline(self, block: host.Block) -> bool:
        kernels = (self._context.kernels[own.kernel] for own in block if isinstance(own, host.Launch))
        return any(own.prepared.pipeline for own in kernels)

    def _note(self, note: host.Note) -> None:
        """Why launches stay apart is of no interest where a pipeline takes them at larger sizes."""
        self._context.notes += [note] * (note.is_fused or not self._is_fallback)

    def _bind(self, launch: host.Launch) -> BoundLaunch | None:
        self._bound += 1
        if self._has_pipeline((launch,)) or launch.kernel in self._context.surveys or self._bound > _MAX_BOUND:
            return None
        try:
            return self._context.bind(launch)
        except Refused as refusal:
            if self._context.kernels[launch.kernel].signature.domain:
                line = launch.span.line
                self._note(host.Note(line, f"line {line} runs by itself: it {refusal}", is_fused=False))
            return None

    def _part(self, bound: BoundLaunch) -> Part:
        names = self._context.names
        origin = Origin(bound.launch, frozenset(names.views[own].buffer for own in bound.writes))
        part = Part(names, (origin,), bound.axes, bound.domain, bound.body)
        if not any(isinstance(own, ir.For | ir.Loop) for own in walk(part.body)):
            fixed = {*part.axes, *(own for own in names.values if isinstance(own, ir.Var))}
            body = with_single_stores(shared(part.body, names), fixed, partial(may_meet, names))
            part = replace(part, body=shared(body, names))
        return replace(part, obstacle=obstacle_in(part, self._context.kernels[bound.launch.kernel]))

    def _surroundings(self, run: Sequence[host.Statement]) -> Surroundings:
        context, launches = self._context, [own for own in run if isinstance(own, host.Launch)]
        uses = Counter(name for own in launches for name in buffers_of(own))
        private = frozenset(name for name in self._removable if self._uses[name] == uses[name] > 0)
        last = next(own for own in reversed(run) if isinstance(own, host.Launch | host.Fill))
        return Surroundings(
            removable=self._removable,
            dead=self._removable - self._live[id(last)],
            private=private,
            filled={name: fill for name, fill in self._filled.items() if name in private},
            is_constant=lambda var: var in context.names.values and context.is_fixed(context.names.values[var][0]),
            on_ranks=context.target.ranks > 1,
        )

    def _run(self, run: list[host.Statement], bound: dict[int, BoundLaunch]) -> host.Block:
        if len(bound) < 2:
            return tuple(run)
        items: list[Item] = [
            own if isinstance(own, host.Fill) else self._part(bound[at])
            for at, own in enumerate(run)
            if at in bound or isinstance(own, host.Fill)
        ]
        around, plain = self._surroundings(run), tuple(run)
        plans = list(self._plans(items, around))
        try:
            fused = self._statements(*plans[0], plain, around)
            for tier, plan in plans[1:]:
                fused = either(self._reaches(tier, items), self._statements(tier, plan, plain, around), fused)
        except Refused as refusal:
            line = next(iter(bound.values())).launch.span.line
            self._context.note(line, f"the launches from line {line} on run one at a time: {refusal}")
            return plain
        for note in what_is_fused(plans, self._context.temporaries):
            self._note(replace(note, text=f"without that pipeline: {note.text}") if self._is_fallback else note)
        for note in why_not(plans[-1][1]):
            self._note(note)
        if fused == plain:
            return plain
        return either(self._context.assume(own.holds for own in bound.values()), fused, plain)

    def _plans(self, items: Sequence[Item], around: Surroundings) -> Iterator[tuple[costs.Tier, Plan]]:
        """One for the first tier, and one for each later tier that gets another."""
        last: Plan | None = None
        for tier, prices in costs.prices_for(self._context.target).items():
            if last is None or last.is_priced_out:
                plan = Plan(items, around, prices)
                if last is None or plan.outline != last.outline:
                    yield tier, plan
                last = plan

    def _reaches(self, tier: costs.Tier, items: Sequence[Item]) -> Formula:
        """Whether the sizes are of that tier, or a later one."""
        names, parts = self._context.names, [own for own in items if isinstance(own, Part)]
        memories = (memory for part in parts for memory in buffers_in(part.body, ir.Load, ir.Store) if memory.extents)
        sizes = {names.views[own].buffer: _bytes_of_a_point(own) for own in memories}
        widest = max(parts, key=lambda part: len(part.arrays) * len(part.axes))
        lengths = [names.formula(build.sub(end, begin)) for begin, end in widest.domain] or [1]
        points = costs.LARGE_BYTES * self._context.target.ranks // max(1, sum(sizes.values()))
        is_large = ("ge", ("mul", *lengths) if len(lengths) > 1 else lengths[0], points)
        condition = is_large if tier == "large" else ("or", ("ge", lengths[-1], costs.LONG_ROW), is_large)
        return Facts({}).simplified(condition)

    def _statements(self, tier: costs.Tier, plan: Plan, plain: host.Block, around: Surroundings) -> host.Block:
        if not any(isinstance(own, Part) and own.is_changed for own in plan.items):
            return plain
        steps = [own if isinstance(own, host.Fill) else self._launch(own, tier) for own in plan.items]
        fused = with_upkeep(steps, plain, around.private)
        if needs_more_memory(fused, plain, self._allocations, self._context.temporaries):
            raise Refused("fused, they would hold more temporaries at once")
        return fused

    def _launch(self, part: Part, tier: costs.Tier) -> host.Launch:
        context, like = self._context, part.origins[0].launch
        if not part.is_changed:
            return like
        kernels = dict.fromkeys(context.kernels[own.launch.kernel].signature.name for own in part.origins)
        name = "_".join(["fused", *list(kernels)[:3]])
        made = assemble(part.names, name, like.span, part.axes, part.domain, part.body)
        if (key := structure_of(made)) not in self._made:
            self._kernels[tier] += 1  # a call compiles those of one tier
            if self._kernels[tier] > _KERNELS_FOR_EACH * len(context.program.kernels):
                raise Refused("more kernels would take too long to compile")
            self._made[key] = made, context.add(Instance.of_prepared(made.kernel, made.signature))
        first, number = self._made[key]
        scalars = tuple((name, value) for (name, _), (_, value) in zip(first.scalars, made.scalars, strict=True))
        pairs = zip(first.operands, made.operands, strict=True)
        operands = tuple(replace(own, accessor=named.accessor) for named, own in pairs)
        return host.Launch(number, scalars, operands, like.span, like.loops)


def _bytes_of_a_point(memory: ir.Memory) -> int:
    """With the short axes, as those of a pixel's colours are."""
    lengths = (build.integer_value(extent) or 1 for extent in memory.extents)
    return size_of(memory.element) * prod(own for own in lengths if own <= _SHORT_AXIS)
