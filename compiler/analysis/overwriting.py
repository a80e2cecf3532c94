"""When a launch stores all of a buffer and loads none of it first, so that its old contents do not matter."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from krn.compiler import ir
from krn.compiler.analysis.algebra import between
from krn.compiler.analysis.cases import Choice, Constraint, Constraints
from krn.compiler.analysis.elimination import TooHardError, below_zero, polynomial
from krn.compiler.analysis.model import MAX_CONDITIONS, Access, Guard, Model, store_whole_element
from krn.compiler.analysis.proving import Prover
from krn.compiler.analysis.terms import AtLeastZero, Condition, Form, Role, Variable, at_least, is_fixed, number
from krn.compiler.formula import Formula
from krn.dsl.types import I64

_MAX_STORES = 64
_WITH_WORK: Formula = ("eq", 0, 0)  # true, but not the literal 1


def overwritten(model: Model, memory: ir.Memory) -> Formula:
    """See `Conditions.overwritten`."""
    accesses = [access for access in model.accesses if access.memory is memory]
    extents = model.extents[memory]
    if not accesses or not is_fixed(*extents) or not all(_sees_own_store(accesses, at) for at in range(len(accesses))):
        return 0
    prover = Prover(model)
    element = [Variable(axis, Role.FREE, (-I64.highest, I64.highest)) for axis in range(len(extents))]
    inside = [part for at, extent in zip(element, extents, strict=True) for part in between(at.form, number(0), extent)]
    try:
        missed = [*Constraints(prover.eliminator).require(inside).all, *_misses(model, accesses, element, prover)]
        left = [system for system, _ in prover.project(missed, prover.implied_by(prover.valid))]
    except TooHardError:
        return 0

    def given(*conditions: Condition) -> Formula:
        context = prover.implied_by((*prover.valid, *conditions))
        return prover.avoiding(prover.simplified(left, context), context)

    if all(map(prover.is_empty, left)):
        return 1
    # What holds only for buffers of one row, as for `a[k, i]`, is not worth evaluating.
    if given(*model.domain, *(at_least(extent, 2) for extent in extents if extent.terms)) == 0:
        return 0
    formula = given(*model.domain, *(at_least(extent, 1) for extent in extents))
    return _WITH_WORK if formula == 1 else formula


def _sees_own_store(accesses: Sequence[Access], at: int) -> bool:
    """Whether an access loads nothing, or only what its work-item has just stored."""
    access = accesses[at]
    return (access.kind == "store" and not access.update) or any(
        (store.kind, store.indices, store.path) == ("store", access.indices, access.path)
        and set(store.guard) <= set(access.guard)
        for store in accesses[:at]
    )


def _misses(
    model: Model, accesses: Sequence[Access], element: Sequence[Variable], prover: Prover
) -> Iterator[Constraint]:
    """For each set of elements that is surely stored: that `element` is not in it."""
    groups: dict[tuple[tuple[Form, ...], Guard], list[Access]] = {}
    for access in accesses:
        groups.setdefault((access.indices, access.guard), []).append(access)
    kept = [prover.eliminator.place(at) for at in element]
    for (indices, guard), group in list(groups.items())[:_MAX_STORES]:
        if len(guard) > MAX_CONDITIONS or not store_whole_element(group):
            continue
        gaps = [index - at.form for index, at in zip(indices, element, strict=True)]
        is_there = [AtLeastZero(gap * sign) for gap in gaps for sign in (1, -1)]
        stored = Constraints(prover.eliminator, certainly=True).require((*model.domain, *guard, *is_there))
        if not stored.has_data and not stored.is_loose:
            for system, is_exact in prover.project(stored.all, {}, kept):
                if is_exact:
                    yield Choice([[below_zero(polynomial(*own))] for own in system.items()])
