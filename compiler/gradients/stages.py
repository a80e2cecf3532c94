"""What the passes know of one kernel, and its derivatives as small programs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from krn.compiler.formula import Formula
from krn.compiler.gradients.kernels import Derivatives
from krn.compiler.gradients.rules import LinearRule
from krn.compiler.instance import Instance
from krn.compiler.program import trees
from krn.compiler.program.instance import ProgramInstance
from krn.compiler.program.placement import Instances
from krn.dsl import tree
from krn.dsl.checker.launches import cell_for


class Steps(Protocol):
    @property
    def needs(self) -> frozenset[str]: ...

    @property
    def changes(self) -> frozenset[str]: ...

    def block(self, launch: tree.Launch, derivatives: Mapping[str, tree.Region | tree.Expr]) -> tree.Block: ...


class Differentiable(Protocol):
    """See `kernels.Derivatives`."""

    @property
    def depends(self) -> Mapping[str, frozenset[str]]: ...

    def adjoint(self, inputs: frozenset[str], outputs: frozenset[str], fresh: frozenset[str]) -> Steps: ...

    def tangent(self, inputs: frozenset[str], outputs: frozenset[str]) -> Steps: ...


def derivative_of(parameter: str) -> str:
    """Its name in a routine. No source has such a name."""
    return f"{parameter}.d"


def as_program(callee: tree.Kernel | tree.Program) -> tuple[tree.Program, tree.Launch]:
    """One without a body, and the launch that passes its parameters on."""
    parameters = tuple(
        replace(own, window=None, borders=()) if isinstance(own, tree.Accessor) else own for own in callee.parameters
    )
    launch = tree.Launch(
        callee.span, callee, tuple(map(_passed, parameters)), tuple(map(trees.name_of, callee.symbols))
    )
    return tree.Program(callee.span, callee.name, parameters, callee.symbols, ()), launch


def _passed(parameter: tree.Variable | tree.Accessor) -> tree.Expr | tree.Region:
    return trees.name_of(parameter) if isinstance(parameter, tree.Variable) else tree.Region(parameter.span, parameter)


@dataclass(frozen=True)
class _Key:
    is_adjoint: bool
    inputs: frozenset[str]
    outputs: frozenset[str]
    fresh: frozenset[str] = frozenset()


class Stage:
    def __init__(
        self, kernel: tree.Kernel, instance_of: Instances, is_primal: bool, ruled: tree.Program | None
    ) -> None:
        """Its kernel may only stand in for a program that is `ruled`."""
        self.kernel, self._instance_of, self.ruled = kernel, instance_of, ruled
        self.is_primal = is_primal and not ruled  # then its stores can be sliced away
        self.parameters = {own.name: own for own in kernel.parameters}
        self.modes = {own.name: own.mode for own in kernel.parameters if isinstance(own, tree.Accessor)}
        self._routines: dict[_Key, ProgramInstance] = {}

    @property
    def instance(self) -> Instance:
        return self._instance_of(self.kernel)

    @cached_property
    def derivatives(self) -> Differentiable:
        return LinearRule(self.ruled) if self.ruled else Derivatives(self.kernel, self.instance)

    @cached_property
    def overwritten(self) -> frozenset[str]:
        """The accessors whose old contents never matter, bar a fault."""
        if self.ruled:
            return frozenset(name for name, mode in self.modes.items() if mode == "write")
        return frozenset(name for formula, name in self.instance.conditions().overwritten if formula == 1)

    @cached_property
    def is_silent(self) -> Formula:
        """Of a launch's scalars: whether it can neither fault nor print."""
        conditions = self.instance.conditions()
        if conditions.checked or self.instance.signature.prints or self.ruled:
            return 0
        return conditions.all_proofs if conditions.proofs else 1

    @cached_property
    def original(self) -> ProgramInstance:
        """What a stand-in stands for."""
        assert self.ruled
        program, launch = as_program(self.ruled)
        return ProgramInstance(replace(program, body=(launch,)), self._instance_of)

    def adjoint(self, inputs: frozenset[str], outputs: frozenset[str], fresh: frozenset[str]) -> ProgramInstance:
        return self._routine(_Key(True, inputs, outputs, fresh), self.derivatives.adjoint(inputs, outputs, fresh))

    def tangent(self, inputs: frozenset[str], outputs: frozenset[str]) -> ProgramInstance:
        return self._routine(_Key(False, inputs, outputs), self.derivatives.tangent(inputs, outputs))

    def _routine(self, key: _Key, steps: Steps) -> ProgramInstance:
        """It has the kernel's parameters, and the `derivative_of` each input and output."""
        if key not in self._routines:
            program, launch = as_program(self.kernel)
            added: dict[str, tree.Variable | tree.Accessor] = {}
            for own in (own for own in program.parameters if own.name in key.inputs | key.outputs):
                like = cell_for(own) if isinstance(own, tree.Variable) and key.is_adjoint else own
                like = replace(like, mode="readwrite", reduction=None) if isinstance(like, tree.Accessor) else like
                added[own.name] = replace(like, name=derivative_of(own.name))
            body = steps.block(launch, {name: _passed(own) for name, own in added.items()})
            program = replace(program, parameters=(*program.parameters, *added.values()), body=body)
            self._routines[key] = ProgramInstance(program, self._instance_of)
        return self._routines[key]
