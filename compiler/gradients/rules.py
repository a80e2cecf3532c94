"""Standard programs that are differentiated by a rule, since their kernels use barriers.

Such a program is linear in its float accessors, overwrites each `write` one whole, and has no float values. Its tangent
is itself, and its adjoint is its sibling `NAME_adjoint`, in which `read` and `write` trade places. Nothing is saved.
A kernel without a body stands in for it until the derivative is written.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

from krn.compiler.gradients.request import has_floats
from krn.compiler.program import trees
from krn.dsl import tree
from krn.dsl.checker.conversions import cast_node
from krn.dsl.traverse import Part, rewrite
from krn.dsl.types import I64

Rules = dict[tree.Kernel, tree.Program]  # by their stand-ins


def with_stand_ins(program: tree.Program) -> tuple[tree.Program, Rules]:
    rules: Rules = {}

    @cache
    def changed(callee: tree.Program) -> tree.Kernel | tree.Program:
        if callee.adjoint is None:
            return replace(callee, body=rewrite(callee.body, change))
        rules[kernel := _stand_in(callee)] = callee
        return kernel

    def change(part: Part) -> Part | None:
        if isinstance(part, tree.Launch) and isinstance(part.callee, tree.Program):
            return replace(part, callee=changed(part.callee))
        return part if isinstance(part, tree.Expr | tree.Over) else None

    return replace(program, body=rewrite(program.body, change)), rules


def _stand_in(program: tree.Program) -> tree.Kernel:
    """Its empty domain names all of its values, so that the host has those."""
    span, zero = program.span, trees.number(0, program.span)
    end: tree.Expr = zero
    for value in (own for own in program.parameters if isinstance(own, tree.Variable)):
        end = tree.Builtin(span, I64, "min", (end, cast_node(trees.name_of(value), I64)))
    parameters = (replace(own, borders=()) if isinstance(own, tree.Accessor) else own for own in program.parameters)
    domain = (tree.Range(tree.Variable(span, "nothing.here", I64), zero, end),)
    return tree.Kernel(span, program.name, tuple(parameters), program.symbols, domain, None, ())


class LinearRule:
    """Has the interface of `kernels.Derivatives`."""

    def __init__(self, program: tree.Program) -> None:
        self._program = program
        accessors = [own for own in program.parameters if isinstance(own, tree.Accessor)]
        modes = {own.name: own.mode for own in accessors if has_floats(own.element)}
        self._integers = frozenset(own.name for own in accessors if own.name not in modes)
        self._changed = frozenset(name for name, mode in modes.items() if mode != "read")
        self.depends = dict.fromkeys(sorted(self._changed), frozenset(name for name in modes if modes[name] != "write"))

    def adjoint(self, inputs: frozenset[str], outputs: frozenset[str], fresh: frozenset[str]) -> _Steps:
        assert self._program.adjoint is not None
        callee = self._program.adjoint()
        assert isinstance(callee, tree.Program)
        return _Steps(callee, outputs, inputs, inputs - outputs - fresh - self._changed, self._integers, inputs)

    def tangent(self, inputs: frozenset[str], outputs: frozenset[str]) -> _Steps:
        return _Steps(self._program, inputs, outputs, frozenset(), self._integers, outputs, has_primal=True)


@dataclass(frozen=True)
class _Steps:
    """One launch of a linear program on derivatives."""

    callee: tree.Program
    given: frozenset[str]  # the accessors whose derivatives it starts from; the others are zero
    wanted: frozenset[str]
    added: frozenset[str]  # those of the wanted that accumulate
    needs: frozenset[str]
    changes: frozenset[str]
    has_primal: bool = False

    def block(self, launch: tree.Launch, derivatives: Mapping[str, tree.Region | tree.Expr]) -> tree.Block:
        before, after, arguments = list[tree.Statement](), list[tree.Statement](), list(launch.arguments)
        for at, (parameter, argument) in enumerate(zip(self.callee.parameters, launch.arguments, strict=True)):
            if not isinstance(parameter, tree.Accessor) or (name := parameter.name) in self.needs:
                continue
            like, own = _accessor(argument), _accessor(derivatives[name]) if name in derivatives else None
            is_given, is_wanted = name in self.given, name in self.wanted
            if own and (is_given if parameter.mode == "read" else is_wanted and name not in self.added):
                used = own
                before += _each(own, None) if parameter.mode == "readwrite" and not is_given else ()
            else:
                before.append(tree.Buffer(launch.span, used := replace(like, mode="readwrite")))
                before += _each(used, own) if own and is_given else ()
                after += _each(own, used, "add") if own and name in self.added else ()
            after += _each(own, None) if own and is_wanted and parameter.mode == "read" else ()
            arguments[at] = tree.Region(launch.span, used)
        call = replace(launch, callee=self.callee, arguments=tuple(arguments))
        return *before, call, *after, *[launch] * self.has_primal


def _accessor(argument: tree.Region | tree.Expr) -> tree.Accessor:
    assert isinstance(argument, tree.Region) and isinstance(argument.base, tree.Accessor)
    return argument.base


def _each(target: tree.Accessor, source: tree.Accessor | None, op: str | None = None) -> Iterator[tree.Statement]:
    """Assigns to each element that of the source, or zero."""
    span, element, zero = target.span, target.element, trees.number(0, target.span)
    domain = tuple(
        tree.Range(tree.Variable(span, f"i{at}", I64), zero, dim) for at, dim in enumerate(target.dims) if dim
    )
    indices = tuple(trees.name_of(axis.variable) for axis in domain)
    value = (
        tree.Element(span, element, source, indices) if source else tree.Constant(span, element, trees.zero_of(element))
    )
    store = tree.Assign(span, tree.Element(span, element, target, indices), value, op)
    yield tree.Over(span, target.name, domain, None, (store,)) if domain else store
