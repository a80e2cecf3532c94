"""Answers the runtime's questions by formulas for all launches, or where those fall short from a launch's own model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, cached_property, lru_cache
from operator import methodcaller
from typing import Any

from krn.compiler import ir
from krn.compiler.analysis.footprints import Footprints
from krn.compiler.analysis.formulas import joined, size
from krn.compiler.analysis.model import Model
from krn.compiler.analysis.overwriting import overwritten
from krn.compiler.analysis.proofs import failures
from krn.compiler.analysis.proving import Case, Prover, Verdict
from krn.compiler.analysis.sharing import sharing_an_array, updates_follow_data, updates_meeting
from krn.compiler.analysis.terms import Role, forms_in, is_fixed, reach
from krn.compiler.analysis.tracing import trace
from krn.compiler.boxes import Boxes
from krn.compiler.formula import Formula, Ranges, Values, evaluate
from krn.compiler.passes.updates import updates_in
from krn.compiler.signature import SMALL, Box, Conditions, Footprint, Selection, Signature
from krn.dsl.limits import deep_recursion

_KEPT_MODELS = 32


class _Study:
    """A model, and what has been found from it."""

    def __init__(self, model: Model, signature: Signature) -> None:
        self.model = model
        self._buffers = [accessor.name for accessor in signature.accessors if accessor.mode != "push"]
        self.apart = cache(self._apart)
        self.own_elements = cache(self._own_elements)

    @cached_property
    def proofs(self) -> tuple[dict[int, Verdict], Formula]:
        """One for each site that is not plainly safe, and a formula for all of those that can be proved."""
        prover, cases = Prover(self.model), dict[int, list[Case]]()
        for obligation in self.model.obligations:
            cases.setdefault(obligation.site, []).extend(failures(self.model, obligation))
        verdicts = {site: prover.rule_out(own) for site, own in cases.items()}
        formulas = {site: verdict.formula for site, verdict in verdicts.items() if verdict.formula not in (0, 1)}
        each = joined("and", formulas.values())
        if len(set(formulas.values())) < 2:
            return verdicts, each
        return verdicts, min(
            each, prover.rule_out(case for site in formulas for case in cases[site]).formula or each, key=size
        )

    def proof(self, site: int) -> Verdict:
        return self.proofs[0].get(site, Verdict(1))

    def _apart(self, memory: ir.Memory) -> Verdict:
        return Prover(self.model).rule_out(updates_meeting(self.model, memory))

    def _own_elements(self, first: str, second: str) -> Verdict:
        return Prover(self.model).rule_out(sharing_an_array(self.model, (first, second)))

    @cached_property
    def footprints(self) -> Footprints:
        with deep_recursion():
            return Footprints(self.model, self._buffers)

    @cached_property
    def worth_pinning(self) -> tuple[frozenset[str], ...]:
        """Scalars that make more accesses affine as numbers: first factors, then sizes, then all that bear on them."""
        accesses = [access for access in self.model.accesses if access.memory in self.model.extents]
        forms = (form for access in accesses for form in (*access.indices, *forms_in(*access.guard)))
        unknowns = [variable for variable in reach(forms) if variable.role == Role.UNKNOWN and not variable.is_data]
        inputs = self.model.sources(variable.form for variable in unknowns)
        operands = (form for variable in unknowns if variable.operation for form in variable.operation.operands)
        tiers = reach(filter(is_fixed, operands)), inputs & reach(self.model.symbols), inputs
        names = (frozenset(variable.name for variable in tier if variable.name) for tier in tiers)
        return tuple(filter(None, names))


class Analysis:
    """Without values, an answer is for all launches whose shaping scalars are within ±2^30."""

    def __init__(self, kernel: ir.Kernel, signature: Signature) -> None:
        self._kernel, self._signature = kernel, signature
        self._names = sorted(signature.shaping)
        self._general = _Study(trace(kernel, self._names), signature)
        self.model = self._general.model
        updated = enumerate(updates_in(kernel.body))
        self.may_be_apart = {
            number: memory for number, memory in updated if not updates_follow_data(self.model, memory)
        }
        # The updates of a `reduce` without axes have no site.
        self._totals = [own.name for own in signature.accessors if own.mode == "reduce" and not own.dims]
        self._study_of = lru_cache(_KEPT_MODELS)(self._trace_launches)

    def _trace_launches(self, values: tuple[tuple[str, int], ...]) -> _Study:
        with deep_recursion():
            return _Study(trace(self._kernel, self._names, dict(values)), self._signature)

    def _pinned(self, values: Values, names: Iterable[str]) -> _Study:
        """Of the launches that agree with this one in some scalars."""
        return self._study_of(tuple((name, values[name]) for name in sorted(names)))

    def _is_small(self, values: Values) -> bool:
        return not [name for name in self._names if not -SMALL <= values[name] <= SMALL]

    def _holds(self, claim: Callable[[_Study], Verdict], values: Values | None) -> bool:
        if values is not None and any(
            evaluate(end, values) <= evaluate(begin, values) for begin, end in self._signature.domain
        ):
            return True
        if values is not None and not self._is_small(values):
            return claim(self._pinned(values, self._names)).formula == 1
        verdict = claim(self._general)
        if values is None:
            return verdict.formula == 1
        if evaluate(verdict.formula, values):
            return True
        return bool(verdict.pinned) and claim(self._pinned(values, verdict.pinned)).formula == 1

    def unproved(self, values: Values | None) -> frozenset[int]:
        study = self._general if values is None or self._is_small(values) else self._pinned(values, self._names)
        return frozenset(site for site in study.proofs[0] if not self._holds(methodcaller("proof", site), values))

    def apart(self, values: Values | None) -> frozenset[int]:
        candidates = self.may_be_apart.items()
        return frozenset(number for number, memory in candidates if self._holds(methodcaller("apart", memory), values))

    def own_elements(self, values: Values | None, first: str, second: str) -> bool:
        return self._holds(methodcaller("own_elements", first, second), values)

    def own_elements_condition(self, first: str, second: str) -> Formula:
        return self._general.own_elements(first, second).formula

    @cached_property
    def conditions(self) -> Conditions:
        proofs, all_proofs = self._general.proofs
        apart = {number: self._general.apart(memory) for number, memory in self.may_be_apart.items()}
        sites: dict[Formula, frozenset[int]] = {}
        for site, verdict in proofs.items():
            sites[verdict.formula] = sites.get(verdict.formula, frozenset()) | {site}
        partial = [verdict for verdict in (*proofs.values(), *apart.values()) if verdict.pinned]
        checked, _ = sites.pop(0, frozenset()), sites.pop(1, None)
        return Conditions(
            checked=checked,
            proofs=tuple(sites.items()),
            all_proofs=all_proofs,
            apart=tuple((verdict.formula, number) for number, verdict in apart.items() if verdict.formula != 0),
            overwritten=tuple(self._overwritten()),
            pinned=tuple(sorted({name for verdict in partial for name in verdict.pinned})),
            complete=joined("and", (verdict.formula for verdict in partial)),
        )

    def _overwritten(self) -> Iterator[tuple[Formula, str]]:
        names = {accessor.name for accessor in self._signature.accessors if accessor.mode in ("write", "readwrite")}
        for memory in self.model.extents:
            if memory.name in names and (formula := overwritten(self.model, memory)) != 0:
                yield formula, memory.name

    def _for_footprints(self, values: Values, varying: Collection[str] = ()) -> _Study:
        pinned = frozenset() if self._is_small(values) else frozenset(self._names).difference(varying)
        study = self._pinned(values, pinned) if pinned else self._general
        while study.worth_pinning and (
            more := [own for names in study.worth_pinning if (own := names.difference(varying))]
        ):
            pinned |= more[0]
            study = self._pinned(values, pinned)
        return study

    def footprints(self, values: Values, part: Box, selection: Selection | None) -> dict[Any, Footprint]:
        return self._with_totals(self._for_footprints(values).footprints.of(values, part, selection))

    def touched(self, accessor: str, with_writes: bool, values: Values, part: Box) -> Boxes:
        if accessor in self._totals:
            return ((),)
        return self._for_footprints(values).footprints.touched(accessor, with_writes, values, part)

    def footprints_over(
        self, values: Values, ranges: Ranges, part: Box, selection: Selection | None
    ) -> dict[Any, Footprint]:
        varying = {name: ranges[name] for name in self._names if name in ranges}
        if not all(-SMALL <= low <= high <= SMALL for low, high in varying.values()):
            raise ValueError(f"the ranges {varying} are empty, or not within ±2^30")
        values = {name: varying[name][0] if name in varying else values[name] for name in self._names}
        study = self._for_footprints(values, [name for name, (low, high) in varying.items() if low < high])
        # No launch has a value outside its scalar's type, or work with a negative size.
        ranges = {}
        for name, (least, greatest) in study.model.ranges.items():
            low, high = varying.get(name, (values[name], values[name]))
            ranges[name] = max(low, least), min(high, greatest)
        return self._with_totals(study.footprints.over(ranges, part, selection))

    def reads_around(self, values: Values, varying: Collection[str]) -> Callable[[Values, Box], dict[str, Boxes]]:
        if self._for_footprints(values, varying) is self._for_footprints(values):
            return self._for_footprints(values).footprints.reads_around
        return lambda own, part: self._for_footprints(own).footprints.reads_around(own, part)

    def _with_totals(self, found: dict[Any, Footprint]) -> dict[Any, Footprint]:
        for name in filter(found.__contains__, self._totals):
            found[name] = Footprint(found[name].reads, ((),), found[name].covered, found[name].certain_reads)
        return found
