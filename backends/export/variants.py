"""The code that an exported launch needs for any integers. Python compiles for each launch's own sizes instead."""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations

from krn.compiler.formula import Formula, Ranges, bounds
from krn.compiler.instance import Instance
from krn.compiler.program.launches import LaunchForm
from krn.compiler.signature import Variant

IS_ALIASED = "launch.aliased"  # names whether one written array has been passed twice


def may_be_same(instance: Instance) -> frozenset[tuple[int, int]]:
    """The pairs of accessors, by number, that may be one written array."""
    return frozenset(
        (i, j)
        for (i, a), (j, b) in combinations(enumerate(instance.signature.accessors), 2)
        if {a.mode, b.mode} <= {"read", "write", "readwrite"}
        and {a.mode, b.mode} != {"read"}
        and (a.element, len(a.dims)) == (b.element, len(b.dims))
        and instance.own_elements(None, a.name, b.name)
    )


def variants_of(form: LaunchForm, ranges: Ranges, trusted: frozenset[int]) -> list[tuple[Formula, Variant]]:
    """The first whose formula holds is run. The last one's always holds."""
    conditions, (surely_aliased, maybe_aliased) = form.conditions, map(bool, ranges[IS_ALIASED])
    # One variant has all that the formulas can give, and the others have only what is certain.
    proofs = [(formula, sites, *bounds(formula, ranges)) for formula, sites in conditions.proofs if form.is_checked]
    apart = [(formula, memory, *bounds(formula, ranges)) for formula, memory in conditions.apart]
    hoped = [formula for formula, _, _, maybe in proofs if maybe]
    if hoped and bounds(conditions.all_proofs, ranges)[1]:
        hoped = [conditions.all_proofs]
    hoped += [formula for formula, _, _, maybe in apart if maybe]

    def small(aliased: bool, is_proved: bool = False) -> Variant:
        unproved = (sites for _, sites, surely, maybe in proofs if not (maybe if is_proved else surely))
        checked = conditions.checked.union(*unproved) if form.is_checked else frozenset()
        memories = frozenset(memory for _, memory, surely, maybe in apart if (maybe if is_proved else surely))
        return replace(form.addressed, checked=checked, apart=memories, aliased=aliased, small=True)

    every_site = frozenset(range(len(form.signature.sites)) if form.is_checked else ()) - trusted
    is_small = ("and", form.in_range, form.is_small)
    is_usual = ("and", is_small, ("eq", IS_ALIASED, int(surely_aliased)))
    found: list[tuple[Formula, Variant]] = []
    for formula, variant in (
        (("and", is_usual, *hoped), small(surely_aliased, is_proved=True)),
        (is_usual, small(surely_aliased)),
        (is_small, small(maybe_aliased)),
        (1, replace(form.addressed, checked=every_site, aliased=maybe_aliased)),
    ):
        surely, maybe = bounds(formula, ranges)
        if maybe and found and found[-1][1] == variant:
            found.pop()
        if maybe:
            found.append((formula, variant))
        if surely:
            break
    return found
