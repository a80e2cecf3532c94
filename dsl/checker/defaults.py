"""The defaults of value parameters: constants of the file that declares them."""

from __future__ import annotations

from typing import Any

from krn.dsl import syntax, tree
from krn.dsl.checker import conversions, operators
from krn.dsl.checker.expressions import Expressions
from krn.dsl.checker.scope import Body, Scope
from krn.dsl.checker.untyped import Literal, Operand, Untyped, element_of, is_complex, is_float, settle
from krn.dsl.mistakes import mistake
from krn.dsl.types import C128, F64, I64, U64, Array, Complex, Struct, Type

_HINT = "a default is made of literals and the file's constants"


def default_of(routine: syntax.Routine, file: Scope, parameter: syntax.Parameter) -> Operand:
    """It acts as an argument that is written at the call, so a literal takes the parameter's type there."""
    name, node = parameter.name.text, parameter.default
    assert node is not None
    if parameter.mode or parameter.qualifier == "inout":
        hint = "a call from Python may leave out a `write` or `reduce` argument" if routine.keyword != "fn" else ""
        raise mistake(f"only a value has a default, and `{name}` is not passed by value", node.span, hint)
    scope, error = Scope(file), mistake(f"the default of `{name}` is not a constant", node.span, _HINT)
    sizes = (size for own in routine.parameters for dim in own.type.dims or () for size in syntax.names_in(dim.size))
    own_names = (*routine.generics, *(own.name for own in routine.parameters))
    scope.bindings.update({own.text: error for own in (*own_names, *sizes) if not file.find(own.text)})
    value = Expressions(scope, Body("file")).value(node)
    if not operators.is_constant(value):
        raise error
    return value


def default_value(routine: syntax.Routine, file: Scope, parameter: syntax.Parameter, base: Type | None) -> Any:
    """For a caller outside the language. `base` is None if a type parameter stands for it."""
    value = default_of(routine, file, parameter)
    if base is not None:
        value = conversions.with_element(value, element_of(base))
    elif isinstance(value, Untyped):
        is_huge = isinstance(value, Literal) and not is_float(value) and max(value.items) > I64.highest
        value = settle(value, C128 if is_complex(value) else F64 if is_float(value) else U64 if is_huge else I64)
    assert isinstance(value, tree.Constant)
    return _with_complexes(value.value, value.type)


def _with_complexes(value: Any, type_: Type) -> Any:
    """In place of pairs, as a caller in Python would give them."""
    if isinstance(type_, Complex):
        return complex(*value)
    if isinstance(type_, Array):
        return tuple(_with_complexes(item, type_.indexed(1)) for item in value)
    if isinstance(type_, Struct):
        return tuple(_with_complexes(item, field) for item, (_, field) in zip(value, type_.fields, strict=True))
    return value
