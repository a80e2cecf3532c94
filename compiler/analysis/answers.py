"""Answers the runtime's questions by formulas for all launches, or where those fall short from a launch's own model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from operator import methodcaller
from threading import Lock

from krn.compiler import ir
from krn.compiler.analysis.footprints import Footprints
from krn.compiler.analysis.formulas import joined, size
from krn.compiler.analysis.model import Model, Obligation
from krn.compiler.analysis.overwriting import overwritten
from krn.compiler.analysis.proofs import failures
from krn.compiler.analysis.proving import Case, Prover, Verdict
from krn.compiler.analysis.sharing import sharing_an_array, updates_follow_data, updates_meeting
from krn.compiler.analysis.terms import Launch, Role, forms_in, reach
from krn.compiler.analysis.tracing import trace
from krn.compiler.formula import Formula, Values, evaluate
from krn.compiler.passes.updates import updates_in
from krn.compiler.signature import SMALL, Box, Conditions, Footprint, Signature

_KEPT_MODELS = 32


class _Study:
    """A model, and what has been found from it."""

    def __init__(self, model: Model, signature: Signature) -> None:
        self.model, self.prover = model, Prover(model)
        self._buffers = [accessor.name for accessor in signature.accessors if accessor.mode != "push"]
        self.obligations: dict[int, list[Obligation]] = {}
        for obligation in model.obligations:
            self.obligations.setdefault(obligation.site, []).append(obligation)
        self._verdicts: dict[object, Verdict] = {}
        self._lock = Lock()  # the prover counts its steps

    def _verdict(self, key: object, cases: Iterable[Case]) -> Verdict:
        with self._lock:
            if key not in self._verdicts:
                self._verdicts[key] = self.prover.rule_out(cases)
            return self._verdicts[key]

    def proof(self, *sites: int) -> Verdict:
        obligations = (obligation for site in sites for obligation in self.obligations.get(site, ()))
        return self._verdict(sites, (case for obligation in obligations for case in failures(self.model, obligation)))

    def apart(self, memory: ir.Memory) -> Verdict:
        return self._verdict(memory, updates_meeting(self.model, memory))

    def own_elements(self, first: str, second: str) -> Verdict:
        return self._verdict((first, second), sharing_an_array(self.model, (first, second)))

    @cached_property
    def footprints(self) -> Footprints:
        return Footprints(self.model, self._buffers)

    @cached_property
    def can_improve_accesses(self) -> bool:
        accesses = [access for access in self.model.accesses if access.memory in self.model.extents]
        forms = (form for access in accesses for form in (*access.indices, *forms_in(*access.guard)))
        return any(variable.role == Role.UNKNOWN and not variable.is_data for variable in reach(forms))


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
        self._study_of = lru_cache(_KEPT_MODELS)(self._trace_launches)

    def _trace_launches(self, values: tuple[tuple[str, int], ...]) -> _Study:
        return _Study(trace(self._kernel, self._names, dict(values)), self._signature)

    def _pinned(self, values: Values, names: Iterable[str]) -> _Study:
        """Of the launches that agree with this one in some scalars."""
        return self._study_of(tuple((name, values[name]) for name in sorted(names)))

    def _is_small(self, values: Values) -> bool:
        return all(abs(values[name]) <= SMALL for name in self._names)

    def _holds(self, claim: Callable[[_Study], Verdict], values: Values | None) -> bool:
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
        return frozenset(site for site in study.obligations if not self._holds(methodcaller("proof", site), values))

    def apart(self, values: Values | None) -> frozenset[int]:
        candidates = self.may_be_apart.items()
        return frozenset(number for number, memory in candidates if self._holds(methodcaller("apart", memory), values))

    def own_elements(self, values: Values | None, first: str, second: str) -> bool:
        return self._holds(methodcaller("own_elements", first, second), values)

    def own_elements_condition(self, first: str, second: str) -> Formula:
        return self._general.own_elements(first, second).formula

    @cached_property
    def conditions(self) -> Conditions:
        proofs = {site: self._general.proof(site) for site in sorted(self._general.obligations)}
        apart = {number: self._general.apart(memory) for number, memory in self.may_be_apart.items()}
        sites: dict[Formula, frozenset[int]] = {}
        for site, verdict in proofs.items():
            sites[verdict.formula] = sites.get(verdict.formula, frozenset()) | {site}
        partial = [verdict for verdict in (*proofs.values(), *apart.values()) if verdict.pinned]
        checked, _ = sites.pop(0, frozenset()), sites.pop(1, None)
        together = self._general.proof(*sorted(site for own in sites.values() for site in own)).formula
        return Conditions(
            checked=checked,
            proofs=tuple(sites.items()),
            all_proofs=min(joined("and", sites), together or joined("and", sites), key=size),
            apart=tuple((verdict.formula, number) for number, verdict in apart.items() if verdict.formula != 0),
            overwritten=tuple(self._overwritten()),
            pinned=tuple(sorted({name for verdict in partial for name in verdict.pinned})),
            complete=joined("and", (verdict.formula for verdict in partial)),
        )

    def _overwritten(self) -> Iterator[tuple[Formula, str]]:
        names = {accessor.name for accessor in self._signature.accessors if accessor.mode in ("write", "readwrite")}
        prover = Prover(self.model)
        for memory in self.model.extents:
            if memory.name in names and (formula := overwritten(self.model, memory, prover)) != 0:
                yield formula, memory.name

    def footprints(self, values: Values, part: Box, windows: Mapping[str, Box]) -> dict[str, Footprint]:
        is_general = self._is_small(values) and not self._general.can_improve_accesses
        study = self._general if is_general else self._pinned(values, self._names)
        found = study.footprints.of(Launch(values), part, windows)
        for accessor in self._signature.accessors:
            if accessor.mode == "reduce" and not accessor.dims:  # its updates have no site
                found[accessor.name] = replace(found[accessor.name], writes=((),))
        return found
