"""The derivatives of one kernel, as launches of ordinary kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from functools import cache, cached_property

from krn.compiler import ir
from krn.compiler.gradients.kernels.activity import Activity, Flow
from krn.compiler.gradients.kernels.forward import tangents
from krn.compiler.gradients.kernels.gathers import UnsuitedError, gather
from krn.compiler.gradients.kernels.hoisting import hoisted
from krn.compiler.gradients.kernels.model import Stage, has_floats, moved, storage
from krn.compiler.gradients.kernels.plans import Plan
from krn.compiler.gradients.kernels.primal import Primal
from krn.compiler.gradients.kernels.scatters import scatter
from krn.compiler.gradients.kernels.steps import Steps, finished
from krn.compiler.instance import Instance
from krn.compiler.program.trees import may_change
from krn.compiler.traverse import accesses_in, rewrite
from krn.dsl import tree
from krn.dsl.limits import deep_recursion


class Derivatives:
    """Parameters count by their names. A derivative has its parameter's type and shape, and overlaps no other."""

    def __init__(self, kernel: tree.Kernel, instance: Instance) -> None:
        self._kernel, self._instance = kernel, instance
        self._names = [own.name for own in kernel.parameters]
        self._changed = [own.name for own in kernel.parameters if isinstance(own, tree.Accessor) and may_change(own)]
        self._adjoints, self._tangents = cache(self._adjoint), cache(self._tangent)

    @cached_property
    def _primal(self) -> Primal:
        return Primal(self._kernel, self._instance)

    @cached_property
    def _chain(self) -> _Chain:
        return _Chain(self._primal, self._primal.plan, [self._primal.main])

    @cached_property
    def _hoisted_chain(self) -> _Chain:
        stages = hoisted(plan := self._primal.plan.copy(), self._primal.main)
        return _Chain(self._primal, plan, stages) if len(stages) > 1 else self._chain

    @cached_property
    def depends(self) -> Mapping[str, frozenset[str]]:
        """For each parameter that the kernel may change: those whose old values flow into it, as floats or as bits."""
        found = {name: {name} for name in self._names}
        with deep_recursion():
            for flow in self._chain.flows:
                found |= {
                    name: set().union(*(found.get(own, ()) for own in flow.sources(name))) for name in flow.written
                }
        return {name: frozenset(found[name]) for name in self._changed}

    def adjoint(self, inputs: Set[str], outputs: Set[str], fresh: Set[str] = frozenset()) -> Steps:
        """From the cotangents of the outputs' new contents to those of the inputs' old ones. Raises `CompileError`.

        An input that is only read is added to. One that is also an output is transformed in place. A `fresh` one holds
        anything, which means zero, and is overwritten. So is a changed input that is no output.
        """
        with deep_recursion():
            return self._adjoints(frozenset(inputs), frozenset(outputs), frozenset(fresh))

    def tangent(self, inputs: Set[str], outputs: Set[str]) -> Steps:
        """With the launch itself. An output that is no input counts as zero before it. Raises `CompileError`."""
        with deep_recursion():
            return self._tangents(frozenset(inputs), frozenset(outputs))

    def _adjoint(self, inputs: frozenset[str], outputs: frozenset[str], fresh: frozenset[str]) -> Steps:
        unset = fresh | (inputs & {*self._changed} - outputs)
        plan, names, has_gathered = self._chain.pulled_back(inputs, outputs, unset)
        if not has_gathered and self._hoisted_chain is not self._chain:
            plan, names, _ = self._hoisted_chain.pulled_back(inputs, outputs, unset)
        return finished(self._primal, plan, names)

    def _tangent(self, inputs: frozenset[str], outputs: frozenset[str]) -> Steps:
        """The launch goes first, unless it overwrites what its tangent needs."""
        primal, (plan, names) = self._primal, self._chain.pushed_forward(inputs, outputs)
        steps = finished(primal, plan, names, launch_at=0)
        if not (overwrites := [name for name in self._changed if name in steps.needs]):
            return steps
        # A tangent reports an index outside a buffer as the launch would, and makes no other checks.
        sites, renewed = (
            self._instance.signature.sites,
            {own.place.site for own in accesses_in(self._instance.prepared.body)},
        )
        if all(own in renewed and sites[own].kind == "out-of-bounds" for own in primal.unproved):
            return finished(primal, plan, names, launch_at=len(plan.steps))
        later, plan.steps = plan.steps, []
        copies = {name: plan.copy_of(primal.memories[name]) for name in overwrites}

        def from_copy(load: ir.Statement) -> ir.Block:
            if isinstance(load, ir.Load) and (key := storage(load.place.memory)) in copies:
                return (replace(load, place=moved(load.place, copies[str(key)])),)
            return (load,)

        plan.steps += [
            replace(own, body=rewrite(own.body, from_copy)) if isinstance(own, Stage) else own for own in later
        ]
        return finished(primal, plan, names, launch_at=len(copies))


