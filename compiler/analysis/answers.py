"""Answers the runtime's questions from the model of all launches, or where that is not enough from the launch's own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache

from krn.compiler import ir
from krn.compiler.analysis.footprints import Footprints
from krn.compiler.analysis.model import Model
from krn.compiler.analysis.proofs import Proof
from krn.compiler.analysis.sharing import keep_to_own_elements, updates_keep_apart
from krn.compiler.analysis.terms import Launch, Role, forms_in, reach
from krn.compiler.analysis.tracing import trace
from krn.compiler.formula import Values
from krn.compiler.signature import SMALL, Box, Footprint, Signature

_KEPT_MODELS = 32


class _Study:
    """A model, and what has been prepared from it."""

    def __init__(self, model: Model, signature: Signature) -> None:
        self.model = model
        self._buffers = [accessor.name for accessor in signature.accessors if accessor.mode != "push"]

    @cached_property
    def proofs(self) -> list[Proof]:
        return [Proof(self.model, obligation) for obligation in self.model.obligations]

    @cached_property
    def footprints(self) -> Footprints:
        return Footprints(self.model, self._buffers)

    @cached_property
    def can_improve_accesses(self) -> bool:
        accesses = [access for access in self.model.accesses if access.memory in self.model.extents]
        forms = (form for access in accesses for form in (*access.indices, *forms_in(*access.guard)))
        return any(variable.role == Role.UNKNOWN and not variable.is_data for variable in reach(forms))


class Analysis:
    def __init__(self, kernel: ir.Kernel, signature: Signature) -> None:
        self._kernel, self._signature = kernel, signature
        self._names = sorted(signature.shaping)
        self._general = _Study(trace(kernel, self._names), signature)
        self.model = self._general.model
        self._study_of = lru_cache(_KEPT_MODELS)(self._trace_launch)

    def _trace_launch(self, *numbers: int) -> _Study:
        return _Study(trace(self._kernel, self._names, dict(zip(self._names, numbers, strict=True))), self._signature)

    def _study(self, values: Values, wants_own: bool) -> _Study:
        numbers = [values[name] for name in self._names]
        is_small = all(abs(number) <= SMALL for number in numbers)
        return self._general if is_small and not wants_own else self._study_of(*numbers)

    def failed_proofs(self, values: Values | None) -> list[Proof]:
        """Without values: for all launches whose shaping scalars are within ±2^30."""
        if values is None:
            return [proof for proof in self._general.proofs if not proof.holds_always]
        study, launch = self._study(values, wants_own=False), Launch(values)
        failed = [proof for proof in study.proofs if not proof.holds_in(launch)]
        if study is self._general and any(proof.can_improve for proof in failed):
            sites, own = {proof.site for proof in failed}, self._study(values, wants_own=True)
            return [proof for proof in own.proofs if proof.site in sites and not proof.holds_in(launch)]
        return failed

    def footprints(self, values: Values, part: Box, windows: Mapping[str, Box]) -> dict[str, Footprint]:
        study = self._study(values, self._general.can_improve_accesses)
        found = study.footprints.of(Launch(values), part, windows)
        for accessor in self._signature.accessors:
            if accessor.mode == "reduce" and not accessor.dims:  # its updates have no site
                found[accessor.name] = replace(found[accessor.name], writes=((),))
        return found

    def updates_keep_apart(self, values: Values | None, memory: ir.Memory) -> bool:
        if values is None:
            return updates_keep_apart(self.model, memory, None)
        study = self._study(values, wants_own=False)
        if updates_keep_apart(study.model, memory, None):
            return True
        return updates_keep_apart(self._study(values, wants_own=True).model, memory, Launch(values))

    def own_elements(self, values: Values | None, first: str, second: str) -> bool:
        if values is None:
            return keep_to_own_elements(self._general.model, (first, second), None)
        study = self._study(values, self._general.can_improve_accesses)
        return keep_to_own_elements(study.model, (first, second), Launch(values))
