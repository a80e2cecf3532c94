"""Whether two work-items meet at one element."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement

from krn.compiler import ir
from krn.compiler.analysis.model import Access, Axis, Model, bearing_on
from krn.compiler.analysis.sets import System, is_surely_empty
from krn.compiler.analysis.terms import Form, Launch, all_of, at_least, is_fixed, negation, terms_of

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


def meeting(
    model: Model,
    first: Access,
    second: Access,
    launch: Launch | None,
    *,
    across_groups: bool = False,
    certainly: bool = False,
) -> System:
    """Two different work-items make the two accesses, at the same indices.

    The set holds every such meeting. With `certainly` it holds only true ones, and needs `is_witnessed` accesses.
    """
    system = System(launch=launch, witnesses=certainly)
    for copy, access in enumerate((first, second)):
        system.require(model.domain + (access.guard if certainly else bearing_on(access.guard, access.indices)), copy)
    for axis in model.axes if first.memory.space == ir.Space.LOCAL else ():
        system.constraints.append(f"{system.form(axis.unit.form, 0)} = {system.form(axis.unit.form, 1)}")
    for a, b in zip(first.indices, second.indices, strict=True):
        system.constraints.append(f"{system.form(a, 0)} = {system.form(b, 1)}")
    positions = [axis.unit.form if across_groups else axis.position for axis in model.axes]
    differences = [f"{system.form(position, 0)} != {system.form(position, 1)}" for position in positions]
    system.constraints.append(f"({' or '.join(differences) or 'false'})")
    return system


def _never_meet(model: Model, accesses: Sequence[Access], launch: Launch | None) -> bool:
    return all(
        count < MAX_PAIRS and is_surely_empty(meeting(model, *pair, launch).text())
        for count, pair in enumerate(rival_pairs(model, accesses))
    )


def _updates_of(model: Model, memory: ir.Memory) -> list[Access]:
    return [access for access in model.accesses if access.update and access.memory is memory]


def updates_follow_data(model: Model, memory: ir.Memory) -> bool:
    """Whether data alone says where some update goes, so that no proof is worth trying."""
    moving = ([v for v in terms_of(access.indices) if not v.compute] for access in _updates_of(model, memory))
    return any(variables and all(variable.is_data for variable in variables) for variables in moving)


def updates_keep_apart(model: Model, memory: ir.Memory, launch: Launch | None) -> bool:
    """Whether no two work-items update one element."""
    return _never_meet(model, _updates_of(model, memory), launch)


def keep_to_own_elements(model: Model, names: Sequence[str], launch: Launch | None) -> bool:
    """Whether no work-item touches what another one changes, if these accessors are one array."""
    accesses = [access for access in model.accesses if access.memory in model.extents and access.memory.name in names]
    for access in accesses:
        if access.memory.borders:
            limits = zip(access.indices, model.extents[access.memory], strict=True)
            inside = all_of(part for index, extent in limits for part in (at_least(index), at_least(extent, index + 1)))
            guard = bearing_on(access.guard, access.indices)
            if not is_surely_empty(System((*model.domain, *guard, negation(inside)), launch).text()):
                return False
    return _never_meet(model, accesses, launch)
