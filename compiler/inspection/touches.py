"""Turns a kernel's body into one without effects, in which a `Touch` stands for each access that is to be listed."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from krn.compiler import build, ir
from krn.compiler.checks.full import may_race
from krn.compiler.linear import Definitions, Linear
from krn.compiler.lowering.kernel import WINDOW
from krn.compiler.traverse import MemoryAccess, accesses_in, rewrite, variables_in


@dataclass(frozen=True)
class Touch(ir.Store):
    """Of `value` elements from the place on, along the last axis that it has an index for."""

    number: int


@dataclass
class Marked:
    body: ir.Block = ()
    unknown: set[ir.Var | ir.Memory] = field(default_factory=set)  # before the launch
    touches: dict[int, str] = field(default_factory=dict)  # each one's accessor
    gathered: dict[ir.Var, list[int]] = field(default_factory=dict)  # the touches that list a load's element


def fields_of(place: ir.Place) -> tuple[str, ...]:
    return tuple(step for step in place.path if isinstance(step, str))


def mark(
    kernel: ir.Kernel,
    listed: Mapping[str, Collection[int]],
    irregular: Mapping[str, Collection[int]],
    after_stores: Collection[int],
) -> Marked:
    """The mappings have accessors' sites. The loads at the sites `after_stores` may see the work-item's own stores."""
    marked, numbers = Marked(), count()
    buffers = {memory.name: memory for memory in kernel.buffers}
    windowed = {own.place.memory.name.removesuffix(WINDOW) for own in accesses_in(kernel.body) if _is_window(own)}
    own_values = _OwnValues(kernel, after_stores)
    marked.unknown |= {*own_values.unknown, *kernel.locals}
    marked.unknown |= {total for accumulator in kernel.accumulators for total in accumulator.totals}

    def touch(name: str, place: ir.Place) -> Touch:
        marked.touches[number := next(numbers)] = name
        return Touch(ir.Place(buffers[name], place.indices, when=place.when), build.ONE, number)

    def access(statement: MemoryAccess) -> ir.Block:
        place, name = statement.place, statement.place.memory.name
        if place.memory.space != ir.Space.BUFFER:
            is_kept = isinstance(statement, ir.Load | ir.Atomic) or place.memory.space == ir.Space.PRIVATE
            return (statement,) if is_kept else ()
        if _is_window(statement):
            return (touch(name.removesuffix(WINDOW), place),)
        touches = [touch(name, place)] if place.site in listed.get(name, ()) and name not in windowed else []
        if isinstance(statement, ir.Load) and place.site in irregular.get(name, ()):
            in_window = [number for number, own in marked.touches.items() if own == name]
            marked.gathered[statement.var] = in_window if name in windowed else [own.number for own in touches]
        return (*touches, *own_values.without_effect(statement))

    def quiet(statement: ir.Statement) -> ir.Block:
        match statement:
            case ir.Require(var, _, condition):
                return (ir.Let(var, condition),)
            case ir.Exit(label):
                return (ir.Exit(label),)  # `slicing` tells them apart by identity
            case ir.For(fold=ir.Fold(op, totals)):
                if op in ("add", "mul", "function"):  # a slice may get another order, and so other bits
                    marked.unknown |= {total for total in totals if total.type.is_float}
                return (replace(statement, fold=None),)
            case ir.Collective(var):
                marked.unknown.add(var)
                return ()
            case ir.Barrier() | ir.Line():
                return ()
        return access(statement) if isinstance(statement, MemoryAccess) else (statement,)

    marked.body = (*own_values.definitions, *rewrite(kernel.body, quiet))
    return marked


def _is_window(access: MemoryAccess) -> bool:
    return access.place.memory.name.endswith(WINDOW) and access.place.memory.space == ir.Space.BUFFER


_Element = tuple[ir.Memory, tuple[Linear[ir.Expr], ...], tuple[str | ir.Expr, ...]]


class _OwnValues:
    """What a work-item loads of the fields that the kernel stores to.

    That is known only if no other work-item stores there. Its own stores are then forwarded to its later loads.
    """

    def __init__(self, kernel: ir.Kernel, after_stores: Collection[int]) -> None:
        self._kernel, self._after_stores = kernel, after_stores
        self._definitions = Definitions(kernel.body, kernel.scalars)
        self.unknown: set[ir.Var] = set()
        self._stored: dict[_Element, tuple[ir.Var, ir.Var]] = {}  # the value, and whether there is one
        by_field: dict[tuple[ir.Memory, tuple[str, ...]], list[MemoryAccess]] = {}
        for access in accesses_in(kernel.body):
            if access.place.memory in kernel.buffers:
                by_field.setdefault((access.place.memory, fields_of(access.place)), []).append(access)
        for accesses in by_field.values():
            loads = [own for own in accesses if isinstance(own, ir.Load)]
            if 0 < len(loads) < len(accesses):
                self._follow(accesses, loads)

    def _follow(self, accesses: Sequence[MemoryAccess], loads: Sequence[ir.Load]) -> None:
        later = [load for load in loads if load.place.site in self._after_stores]
        if may_race(self._kernel, accesses, self._definitions):
            self.unknown |= {load.var for load in loads}
        elif not self._can_forward(accesses):
            self.unknown |= {load.var for load in later}
        else:
            for load in later:
                variables = ir.Var("stored", load.var.type, True), ir.Var("is_stored", ir.TRUE.type, True)
                self._stored.setdefault(self._element(load.place), variables)

    def _element(self, place: ir.Place) -> _Element:
        return place.memory, tuple(map(self._definitions.form, place.indices)), place.path

    def _can_forward(self, accesses: Sequence[MemoryAccess]) -> bool:
        """Whether each always has one element, which surely is or is not that of each other."""
        elements = [self._element(access.place) for access in accesses]
        terms = {tuple(Linear(form.terms) for form in forms) for _, forms, _ in elements}
        used = variables_in(*(term for forms in terms for form in forms for term in form.terms))
        return (
            len(terms) == 1
            and used <= {*self._kernel.scalars, *(axis.var for axis in self._kernel.axes)}
            and all(isinstance(step, str | ir.Const) for _, _, path in elements for step in path)
            and all(isinstance(access, ir.Load | ir.Store) for access in accesses)
        )

    @property
    def definitions(self) -> ir.Block:
        return tuple(ir.Let(var, build.const(0, var.type)) for pair in self._stored.values() for var in pair)

    def without_effect(self, access: MemoryAccess) -> ir.Block:
        """An atomic stays, since its result counts as unknown."""
        when, variables = access.place.when, self._stored.get(self._element(access.place)) if self._stored else None
        if variables is None or (isinstance(access, ir.Load) and access.place.site not in self._after_stores):
            return (access,) if isinstance(access, ir.Load | ir.Atomic) else ()
        value, is_stored = variables
        if isinstance(access, ir.Store):
            return (ir.If(when, (ir.Assign(value, access.value), ir.Assign(is_stored, ir.TRUE))),)
        assert isinstance(access, ir.Load)
        old = replace(access.var)
        return ir.Load(old, access.place), ir.Let(
            access.var, build.select(build.op("and", is_stored, when), value, old)
        )
