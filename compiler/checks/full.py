"""What `check="full"` adds around each access: a look for races, and for reads of what was never written."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from krn.compiler import arguments, build, ir
from krn.compiler.borders import bordered_index
from krn.compiler.checks import races
from krn.compiler.checks.faults import FAULTED
from krn.compiler.checks.shadows import clear, shadow_of
from krn.compiler.linear import Definitions
from krn.compiler.signature import Site
from krn.compiler.traverse import MemoryAccess, accesses_in, has_barrier, rewrite
from krn.compiler.writer import Writer
from krn.dsl.types import BOOL, I64, U8, U32

_Key = tuple[ir.Memory, int]  # an array, and the site of an access to it


@dataclass(frozen=True)
class FullSites:
    """The sites that `full` may report. They are numbered after the kernel's own, at every check level."""

    sites: list[Site]
    trusts_locals: bool  # then only buffers are watched
    unwritten: dict[_Key, int] = field(default_factory=dict)
    race: dict[_Key, int] = field(default_factory=dict)
    operators: dict[_Key, str] = field(default_factory=dict)  # of the updates

    def add(self, numbers: dict[_Key, int], key: _Key, site: Site, extra: int) -> None:
        if key not in numbers:
            numbers[key], axes = len(self.sites), len(key[0].extents)
            evidence = (I64,) * (2 * axes + extra)
            self.sites.append(replace(site, name=key[0].name, axes=axes, evidence=evidence, is_slice=False))


def full_sites(kernel: ir.Kernel, sites: Sequence[Site], stacks: Collection[str], trusts_locals: bool) -> FullSites:
    found = FullSites(list(sites), trusts_locals)
    spaces = (ir.Space.BUFFER,) if trusts_locals else (ir.Space.BUFFER, ir.Space.LOCAL)
    uses: dict[ir.Memory, list[MemoryAccess]] = {}
    for access in accesses_in(kernel.body):
        memory = access.place.memory
        is_stack = memory.space == ir.Space.BUFFER and memory.name in stacks
        if access.place.site is not None and memory.space in spaces and not is_stack:
            uses.setdefault(memory, []).append(access)
            if isinstance(access, ir.Update):
                found.operators[memory, access.place.site] = access.op
    definitions = Definitions(kernel.body, kernel.scalars)
    racing = [memory for memory, accesses in uses.items() if may_race(kernel, accesses, definitions)]
    for memory, accesses in uses.items():
        for access in filter(_reads, accesses):
            key = memory, access.place.site or 0
            found.add(found.unwritten, key, replace(sites[key[1]], kind="uninitialized", access="read"), 0)
    for memory in racing:
        for access in uses[memory]:
            key = memory, access.place.site or 0
            found.add(found.race, key, replace(sites[key[1]], kind="race"), 2)
    return found


def _reads(access: MemoryAccess) -> bool:
    return type(access) is not ir.Store and not (isinstance(access, ir.Atomic) and access.op == "exchange")


def may_race(kernel: ir.Kernel, accesses: Sequence[MemoryAccess], definitions: Definitions) -> bool:
    kinds = {type(access) for access in accesses}
    if len(kinds) == 1 and kinds.isdisjoint((ir.Store, ir.Update)):
        return False
    # No two work-items meet if each domain variable is one of the indices, with the same offset in all accesses.
    columns = zip(*(access.place.indices for access in accesses), strict=True)
    shared = [forms.pop() for column in columns if len(forms := set(map(definitions.form, column))) == 1]
    return not all(
        any(
            abs(form.coefficient(axis.var)) == 1 and definitions.is_fixed(*form.without(axis.var).terms)
            for form in shared
        )
        for axis in kernel.axes
    )


def outranking_sites(sites: FullSites, tracked: Collection[str]) -> frozenset[int]:
    """Where a race can pass for a read of something unwritten, it must be the one that is reported."""
    marked = {memory for memory, _ in sites.unwritten if memory.space == ir.Space.LOCAL or memory.name in tracked}
    return frozenset(number for (memory, _), number in sites.race.items() if memory in marked)


def instrument(kernel: ir.Kernel, sites: FullSites, tracked: Collection[str]) -> ir.Kernel:
    pass_ = _Instrumentation(kernel, sites, tracked)
    out = Writer()
    shadows = [*pass_.marks.values(), *(history.shadow for history in pass_.histories.values())]
    local = tuple(shadow for shadow in shadows if shadow.space == ir.Space.LOCAL)
    for shadow in local:
        clear(out, kernel, shadow)
    out.emit(*[ir.Barrier()] * bool(local), ir.Let(pass_.phase, build.const(0, U32)))
    out.emit(*rewrite(kernel.body, pass_.statement))
    buffers = (*kernel.buffers, *(shadow for shadow in shadows if shadow.space == ir.Space.BUFFER))
    return replace(kernel, body=out.draft.block, buffers=buffers, locals=kernel.locals + local)


