"""A program whose types and constants are fixed, and the order of the passes that lower it."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, cached_property

from krn.compiler.formula import names_in
from krn.compiler.instance import shared_instance
from krn.compiler.lowering.kernel import lower
from krn.compiler.program import host
from krn.compiler.program.checks import split_checks
from krn.compiler.program.emission import Emitter
from krn.compiler.program.folds import launch_folds
from krn.compiler.program.grouping import group
from krn.compiler.program.inlining import inline
from krn.compiler.program.lifetimes import with_frees, without_dead_fills
from krn.compiler.program.names import Names
from krn.compiler.program.outlining import outline
from krn.compiler.program.placement import Instances, Placement
from krn.compiler.program.resets import merge_resets
from krn.compiler.signature import Signature
from krn.dsl import tree
from krn.dsl.limits import deep_recursion


class ProgramInstance:
    def __init__(self, program: tree.Program, instance_of: Instances | None = None) -> None:
        """Raises `CompileError`. `instance_of` must give one instance for one kernel."""
        instance_of = instance_of or cache(shared_instance)
        with deep_recursion():
            self.signature = _signature_of(program)
            self._emitted = Emitter(*staged(program, instance_of), self.signature, instance_of)
        self.kernels = tuple(self._emitted.kernels)  # by `host.Launch.kernel`

    @cached_property
    def program(self) -> host.Program:
        emitted, accessors = self._emitted, self.signature.accessors
        parameters = frozenset(own.name for own in accessors)
        with deep_recursion():
            checks, body = split_checks(tuple(emitted.out))
            body, overwritten = without_dead_fills(body, self.kernels, parameters)
            body = with_frees(body, parameters | {own.name for own in emitted.temporaries if own.is_cell})
        return host.Program(
            signature=self.signature,
            kernels=tuple(kernel.signature for kernel in self.kernels),
            temporaries=tuple(emitted.temporaries),
            constants=tuple(emitted.constants.values()),
            checks=checks,
            body=body,
            overwritten=overwritten,
            origins=tuple(kernel.origin for kernel in self.kernels),
        )


def staged(program: tree.Program, instance_of: Instances) -> tuple[tree.Program, Names]:
    """The program as launches of kernels, under control flow that the host can follow. It is still a typed tree."""
    body, names = inline(program)
    body = launch_folds(body, names)
    placement = Placement(body, instance_of)
    body = merge_resets(group(body, names, placement), names)
    return replace(program, body=outline(body, names, placement.device)), names


def _signature_of(program: tree.Program) -> Signature:
    _, signature = lower(tree.Kernel(program.span, program.name, program.parameters, program.symbols, (), None, ()))
    dims = (dim for own in signature.accessors if own.mode != "push" for dim in own.dims)
    shaping = names_in(*dims, *signature.symbols)
    return replace(signature, shaping=shaping, sizing=shaping)
