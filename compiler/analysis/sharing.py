"""Whether two work-items meet at one element."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations_with_replacement, islice

from krn.compiler import ir
from krn.compiler.analysis.model import Access, Axis, Guard, Model, bearing_on
from krn.compiler.analysis.terms import (
    ALWAYS,
    NEVER,
    AtLeastZero,
    Condition,
    Form,
    Variable,
    all_of,
    any_of,
    at_least,
    equal,
    is_fixed,
    negation,
    terms_of,
)
from krn.compiler.linear import Linear

MAX_PAIRS = 200


def are_plainly_apart(model: Model, first: Access, second: Access) -> bool:
    """Each position in the domain is an index of both, with the same offset."""
    shared = [a for a, b in zip(first.indices, second.indices, strict=True) if a == b]

    def follows(index: Form, axis: Axis) -> bool:
        factor = index.coefficient(axis.local or axis.unit)
        return factor != 0 and is_fixed(index - axis.position * factor)

    return all(any(follows(index, axis) for index in shared) for axis in model.axes)


def rival_pairs(model: Model, accesses: Sequence[Access]) -> Iterator[tuple[Access, Access]]:
    """Those that may meet, and of which one changes the element. The first is the earlier in the kernel."""
    distinct = {(access.kind, access.indices, access.path, access.guard): access for access in reversed(accesses)}
    for first, second in combinations_with_replacement(reversed(distinct.values()), 2):
        if {first.kind, second.kind} != {"load"} and not are_plainly_apart(model, first, second):
            yield first, second


class _Twin:
    """The variables of a second work-item."""

    def __init__(self) -> None:
        self._twins: dict[Variable, Variable] = {}

    def variable(self, variable: Variable) -> Variable:
        if not variable.is_fixed and variable not in self._twins:
            twin = self._twins[variable] = replace(variable)
            twin.inputs = tuple(map(self.variable, variable.inputs))
            twin.definition = self.condition(variable.definition)
            twin.witness = variable.witness and self.condition(variable.witness)
            if operation := variable.operation:
                twin.operation = replace(operation, operands=tuple(map(self.form, operation.operands)))
        return self._twins.get(variable, variable)

    def form(self, form: Form) -> Form:
        return Linear({self.variable(variable): factor for variable, factor in form.terms.items()}, form.constant)

    def condition(self, condition: Condition) -> Condition:
        if isinstance(condition, AtLeastZero):
            return AtLeastZero(self.form(condition.form))
        return type(condition)(tuple(map(self.condition, condition.parts)))


def meeting(
    model: Model, first: Access, second: Access, *, across_groups: bool = False, certainly: bool = False
) -> Guard:
    """Two different work-items make the two accesses, at the same indices. The goal is last, as in a `Case`.

    It holds for every such meeting. With `certainly`, `is_witnessed` accesses and their witnesses, it holds only for
    true ones at the same scalar of the element.
    """
    twin = _Twin()
    one, other = (model.domain + (a.guard if certainly else bearing_on(a.guard, a.indices)) for a in (first, second))
    pairs = list(zip(first.indices, second.indices, strict=True))
    if first.memory.space == ir.Space.LOCAL:
        pairs += [(axis.unit.form, axis.unit.form) for axis in model.axes]
    for a, b in zip(first.path, second.path, strict=False) if certainly else ():
        if not isinstance(a, str) and not isinstance(b, str):
            pairs.append((a, b))
        elif a != b:
            return (NEVER,)
    positions = [axis.unit.form if across_groups else axis.position for axis in model.axes]
    differ = any_of(negation(equal(position, twin.form(position))) for position in positions)
    return *one, *map(twin.condition, other), differ, all_of(equal(a, twin.form(b)) for a, b in pairs)


def _meetings(model: Model, accesses: Sequence[Access]) -> Iterator[Guard]:
    for count, pair in enumerate(islice(rival_pairs(model, accesses), MAX_PAIRS + 1)):
        yield meeting(model, *pair) if count < MAX_PAIRS else (ALWAYS,)


def _updates_of(model: Model, memory: ir.Memory) -> list[Access]:
    return [access for access in model.accesses if access.update and access.memory is memory]


def updates_follow_data(model: Model, memory: ir.Memory) -> bool:
    """Whether data alone says where some update goes, so that no proof is worth trying."""
    moving = ([v for v in terms_of(access.indices) if not v.is_fixed] for access in _updates_of(model, memory))
    return any(variables and all(variable.is_data for variable in variables) for variables in moving)


def updates_meeting(model: Model, memory: ir.Memory) -> Iterator[Guard]:
    """The cases in which two work-items update one element."""
    return _meetings(model, _updates_of(model, memory))


def sharing_an_array(model: Model, names: Sequence[str]) -> Iterator[Guard]:
    """The cases in which a work-item may touch what another one changes, if these accessors are one array."""
    accesses = [access for access in model.accesses if access.memory in model.extents and access.memory.name in names]
    if len({len(access.indices) for access in accesses}) > 1:
        yield (ALWAYS,)
        return
    for access in accesses:
        if access.memory.borders:
            limits = zip(access.indices, model.extents[access.memory], strict=True)
            inside = all_of(part for index, extent in limits for part in (at_least(index), at_least(extent, index + 1)))
            yield *model.domain, *bearing_on(access.guard, access.indices), negation(inside)
    yield from _meetings(model, accesses)