class _Chain:
    """Differentiates stages one after another. A result comes with the parameter that each derivative belongs to."""

    def __init__(self, primal: Primal, plan: Plan, main: Sequence[Stage]) -> None:
        """The `main` stages stand for the kernel's own, and the last of them has its stores."""
        self._primal, self._plan = primal, plan
        self.flows = [
            Flow(primal, stage, {*plan.temporaries, *(primal.overwritten if stage is main[-1] else ())})
            for stage in (*primal.earlier, *main, *primal.later)
        ]
        self._main = self.flows[len(primal.earlier) + len(main) - 1]

    def _activities(self, inputs: Set[str], outputs: Set[str]) -> list[Activity]:
        varied, useful, found = [set(inputs)], set(outputs), list[Activity]()
        for flow in self.flows:
            varied.append(varied[-1] | {name for name in flow.written if flow.sources(name) & varied[-1]})
        for flow, before in zip(self.flows[::-1], varied[-2::-1], strict=True):
            found.append(activity := flow.activity(before, useful & {*flow.written}))
            useful |= set(filter(activity.uses, before))
        return found[::-1]

    def _started(
        self, names: Set[str], activities: Sequence[Activity]
    ) -> tuple[Plan, dict[str, ir.Memory], dict[str, str]]:
        """With the derivatives of some parameters, and temporaries for those of all else that needs one."""
        plan, known = self._plan.copy(), self._primal.memories | self._plan.temporaries
        found = {
            name: plan.buffer(f"d_{name}", own.element, own.extents) for name, own in known.items() if name in names
        }
        owners = {own.name: name for name, own in found.items()}
        for name in (name for activity in activities for name in activity.tracked if name not in found):
            found[name] = plan.temporary(f"d_{name}", known[name].element, known[name].extents)
        return plan, found, owners

    def pulled_back(self, inputs: Set[str], outputs: Set[str], fresh: Set[str]) -> tuple[Plan, dict[str, str], bool]:
        """Also says whether the kernel's own stage gathers."""
        activities, has_gathered = self._activities(inputs, outputs), True
        plan, cotangents, owners = self._started(inputs | outputs, activities)
        unset = [name for name in cotangents if name in fresh]
        for activity in reversed(activities):
            if any(map(activity.uses, activity.inputs)) or activity.inputs & activity.outputs:
                own = [name for name in unset if activity.uses(name) or name in activity.tracked]
                try:
                    plan = gather(plan, activity, cotangents, own)
                except UnsuitedError:
                    scatter(plan, activity, cotangents, own)
                    has_gathered &= activity.flow is not self._main
                unset = [name for name in unset if name not in own]
        for name in unset:
            plan.fill(cotangents[name])
        return plan, owners, has_gathered

    def pushed_forward(self, inputs: Set[str], outputs: Set[str]) -> tuple[Plan, dict[str, str]]:
        primal, activities = self._primal, self._activities(inputs, outputs)
        plan, memories, owners = self._started(inputs | outputs, activities)
        for name in owners.values():
            if primal.memories[name].space == ir.Space.ARGUMENT:
                memories[name] = replace(memories[name], space=ir.Space.ARGUMENT)
            elif name not in inputs and not (name in primal.overwritten and has_floats(memories[name].element)):
                plan.fill(memories[name])
        scalars = {own: ir.Var(memories[own.name].name, own.type) for own in primal.scalars if own.name in inputs}
        for activity in (own for own in activities if own.tracked):
            plan.steps.append(replace(activity.flow.stage, body=tangents(activity, memories, scalars)))
        return plan, owners