class _Instrumentation:
    def __init__(self, kernel: ir.Kernel, sites: FullSites, tracked: Collection[str]) -> None:
        self.kernel, self.sites = kernel, sites
        self.phase = ir.Var("phase", U32, mutable=True)  # the barriers passed so far
        self.marks = {m: shadow_of(m, arguments.marks(m.name), U8) for m in kernel.buffers if m.name in tracked}
        if not sites.trusts_locals:
            self.marks |= {memory: shadow_of(memory, f"{memory.name}_marks", U8) for memory in kernel.locals}
        self.histories: dict[ir.Memory, races.History] = {}
        uses: dict[ir.Memory, set[int]] = {memory: set() for memory, _ in sites.race}
        for access in accesses_in(kernel.body):
            uses.get(access.place.memory, set()).add(self.use_of(access))
        for memory, own_uses in uses.items():
            if len(own_uses) < 2 and races.WRITE not in own_uses:
                continue
            numbers = [number for (own, _), number in sites.race.items() if own is memory]
            if memory.space == ir.Space.LOCAL:
                self.histories[memory] = races.LocalHistory(kernel, memory, numbers, own_uses)
            else:
                phase = self.phase if has_barrier(kernel.body) else None
                is_read = any(own is memory for own, _ in sites.unwritten)
                self.histories[memory] = races.BufferHistory(kernel, memory, numbers, own_uses, phase, is_read)

    def use_of(self, access: MemoryAccess) -> int:
        if isinstance(access, ir.Load | ir.Store):
            return races.READ if isinstance(access, ir.Load) else races.WRITE
        memory, operators = access.place.memory, self.sites.operators
        if (op := operators.get((memory, access.place.site or 0))) is None:
            return races.ATOMIC
        distinct = list(dict.fromkeys(other for (own, _), other in operators.items() if own is memory))
        return races.ATOMIC << min(distinct.index(op), len(ir.UPDATE_OPERATORS))

    def statement(self, statement: ir.Statement) -> ir.Block:
        out = Writer()
        if isinstance(statement, MemoryAccess) and statement.place.site is not None:
            key = statement.place.memory, statement.place.site
            if key in self.sites.race and key[0] in self.histories:
                self.look_for_race(out, statement, self.sites.race[key])
            if key[0] in self.marks:
                statement = self.follow_marks(out, statement, key)
        out.emit(statement)
        if isinstance(statement, ir.Barrier | ir.Collective):
            out.emit(ir.Assign(self.phase, build.add(self.phase, 1)))
            local = [each.shadow for each in self.histories.values() if isinstance(each, races.LocalHistory)]
            for shadow in local:
                clear(out, self.kernel, shadow)
            out.emit(*[ir.Barrier()] * bool(local))
        return out.draft.block

    def look_for_race(self, out: Writer, access: MemoryAccess, site: int) -> None:
        place, use = access.place, self.use_of(access)
        # After a fault, a work-item's indices may come from substituted zeros.
        with out.when(build.op("and", place.when, build.negate(FAULTED))):
            verdict = self.histories[place.memory].record(out, replace(place, when=ir.TRUE), use, site)
            evidence = (*place.indices, *place.memory.extents, verdict.other_item, verdict.other_site)
            out.emit(ir.Require(ir.Var("ok", BOOL), site, build.negate(verdict.races), evidence))

    def follow_marks(self, out: Writer, access: MemoryAccess, key: _Key) -> MemoryAccess:
        place, memory = access.place, key[0]
        mark = replace(place, memory=self.marks[memory], site=None)
        if _reads(access):
            indices, when = list(place.indices), place.when
            for axis, rule in enumerate(memory.borders):
                indices[axis], exists = bordered_index(out, rule, indices[axis], memory.extents[axis])
                when = build.op("and", when, exists)
            holds = ir.Var("written", BOOL)
            condition = build.op("or", build.negate(when), build.op("ne", out.load("mark", U8, mark), 0))
            out.emit(ir.Require(holds, self.sites.unwritten[key], condition, (*indices, *memory.extents)))
            return replace(access, place=replace(place, when=build.op("and", place.when, holds)))
        out.emit(ir.Store(mark, build.const(1, U8)))
        return access
