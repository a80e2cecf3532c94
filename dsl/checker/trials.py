"""Finding the mistakes of generic code that no choice of types and constants would mend."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from krn.dsl import arithmetic, syntax
from krn.dsl.checker.expressions import Expressions
from krn.dsl.checker.scope import Body, Scope
from krn.dsl.errors import CompileError, Diagnostic
from krn.dsl.tree import Constant
from krn.dsl.types import BOOL, C64, F32, F64, I32, I64, U8, U32, Array, Struct, Type, Value, stored_as

Result = TypeVar("Result")
_GUESSES = ((F32, 4), (I32, 3), (F64, 16), (U32, 1), (I64, 2), (U8, 64), (F32, 3), (I32, 1 << 20), (C64, 4))


def _filled(type_: Type, number: int) -> Value:
    if isinstance(type_, Array):
        return (_filled(type_.indexed(1), number),) * type_.shape[0]
    if isinstance(type_, Struct):
        return tuple(_filled(field, number) for _, field in type_.fields)
    return arithmetic.convert(number % 2 if type_ == BOOL else number, stored_as(type_))


def trials(
    node: syntax.Routine,
    file: Scope,
    fixed: Sequence[syntax.Parameter],
    sizes: Sequence[syntax.Name],
    check: Callable[[Mapping[str, Type], Mapping[str, Value]], Result],
) -> Iterator[Result]:
    """The instances that are well typed, among a few. If none is, this raises what all of them agree on.

    A message that depends on a type or on a constant names it, so that trials do not agree on it.
    """
    is_generic = node.generics or fixed or sizes
    shared: list[Diagnostic] | None = None
    for type_, number in _GUESSES if is_generic else _GUESSES[:1]:
        types = {name.text: type_ for name in node.generics}
        try:
            constants = _constants(file, types, {name.text: number for name in sizes}, fixed, number)
            result = check(types, constants)
        except CompileError as error:
            if not is_generic:
                raise
            found = {(diagnostic.message, diagnostic.span) for diagnostic in error.diagnostics}
            candidates = error.diagnostics if shared is None else shared
            shared = [replace(each, note="") for each in candidates if (each.message, each.span) in found]
        else:
            shared = []
            yield result
    if shared:
        raise CompileError(shared)


def _constants(
    file: Scope, types: Mapping[str, Type], sizes: dict[str, int], fixed: Sequence[syntax.Parameter], number: int
) -> dict[str, Value]:
    checker = Expressions(Scope(file), Body("file"))
    checker.scope.bindings.update(types)
    constants: dict[str, Value] = dict(sizes)
    for parameter in sorted(fixed, key=lambda parameter: parameter.type.dims is not None):
        checker.scope.bindings.update({name: Constant(parameter.span, I64, size) for name, size in sizes.items()})
        type_ = checker.type(parameter.type)
        constants[parameter.name.text] = value = _filled(type_, number)
        checker.scope.bindings[parameter.name.text] = Constant(parameter.span, type_, value)
    return constants
