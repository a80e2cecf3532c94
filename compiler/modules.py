"""The compiler's entry point for a whole source."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from krn.compiler.instance import Instance, shared_instance
from krn.dsl import tree
from krn.dsl.errors import CompileError, Diagnostic
from krn.dsl.limits import MAX_DIAGNOSTICS
from krn.dsl.module import Module

if TYPE_CHECKING:
    from krn.compiler.program.instance import ProgramInstance


def check_module(module: Module) -> dict[str, Instance | ProgramInstance]:
    """Raises `CompileError` for what the type checker cannot see. Returns all that is not generic."""
    instances, mistakes = {}, list[Diagnostic]()
    shared_instances = cache(shared_instance)
    for name, header in module.kernels.items():
        # A generic kernel is wrong if all that are tried of its instances have the same mistake.
        shared: list[Diagnostic] | None = None
        for kernel in module.trials(name):
            try:
                instance = instance_of(kernel, shared_instances)
            except CompileError as error:
                shared = [each for each in error.diagnostics if shared is None or each in shared]
            else:
                shared = []
                if not header.type_parameters and all(each.kind != "const" for each in header.parameters):
                    instances[name] = instance
            if not shared:
                break
        mistakes += shared or []
    if mistakes:
        raise CompileError(list(dict.fromkeys(mistakes))[:MAX_DIAGNOSTICS])
    return instances


def instance_of(
    node: tree.Kernel | tree.Program, of_kernel: Callable[[tree.Kernel], Instance] | None = None
) -> Instance | ProgramInstance:
    """Raises `CompileError`."""
    if isinstance(node, tree.Kernel):
        return (of_kernel or Instance)(node)
    from krn.compiler.program.instance import ProgramInstance

    return ProgramInstance(node, of_kernel)
