"""Finds data races: each access to a scalar updates one word of history with a compare-and-swap.

The word names one party (a work-item and a site), and how the scalar was used since the last barrier. Loading has a
bit, and so has each operator that updates. `WRITE` has two. Two different work-items race if their uses have several
bits between them. Work-items that share a use leave a second party, as the first may later break the peace itself.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from math import prod

from krn.compiler import arguments, build, ir
from krn.compiler.checks.shadows import local_number, shadow_of
from krn.compiler.writer import Writer
from krn.dsl.types import I64, U32, U64, Scalar, Struct

READ, ATOMIC, WRITE = 1, 2, 3
_ITEM_BITS_BESIDE_PHASES = 34


@dataclass(frozen=True)
class _Bits:
    """A field of a word."""

    shift: int
    width: int

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1 << self.shift

    def after(self, width: int) -> _Bits:
        return _Bits(self.shift + self.width, width)

    def of(self, word: ir.Expr) -> ir.Expr:
        return build.op("and", build.op("shr", word, self.shift), (1 << self.width) - 1)

    def holding(self, value: ir.Expr, type_: Scalar) -> ir.Expr:
        return build.op("and", build.op("shl", build.cast(value, type_), self.shift), self.mask)

    def is_set(self, word: ir.Expr) -> ir.Expr:
        return build.op("ne", build.op("and", word, self.mask), 0)

    def agrees(self, a: ir.Expr, b: ir.Expr) -> ir.Expr:
        return build.op("eq", build.op("and", build.op("xor", a, b), self.mask), 0)


@dataclass(frozen=True)
class Verdict:
    races: ir.Expr
    other_item: ir.Expr  # row-major in the domain
    other_site: ir.Expr


def _either(*values: ir.Expr | int) -> ir.Expr:
    return build.op("or", values[0], _either(*values[1:]) if len(values) > 2 else values[1])


def _both(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return build.op("and", a, b)


def _mixes(uses: ir.Expr, use: int) -> ir.Expr:
    return ir.TRUE if use == WRITE else build.op("ne", build.op("and", uses, ~use), 0)


class History(ABC):
    """Of one array, whose accesses have the race sites `sites`."""

    shadow: ir.Memory
    type: Scalar

    def __init__(self, kernel: ir.Kernel, sites: Sequence[int], uses: Collection[int]) -> None:
        self.kernel, self.first_site = kernel, min(sites)
        self.use = _Bits(0, max(WRITE, *uses).bit_length())
        self.shared = self.use.after(1)  # by several work-items since the last barrier
        self.site_bits = (max(sites) - self.first_site).bit_length()

    @abstractmethod
    def record(self, out: Writer, place: ir.Place, use: int, site: int) -> Verdict: ...

    def clashes(self, seen: ir.Expr, use: int) -> ir.Expr:
        return _mixes(self.use.of(seen), use)

    def own_use(self, seen: ir.Expr, mine: ir.Expr, use: int) -> ir.Expr:
        """A lone party's next use. The site that adds to the use is the one worth naming."""
        adds = build.op("ne", build.op("or", seen, use), seen)
        return build.select(adds, build.op("or", mine, self.use.of(seen)), seen)

    def swap(self, out: Writer, state: ir.Place, seen: ir.Var, new: ir.Expr, done: ir.Exit) -> None:
        new = out.let("new", new)
        out.emit(ir.If(build.op("eq", new, seen), (done,)))
        found = out.atomic("cas", self.type, state, seen, new)
        out.emit(ir.If(build.op("eq", found, seen), (done,)), ir.Assign(seen, found))


class LocalHistory(History):
    """Both parties fit in the word, and each barrier clears it."""

    def __init__(self, kernel: ir.Kernel, memory: ir.Memory, sites: Sequence[int], uses: Collection[int]) -> None:
        super().__init__(kernel, sites, uses)
        self.item = self.shared.after((prod(kernel.group or ()) - 1).bit_length())
        self.site = self.item.after(self.site_bits)
        self.party = self.shared.after(self.item.width + self.site.width)
        self.second = self.party.after(self.party.width)
        self.type = U32 if self.second.mask < 1 << 32 else U64
        self.shadow = shadow_of(memory, f"{memory.name}_history", self.type)

    def record(self, out: Writer, place: ir.Place, use: int, site: int) -> Verdict:
        state = replace(place, memory=self.shadow, site=None)
        tag = (site - self.first_site) << self.site.shift | use
        mine = out.named("mine", build.op("or", self.item.holding(local_number(self.kernel), self.type), tag))
        seen = out.let("seen", out.atomic("load", self.type, state), mutable=True)
        is_mine = self.item.agrees(seen, mine)
        is_alone = _either(build.op("eq", seen, 0), _both(is_mine, build.negate(self.shared.is_set(seen))))
        with out.repeating(always_ends=True) as done:
            joined = _either(seen, self.shared.mask, self.second.holding(self.party.of(mine), self.type))
            with_others = build.select(_either(self.shared.is_set(seen), self.clashes(seen, use)), seen, joined)
            self.swap(out, state, seen, build.select(is_alone, self.own_use(seen, mine, use), with_others), done)
        other = out.let("other", build.select(is_mine, self.party.holding(self.second.of(seen), self.type), seen))
        return Verdict(
            _both(build.negate(is_alone), self.clashes(seen, use)),
            self.in_domain(build.cast(self.item.of(other), I64)),
            build.add(build.cast(self.site.of(other), I64), self.first_site),
        )

    def in_domain(self, local: ir.Expr) -> ir.Expr:
        group = self.kernel.group or ()
        offsets = [
            build.add(
                build.mul(axis.group_id, group[k]),
                build.op("mod", build.op("div", local, prod(group[k + 1 :])), group[k]),
            )
            for k, axis in enumerate(self.kernel.axes)
        ]
        return build.row_major(offsets, [build.sub(axis.end, axis.begin) for axis in self.kernel.axes])


