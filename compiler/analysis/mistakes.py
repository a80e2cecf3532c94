"""The mistakes that take an analysis to find: barriers that some miss, and faults and races that are certain."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, product

from krn.compiler import ir
from krn.compiler.analysis.model import MAX_CONDITIONS, Access, Guard, Model, bearing_on
from krn.compiler.analysis.proving import Prover
from krn.compiler.analysis.sets import System, happens_in_all
from krn.compiler.analysis.sharing import MAX_PAIRS, are_plainly_apart, meeting, rival_pairs, updates_meeting
from krn.compiler.analysis.terms import (
    ALWAYS,
    NEVER,
    Form,
    all_of,
    at_least,
    bounds_of,
    conjuncts,
    forms_in,
    is_exact,
    is_fixed,
    is_witnessed,
    negation,
    terms_of,
)
from krn.compiler.checks.faults import trust
from krn.compiler.signature import Site
from krn.compiler.traverse import has_barrier
from krn.compiler.uniformity import item_variation
from krn.dsl.errors import Diagnostic

_LARGE = 1 << 28
_MAX_STENCIL_PAIRS = 8
_LEAVING = {
    "out-of-bounds": (
        "is out of bounds",
        "narrow the domain, guard the access, or give a `read` or `reduce` accessor a `border`",
    ),
    "outside-window": ("is outside its window", "widen the window after `@`, or leave it out to have it inferred"),
}


def missed_barriers(kernel: ir.Kernel) -> Iterator[Diagnostic]:
    if not has_barrier(kernel.body):
        return
    for barrier in item_variation(trust(kernel)).divergent_barriers:
        what = "this barrier" if isinstance(barrier, ir.Barrier) else "this group operation, which is a barrier"
        yield Diagnostic(
            f"some work-items of a group may miss {what}",
            barrier.span or kernel.span,
            "each condition, loop bound and early exit around it must be the same for the whole group",
        )


def _launches(model: Model, large: Iterable[Form] = ()) -> str:
    """Those that are valid and have work."""
    extents = [extent for own in model.extents.values() for extent in own if is_fixed(extent)]
    sizes = (*map(at_least, extents), *(at_least(form, _LARGE) for form in large))
    system = System((*model.domain, *sizes), witnesses=True)
    for extent in extents:
        system.form(extent)  # brings in what is known of a product of sizes
    for axis in model.axes:
        system.constraints.append(f"{system.form(axis.end - axis.begin)} = {axis.size} * {system.fresh()}")
    return system.text()


def certain_faults(model: Model, sites: Sequence[Site]) -> Iterator[Diagnostic]:
    failures: dict[int, dict[str, None]] = {}
    for obligation in model.obligations:
        guard = obligation.guard
        condition = all_of(part for part in conjuncts(obligation.condition) if is_exact(part))
        if sites[obligation.site].kind in _LEAVING and condition != ALWAYS and _is_exact(guard):
            failures.setdefault(obligation.site, {})[System((*model.domain, *guard, negation(condition))).text()] = None
    reported = set()
    for number, cases in failures.items():
        site = sites[number]
        if site.span not in reported and happens_in_all(_launches(model), list(cases)):
            reported.add(site.span)
            what, hint = _LEAVING[site.kind]
            yield Diagnostic(f"this access to `{site.name}` {what} in every launch that has work", site.span, hint)


def _is_exact(guard: Guard) -> bool:
    return is_exact(*guard) and bearing_on(guard, ()) == guard


def certain_races(
    kernel: ir.Kernel, model: Model, sites: Sequence[Site], stacks: Iterable[str]
) -> Iterator[Diagnostic]:
    uses: dict[ir.Memory, list[Access]] = {memory: [] for memory in model.extents if memory.name not in set(stacks)}
    for access in model.accesses:
        forms = (*access.indices, *(step for step in access.path if not isinstance(step, str)))
        is_known = len(access.guard) <= MAX_CONDITIONS and is_witnessed((*forms, *forms_in(*access.guard)))
        if access.memory in uses and access.kind in ("load", "store") and access.memory.writable and is_known:
            uses[access.memory].append(access)
    lengths = (*model.symbols, *(axis.end - axis.begin for axis in model.axes))
    growing = [length for length in lengths if bounds_of(length)[1] >= _LARGE]
    for memory, accesses in uses.items():
        for first, second in _suspects(model, accesses):
            race = meeting(model, first, second, across_groups=has_barrier(kernel.body), certainly=True)
            if NEVER not in race and happens_in_all(_launches(model, growing), [System(race, witnesses=True).text()]):
                yield _race(memory.name, first, second, sites)
                break


def _suspects(model: Model, accesses: Sequence[Access]) -> Iterator[tuple[Access, Access]]:
    """Indices that are not affine, such as `(i + 1) % N`, take isl long. Of those, only a stencil's are tried."""

    def is_affine(access: Access) -> bool:
        forms = (*access.indices, *(step for step in access.path if not isinstance(step, str)))
        return all(variable.is_exact for variable in terms_of(forms)) and is_exact(*access.guard)

    yield from islice(rival_pairs(model, list(filter(is_affine, accesses))), MAX_PAIRS)
    stores = [access for access in accesses if access.kind == "store"]
    stored = {store.indices for store in stores}
    loads = {access.indices: access for access in accesses if access.kind == "load" and access.indices not in stored}
    pairs = (pair for pair in product(loads.values(), stores) if not all(map(is_affine, pair)))
    yield from islice((pair for pair in pairs if not are_plainly_apart(model, *pair)), _MAX_STENCIL_PAIRS)


def unprotected_updates(model: Model, sites: Sequence[Site]) -> Iterator[Diagnostic]:
    for access in model.accesses:
        if (
            access.update == ir.STRUCT_FUNCTION
            and Prover(model).rule_out(updates_meeting(model, access.memory)).formula != 1
        ):
            message = f"this may be a data race: several work-items can update the struct `{access.memory.name}`"
            yield Diagnostic(message, sites[access.site].span, "declare it as `reduce(f, identity)`")
            return


def _race(name: str, first: Access, second: Access, sites: Sequence[Site]) -> Diagnostic:
    store, other = (second, first) if second.kind == "store" else (first, second)
    if other.kind == "store" or other.indices == store.indices:
        what = f"several work-items store to the same element of `{name}`"
        hint = f"to combine their values, declare `{name}` as `reduce`; else give each work-item its own element"
    else:
        span = sites[other.site].span
        what = f"one work-item stores the element of `{name}` that another reads as `{span.text}` on line {span.line}"
        hint = "read from one buffer and write to a second buffer, or combine values with `reduce`"
    return Diagnostic(f"this is a data race: {what}", sites[store.site].span, hint)
