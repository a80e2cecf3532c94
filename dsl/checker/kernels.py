"""A kernel, for given types and constants."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from krn.dsl import syntax, tree
from krn.dsl.checker import domains, parameters, windows
from krn.dsl.checker.expressions import Expressions
from krn.dsl.checker.inference import Typing, with_inferred_variables
from krn.dsl.checker.scope import Body, Lazy, Scope
from krn.dsl.checker.statements import Statements
from krn.dsl.mistakes import counted, mistake
from krn.dsl.types import Type, Value


def fixed_parameters(node: syntax.Routine) -> list[syntax.Parameter]:
    """Those whose values the code is made for: the `const` ones, and any that size the group."""
    sizes = node.group.arguments if node.group else ()
    in_group = {name.text for size in sizes for name in syntax.names_in(size)}
    return [
        parameter
        for parameter in node.parameters
        if parameter.qualifier == "const" or (parameter.name.text in in_group and not parameter.mode)
    ]


def declare_header(
    checker: Expressions, node: syntax.Routine, file: Scope, types: Mapping[str, Type], constants: Mapping[str, Value]
) -> tuple[tuple[tree.Variable, ...], dict[str, tree.Variable | tree.Accessor]]:
    """Gives the symbols and the parameters."""
    for name in node.generics:
        with checker.body.mistakes:
            checker.scope.declare(name, types[name.text])
    return parameters.declare(checker, node, parameters.free_sizes(node, file), constants)


def check_kernel(
    node: syntax.Routine, file: Scope, types: Mapping[str, Type], constants: Mapping[str, Value]
) -> tree.Kernel:
    return with_inferred_variables(partial(_check_kernel, node, file, types, constants))


def _check_kernel(
    node: syntax.Routine, file: Scope, types: Mapping[str, Type], constants: Mapping[str, Value], typing: Typing
) -> tree.Kernel:
    body = Body("kernel", group_axes=len(node.group.arguments) if node.group else None, typing=typing)
    checker = Expressions(Scope(file), body)
    symbols, declared = declare_header(checker, node, file, types, constants)
    domain = domains.domain(checker, node)
    group = None
    with body.mistakes:
        group = group_of(checker, node)
    if len(domain) == len(node.domain):
        _add_windows(checker, node, declared, [range_.variable for range_ in domain])
    block = Statements(checker).block(node.body)
    body.mistakes.raise_any()
    return tree.Kernel(node.name.span, node.name.text, tuple(declared.values()), symbols, domain, group, block)


def group_of(checker: Expressions, node: syntax.Routine | syntax.Over) -> tuple[int, ...] | None:
    if node.group is None:
        return None
    sizes = node.group.arguments
    if len(sizes) != len(node.domain):
        message = f"the domain has {counted(len(node.domain), 'axis', 'axes')}, but the group has {len(sizes)}"
        raise mistake(message, node.group.span)
    return tuple(checker.constant_integer(size, "a group's size", 1) for size in sizes)


def _add_windows(
    checker: Expressions,
    node: syntax.Routine,
    declared: dict[str, tree.Variable | tree.Accessor],
    domain: list[tree.Variable],
) -> None:
    """A window may load from an accessor that has a window itself, so each is finished when first needed."""

    def finished(accessor: tree.Accessor, clause: syntax.Clause) -> tree.Whole:
        accessor = replace(accessor, window=windows.window(checker, accessor, clause, domain))
        declared[accessor.name] = accessor
        return tree.Whole(accessor.span, accessor)

    pending = []
    for parameter in node.parameters:
        accessor = declared.get(parameter.name.text)
        if parameter.window and isinstance(accessor, tree.Accessor):
            pending.append(Lazy(parameter.name, partial(finished, accessor, parameter.window), is_value=True))
            checker.scope.bindings[accessor.name] = pending[-1]
    for lazy in pending:
        with checker.body.mistakes:
            lazy.get(lazy.name.span)