class BufferHistory(History):
    """Barriers order only the work-items of one group, so the word also has a phase, and what other groups need.

    The second party, and the last writer, have words of their own that serve only the report.
    """

    def __init__(
        self,
        kernel: ir.Kernel,
        memory: ir.Memory,
        sites: Sequence[int],
        uses: Collection[int],
        phase: ir.Var | None,
        is_read: bool,
    ) -> None:
        super().__init__(kernel, sites, uses)
        self.type, self.phase_var = U64, phase
        self.ever = self.shared.after(self.use.width)  # the uses of all phases
        self.spread = self.ever.after(1)  # used by several groups
        self.site = self.spread.after(self.site_bits)
        rest = 64 - self.site.shift - self.site.width
        self.item = self.site.after(_ITEM_BITS_BESIDE_PHASES if phase else rest)
        self.phase = self.item.after(rest - self.item.width)
        # Without barriers each work-item is a group of its own. With them, items are numbered group by group.
        self.group_size = prod(kernel.group or ()) if phase else 1
        self.words = ["state"] + ["second"] * is_read + ["writer"] * (is_read and phase is not None)
        leaf = Struct(f"history{len(self.words)}", tuple((name, U64) for name in self.words))
        self.shadow = shadow_of(memory, arguments.history(memory.name), leaf)

    def group_counts(self) -> list[ir.Expr]:
        sizes = zip(self.kernel.axes, self.kernel.group or (), strict=True)
        return [build.op("div", build.sub(axis.end, axis.begin), size) for axis, size in sizes]

    def own_number(self) -> ir.Expr:
        if not self.phase_var:
            return build.item_number(self.kernel.axes)
        group = build.row_major([axis.group_id for axis in self.kernel.axes], self.group_counts())
        return build.add(build.mul(group, self.group_size), local_number(self.kernel))

    def in_domain(self, number: ir.Expr) -> ir.Expr:
        if not self.phase_var:
            return number
        sizes, counts, offsets = self.kernel.group or (), self.group_counts(), []
        for k, size in enumerate(sizes):
            group = build.op("div", number, build.mul(build.product(counts[k + 1 :]), self.group_size))
            local = build.op("mod", build.op("div", number, prod(sizes[k + 1 :])), size)
            offsets.append(build.add(build.mul(build.op("mod", group, counts[k]), size), local))
        return build.row_major(offsets, [build.sub(axis.end, axis.begin) for axis in self.kernel.axes])

    def record(self, out: Writer, place: ir.Place, use: int, site: int) -> Verdict:
        def word(name: str, when: ir.Expr = ir.TRUE) -> ir.Place:
            when = _both(place.when, when) if name in self.words else ir.FALSE
            return ir.Place(self.shadow, place.indices, (*place.path, name), when)

        def group_of(state: ir.Expr) -> ir.Expr:
            return build.op("div", self.item.of(state), self.group_size)

        tag = (site - self.first_site) << self.site.shift | use | use << self.ever.shift
        phase = self.phase.holding(self.phase_var or build.ZERO, U64)
        mine = out.named("mine", _either(self.item.holding(self.own_number(), U64), phase, tag))
        if use != READ:
            out.atomic("exchange", U64, word("writer"), mine)
        seen = out.let("seen", out.atomic("load", U64, word("state")), mutable=True)
        races, names_other = (out.let(name, ir.FALSE, mutable=True) for name in ("races", "names_other"))
        with out.repeating(always_ends=True) as done:
            is_used, is_mine = out.let("is_used", build.op("ne", seen, 0)), self.item.agrees(seen, mine)
            is_foreign = out.let("is_foreign", _both(is_used, build.op("ne", group_of(seen), group_of(mine))))
            across = out.let("across", _either(is_foreign, self.spread.is_set(seen)))
            is_current = out.let("is_current", _both(is_used, self.phase.agrees(seen, mine)))
            within = out.let("within", _both(is_current, _either(build.negate(is_mine), self.shared.is_set(seen))))
            clashes_across = _mixes(self.ever.of(seen), use)
            out.emit(ir.Assign(races, build.select(across, clashes_across, _both(within, self.clashes(seen, use)))))
            is_unordered = _either(is_foreign, _both(is_current, build.negate(is_mine)))
            out.emit(ir.Assign(names_other, _both(is_unordered, self.clashes(seen, use))), ir.If(races, (done,)))
            joined = build.op("or", seen, build.select(across, build.const(self.spread.mask, U64), self.shared.mask))
            joins = out.let("joins", _both(_either(across, within), build.op("ne", joined, seen)))
            out.atomic("exchange", U64, word("second", joins), mine)
            lone = build.select(is_current, self.own_use(seen, mine, use), mine)
            lone = build.op("or", lone, build.op("and", seen, self.ever.mask))
            self.swap(out, word("state"), seen, build.select(_either(across, within), joined, lone), done)
        other = out.let("other", seen, mutable=True)
        with out.when(_both(races, build.negate(names_other)), rare=True):
            has_second = out.let("has_second", _either(self.spread.is_set(seen), self.shared.is_set(seen)))
            if use == READ:
                has_second = out.let("has_second", _both(has_second, self.clashes(seen, use)))
            for name, holds in (("second", has_second), ("writer", build.negate(has_second)))[: 1 + (use == READ)]:
                with out.when(holds if name in self.words else ir.FALSE):
                    out.emit(ir.Assign(other, out.atomic("load", U64, word(name))))
        return Verdict(
            races,
            self.in_domain(build.cast(self.item.of(other), I64)),
            build.add(build.cast(self.site.of(other), I64), self.first_site),
        )
