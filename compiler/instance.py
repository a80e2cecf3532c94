"""A kernel whose types and constants are fixed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property
from math import nan
from typing import Any

from krn.compiler import arguments, companions, ir, pipeline
from krn.compiler.analysis.answers import Analysis
from krn.compiler.analysis.mistakes import certain_faults, certain_races, missed_barriers, unprotected_updates
from krn.compiler.analysis.proofs import is_affine, is_on_data
from krn.compiler.analysis.shaping import shaping_scalars, sizing_scalars
from krn.compiler.arguments import Arguments
from krn.compiler.boxes import Boxes
from krn.compiler.checks.full import full_sites
from krn.compiler.formula import Formula, Ranges, Values, evaluate
from krn.compiler.inspection.levels import Levels, irregular_axes
from krn.compiler.inspection.recording import inspector
from krn.compiler.lowering.kernel import formula_of, lower
from krn.compiler.nest.normal_form import FoldOrder, ordered
from krn.compiler.nest.reduce_stages import writers_of
from krn.compiler.passes.updates import only_operators, reducing_atomics, updates_in
from krn.compiler.reductions.methods import choose_methods, described
from krn.compiler.signature import (
    AccessorParameter,
    Box,
    Conditions,
    Footprint,
    Indirection,
    Selection,
    Signature,
    Site,
    ValueParameter,
    Variant,
)
from krn.compiler.traverse import accesses_in
from krn.dsl import tree
from krn.dsl.arithmetic import identity
from krn.dsl.errors import CompileError
from krn.dsl.limits import deep_recursion
from krn.dsl.types import Complex, Scalar

_MAX_IMPORTED = 64
_IMPORTED: dict[str, Instance] = {}  # the last used come last


def _as_reduction(parameter: ValueParameter | AccessorParameter, op: str) -> ValueParameter | AccessorParameter:
    """Lets ranks update copies of their own. What none of them updates keeps its bits, be it -0.0 or NaN."""
    if not isinstance(parameter, AccessorParameter) or not isinstance(element := parameter.element, Scalar | Complex):
        return parameter
    if isinstance(element, Complex):
        return replace(parameter, reduce_op=op, identity=(-0.0, -0.0))
    neutral = {"add": -0.0, "min": nan, "max": nan}.get(op, 1.0) if element.is_float else identity(op, element)
    return replace(parameter, reduce_op=op, identity=neutral)


def _stacks(signature: Signature) -> list[str]:
    return [accessor.name for accessor in signature.accessors if accessor.mode == "push"]


def shared_instance(kernel: tree.Kernel) -> Instance:
    """An imported kernel is analysed once, for all programs that launch it."""
    if not kernel.origin:
        return Instance(kernel)
    _IMPORTED[kernel.origin] = instance = _IMPORTED.pop(kernel.origin, None) or Instance(kernel)
    if len(_IMPORTED) > _MAX_IMPORTED:
        del _IMPORTED[next(iter(_IMPORTED))]
    return instance


class Instance:
    """`values` has a launch's shape symbols and shaping integers. None stands for all where those are within ±2^30."""

    origin = ""

    def __init__(self, kernel: tree.Kernel) -> None:
        """Raises `CompileError`."""
        self.tree, self.origin = kernel, kernel.origin
        with deep_recursion():
            lowered, signature = lower(kernel)
            self._analyse(pipeline.prepare(lowered), signature, trusts_locals=kernel.is_standard)
            stacks = _stacks(signature)
            mistakes = [
                *missed_barriers(lowered),
                *certain_faults(self._analysis.model, signature.sites),
                *certain_races(self.prepared, self._analysis.model, signature.sites, stacks),
            ]
            mistakes = mistakes or list(unprotected_updates(self._analysis.model, signature.sites))
        if mistakes:
            raise CompileError(sorted(dict.fromkeys(mistakes), key=lambda each: (each.line, each.column)))

    @classmethod
    def of_prepared(cls, kernel: ir.Kernel, signature: Signature) -> Instance:
        """For code that the compiler has made. It has no windows from data, and no `reduce` with a function."""
        instance = cls.__new__(cls)
        with deep_recursion():
            instance._analyse(kernel, signature)
        return instance

    def _analyse(self, kernel: ir.Kernel, signature: Signature, trusts_locals: bool = False) -> None:
        self.prepared, self._own_sites = kernel, signature.sites
        self._full_sites = full_sites(kernel, signature.sites, _stacks(signature), trusts_locals)
        self.methods = choose_methods(kernel)
        signature = described(signature, self.methods)
        shaping = shaping_scalars(kernel, signature)
        self.signature: Signature = replace(signature, sites=tuple(self._full_sites.sites), shaping=shaping)
        self._analysis = Analysis(kernel, self.signature)
        self.signature = replace(self.signature, sizing=sizing_scalars(self._analysis.model, self.signature))
        self._note_updates()

    def _note_updates(self) -> None:
        scattered = set(updates_in(self.prepared.body)) - set(self._analysis.may_be_apart.values())
        operators = {memory.name: op for memory, op in only_operators(self.prepared).items() if memory in scattered}
        operators |= {memory.name: op for memory, op in reducing_atomics(self.prepared).items()}
        parameters = tuple(
            _as_reduction(each, operators[each.name]) if each.name in operators else each
            for each in self.signature.parameters
        )
        self.signature = replace(self.signature, parameters=parameters, may_be_apart=bool(self._analysis.may_be_apart))

    def conditions(self) -> Conditions:
        with deep_recursion():
            return self._analysis.conditions

    def apart(self, values: Values | None) -> frozenset[int]:
        """The memories in which no two work-items update one element, where the indices alone do not show it."""
        with deep_recursion():
            return self._analysis.apart(values)

    def unproved(self, values: Values | None) -> frozenset[int]:
        """The sites that need a check."""
        with deep_recursion():
            return self._analysis.unproved(values)

    def footprints(self, values: Values, part: Box, selection: Selection | None = None) -> dict[Any, Footprint]:
        """Without a selection, by the accessors' names."""
        return self._analysis.footprints(values, part, selection)

    def touched(self, accessor: str, with_writes: bool, values: Values, part: Box) -> Boxes:
        """One accessor's reads, or also its writes, as boxes that do not overlap."""
        return self._analysis.touched(accessor, with_writes, values, part)

    def footprints_over(
        self, values: Values, ranges: Ranges, part: Box, selection: Selection | None = None
    ) -> dict[Any, Footprint]:
        """For all launches with some scalars in `ranges`, within ±2^30, and the others as in `values`.

        The reads and writes hold those of each launch's work-items in `part`. Each launch covers all that is covered.
        """
        return self._analysis.footprints_over(values, ranges, part, selection)

    def reads_around(self, values: Values, varying: Collection[str]) -> Callable[[Values, Box], dict[str, Boxes]]:
        """A quick function from such a launch's values and a part, to boxes around each accessor's reads."""
        return self._analysis.reads_around(values, varying)

    def own_elements(self, values: Values | None, first: str, second: str) -> bool:
        """Whether one array may be passed for both accessors."""
        with deep_recursion():
            return self._analysis.own_elements(values, first, second)

    def own_elements_condition(self, first: str, second: str) -> Formula:
        """Implies `own_elements`, for the launches that `Conditions` speaks of. Where it fails, ask that."""
        with deep_recursion():
            return self._analysis.own_elements_condition(first, second)

    def explain(self, values: Values | None) -> list[tuple[Site, bool, str]]:
        """Each requirement in the source, whether it is proved, and why."""
        verdicts: dict[tuple[object, ...], tuple[Site, bool, str]] = {}
        for site, is_proved, reason in self._verdicts(values):
            key = site.span, site.kind, site.name  # a function's sites come once for each call
            if key not in verdicts or (verdicts[key][1] and not is_proved):
                verdicts[key] = site, is_proved, reason
        return list(verdicts.values())

    def _verdicts(self, values: Values | None) -> Iterator[tuple[Site, bool, str]]:
        in_general, failed = self.unproved(None), self.unproved(values)
        obligations = {obligation.site: obligation for obligation in self._analysis.model.obligations}
        for number, site in enumerate(self._own_sites):
            if number not in failed:
                yield site, True, "holds for these sizes" if number in in_general else "holds for all sizes"
            elif (obligation := obligations.get(number)) and is_on_data(obligation):
                yield site, False, "depends on data, or on a value that the analysis does not follow"
            elif not obligation or is_affine(obligation):
                yield site, False, f"can fail for {'some' if values is None else 'these'} sizes"
            else:
                yield site, False, "is not affine, or its guard is not"

    def trusted_sites(self) -> frozenset[int]:
        """A standard kernel's indices into local arrays: no size of a buffer bears on them."""
        places = (own.place for own in accesses_in(self.prepared.body) if self._full_sites.trusts_locals)
        return frozenset(own.site for own in places if own.site is not None and own.memory.space != ir.Space.BUFFER)

    def access_sites(self) -> dict[str, frozenset[int]]:
        """For each accessor, the sites that a `Selection` can name."""
        sites: dict[str, set[int]] = {}
        for access in self._analysis.model.accesses:
            if access.memory.space == ir.Space.BUFFER:
                sites.setdefault(access.memory.name, set()).add(access.site)
        return {name: frozenset(own) for name, own in sites.items()}

    def indirections(self) -> dict[str, Indirection]:
        with deep_recursion():
            return self._levels.indirections() if irregular_axes(self._analysis.model, self.signature) else {}

    @cached_property
    def _levels(self) -> Levels:
        kernel = self.prepared
        if any(accessor.window_inputs for accessor in self.signature.accessors):
            kernel = pipeline.prepare(lower(self.tree, touches_windows=True)[0])
        return Levels(kernel, self.signature, self._analysis.model, self.methods)

    def inspector(self, level: int, axes: tuple[tuple[str, int], ...]) -> Instance:
        """For some accessors, each with the number of axes that number its rows."""
        with deep_recursion():
            body = self._levels.body_of(level, dict(axes))
            signature = replace(self.signature, sites=self._own_sites)
            return Instance.of_prepared(*inspector(self._levels.kernel, signature, body, dict(axes)))

    def merger(self, accessor: str) -> Instance:
        return Instance(companions.merger(self.tree, self._accessor(accessor)))

    def _accessor(self, name: str) -> tree.Accessor:
        return next(each for each in self.tree.parameters if isinstance(each, tree.Accessor) and each.name == name)

    def build(self, variant: Variant) -> tuple[ir.Kernel, Arguments]:
        with deep_recursion():
            methods = self.methods.aliased() if variant.aliased else self.methods
            return pipeline.specialize(self.prepared, self.signature, self._full_sites, methods, variant)

    def slots(self, accessor: str, values: Values, part: Box, fold_order: FoldOrder) -> list[int]:
        """How many runs a part has in each of the folds of a float `reduce`, if its axis is cut."""
        given = dict(values)
        for axis, (begin, end) in enumerate(part):
            given |= {arguments.part_begin(axis): begin, arguments.part_end(axis): end}
        with deep_recursion():
            writers = writers_of(ordered(self.methods.stages, fold_order))
            stages = next(stages for memory, stages in writers.items() if memory.name == accessor)
            return [evaluate(formula_of(stage.slots), given) for stage in stages]
