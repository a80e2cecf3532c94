"""The derivatives of one kernel, as launches of ordinary kernels."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Set
from dataclasses import replace
from functools import cache, cached_property

from krn.compiler import ir
from krn.compiler.gradients.kernels.activity import Activity, Flow
from krn.compiler.gradients.kernels.forward import tangents
from krn.compiler.gradients.kernels.gathers import UnsuitedError, gather
from krn.compiler.gradients.kernels.model import Stage, has_floats, moved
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
    def _flows(self) -> list[Flow]:
        return [Flow(self._primal, stage) for stage in self._primal.stages]

    @cached_property
    def depends(self) -> Mapping[str, frozenset[str]]:
        """For each parameter that the kernel may change: those whose old values flow into it, as floats or as bits."""
        found = {name: {name} for name in self._names}
        with deep_recursion():
            for flow in self._flows:
                found |= {
                    name: {own for source in flow.sources(name) for own in found.get(source, ())}
                    for name in flow.written
                }
        return {name: frozenset(found[name]) for name in self._changed}

    def _may_fail_otherwise(self) -> bool:
        """A derivative reports an index outside a buffer as the launch would, and makes no other checks."""
        sites, accesses = self._instance.signature.sites, accesses_in(self._instance.prepared.body)
        renewed = {own.place.site for own in accesses}
        return any(own not in renewed or sites[own].kind != "out-of-bounds" for own in self._primal.unproved)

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

    def _activities(self, inputs: Set[str], outputs: Set[str]) -> list[Activity]:
        """For each stage."""
        varied, useful, found = [set(inputs)], set(outputs), list[Activity]()
        for flow in self._flows:
            varied.append(varied[-1] | {name for name in flow.written if flow.sources(name) & varied[-1]})
        for flow, before in zip(self._flows[::-1], varied[-2::-1], strict=True):
            found.append(activity := flow.activity(before, useful & {*flow.written}))
            useful |= set(filter(activity.uses, before))
        return found[::-1]

    def _memories(self, plan: Plan, names: Set[str], activities: Collection[Activity]) -> dict[str, ir.Memory]:
        """The derivatives of some parameters, and temporaries for those of all else that needs one."""
        known = self._primal.memories | self._primal.plan.temporaries
        found = {
            name: plan.buffer(f"d_{name}", known[name].element, known[name].extents)
            for name in self._names
            if name in names
        }
        for name in (name for activity in activities for name in activity.tracked if name not in found):
            found[name] = plan.temporary(f"d_{name}", known[name].element, known[name].extents)
        return found

    def _adjoint(self, inputs: frozenset[str], outputs: frozenset[str], fresh: frozenset[str]) -> Steps:
        plan, activities = self._primal.plan.copy(), self._activities(inputs, outputs)
        cotangents = self._memories(plan, inputs | outputs, activities)
        unset = [
            name for name in self._names if name in inputs and (name in fresh or name in {*self._changed} - outputs)
        ]
        for activity in reversed(activities):
            if any(map(activity.uses, activity.inputs)) or activity.inputs & activity.outputs:
                own = [name for name in unset if activity.uses(name) or name in activity.tracked]
                try:
                    plan = gather(plan, activity, cotangents, own)
                except UnsuitedError:
                    scatter(plan, activity, cotangents, own)
                unset = [name for name in unset if name not in own]
        for name in unset:
            plan.fill(cotangents[name])
        return finished(
            self._primal, plan, {cotangents[name].name: name for name in self._names if name in inputs | outputs}
        )

    def _tangent(self, inputs: frozenset[str], outputs: frozenset[str]) -> Steps:
        primal, plan, activities = self._primal, self._primal.plan.copy(), self._activities(inputs, outputs)
        memories = self._memories(plan, inputs | outputs, activities)
        for name in (name for name in inputs if primal.memories[name].space == ir.Space.ARGUMENT):
            memories[name] = replace(memories[name], space=ir.Space.ARGUMENT)
        scalars = {own: ir.Var(memories[own.name].name, own.type) for own in primal.scalars if own.name in inputs}
        for name in self._names:
            if name in outputs - inputs and not (
                name in primal.overwritten and has_floats(primal.memories[name].element)
            ):
                plan.fill(memories[name])
        for activity in activities:
            if activity.tracked:
                plan.steps.append(replace(activity.flow.stage, body=tangents(activity, memories, scalars)))
        names = {memories[name].name: name for name in self._names if name in inputs | outputs}
        steps = finished(primal, plan, names, launch_at=0)
        if not (overwrites := [name for name in self._changed if name in steps.needs]):
            return steps
        if not self._may_fail_otherwise():
            return finished(primal, plan, names, launch_at=len(plan.steps))
        # The launch goes first, so that the fault is its own.
        later, plan.steps = plan.steps, []
        copies = {name: plan.copy_of(primal.memories[name]) for name in overwrites}

        def from_copy(load: ir.Statement) -> ir.Block:
            if (
                isinstance(load, ir.Load)
                and load.place.memory.space == ir.Space.BUFFER
                and load.place.memory.name in copies
            ):
                return (replace(load, place=moved(load.place, copies[load.place.memory.name])),)
            return (load,)

        plan.steps += [
            replace(own, body=rewrite(own.body, from_copy)) if isinstance(own, Stage) else own for own in later
        ]
        return finished(primal, plan, names, launch_at=len(copies))
