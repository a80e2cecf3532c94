"""The parameters of kernels and functions: values, shape symbols and accessors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast, get_args

from krn.dsl import arithmetic, syntax, tree
from krn.dsl.checker import access, conversions, operators
from krn.dsl.checker.defaults import default_of
from krn.dsl.checker.expressions import NEEDS_A_MODE, Expressions
from krn.dsl.checker.scope import Binding, Callee, Lazy, Scope
from krn.dsl.checker.untyped import Operand, element_of, shape_of_type
from krn.dsl.layout import pack
from krn.dsl.limits import MAX_AXES
from krn.dsl.mistakes import counted, did_you_mean, each, mistake
from krn.dsl.tokens import RESERVED
from krn.dsl.types import I64, Array, Border, Complex, Filled, Id, Mode, Scalar, Type, Value

_REDUCE_OPS = ("+", "*", "&", "|", "^", "min", "max")
_REDUCE_HINT = "write `reduce(+)`, with one of + * & | ^ min max, or `reduce(f, identity)`"
_BORDERS_ELSEWHERE = {
    **dict.fromkeys(("periodic", "circular", "repeat", "cyclic"), "did you mean `wrap`?"),
    **dict.fromkeys(("edge", "nearest", "replicate"), "did you mean `clamp`?"),
    **dict.fromkeys(("constant", "value"), "did you mean `fill(...)`?"),
    "reflect": "did you mean `mirror`? It does not repeat the edge",
}


def _is_value(binding: Binding | None) -> bool:
    return binding.is_value if isinstance(binding, Lazy) else isinstance(binding, Operand)


def free_sizes(routine: syntax.Routine, file: Scope, accessors: bool = True) -> list[syntax.Name]:
    """The names in the dimensions of accessors, or else of fixed arrays, that are no constant or parameter.

    A kernel that has none takes those in its domain. In any other, a new name there is likely a slip.
    """
    declared = (*routine.generics, *(each.name for each in routine.parameters), *(a.name for a in routine.domain))
    taken = {name.text for name in declared} | RESERVED

    def new_names(sizes: Iterable[syntax.Expr]) -> list[syntax.Name]:
        found: dict[str, syntax.Name] = {}
        for name in (name for size in sizes for name in syntax.names_in(size)):
            if name.text not in taken and not _is_value(file.bindings.get(name.text)):
                found.setdefault(name.text, name)
        return list(found.values())

    types = [parameter.type for parameter in routine.parameters if bool(parameter.mode) == accessors]
    in_dimensions = new_names(dim.size for type_ in types for dim in type_.dims or ())
    return in_dimensions or new_names(bound for axis in routine.domain for bound in (axis.begin, axis.end))


def matched(routine: syntax.Routine, call: syntax.Call, symbols: Sequence[syntax.Name] = ()) -> dict[str, syntax.Expr]:
    """A call's arguments by name, in the order written. Only parameters with a default may be missing."""
    callee, names, written = call.callee.span.text, [own.name.text for own in routine.parameters], {}
    known = names + [symbol.text for symbol in symbols]
    required = [own.name.text for own in routine.parameters if not own.default]
    takes = f"`{callee}` takes {'up to ' * (required != names)}{counted(len(names), 'argument')}"
    for position, argument in enumerate(call.arguments):
        if isinstance(argument, syntax.Named):
            name, value = argument.name.text, argument.value
            if name not in known:
                hint = did_you_mean(name, known, f"it has {', '.join(known) or 'none'}")
                raise mistake(f"`{callee}` has no parameter `{name}`", argument.name.span, hint)
        elif position < len(names):
            name, value = names[position], argument
        else:
            raise mistake(f"{takes}, but is given {len(call.arguments)}", argument.span)
        if name in written:
            raise mistake(f"the argument `{name}` is given twice", argument.span)
        written[name] = value
    if missing := [own for own in routine.parameters if own.name.text in required and own.name.text not in written]:
        listed, hint = ", ".join(f"`{own.name.text}`" for own in missing), ""
        if required != names[: len(required)]:
            hint = f"after a default that is left out, give them by name: `{missing[0].name.text} = ...`"
        elif routine.keyword != "fn" and any(own.mode for own in missing):
            hint = "in a program, a launch is given its outputs too; declare a `buffer` or a `var` for each"
        raise mistake(f"{takes}, but is given {len(call.arguments)}: it also needs {listed}", call.span, hint)
    return written


def declare(
    checker: Expressions, routine: syntax.Routine, symbols: Sequence[syntax.Name], constants: Mapping[str, Value]
) -> tuple[tuple[tree.Variable, ...], dict[str, tree.Variable | tree.Accessor]]:
    """Declare the symbols and the parameters, each kind after those that it may use. Windows are left out."""
    scope, body = checker.scope, checker.body
    declared: dict[str, tree.Variable | tree.Accessor] = {}
    variables = tuple(tree.Variable(name.span, name.text, I64) for name in symbols)
    for name, variable in zip(symbols, variables, strict=True):
        scope.declare(name, tree.Name(name.span, I64, variable))
    body.launch_values.update(variables)

    def meaning(node: syntax.Parameter) -> tree.Expr | tree.Whole:
        name = node.name
        default = default_of(routine, scope.parent, node) if node.default and scope.parent else None
        if node.mode:
            declared[name.text] = found = _accessor(checker, node, node.mode)
            return tree.Whole(name.span, found)
        type_ = _value_type(checker, node)
        if default and not any(node.type.path[0].text == generic.text for generic in routine.generics):
            # A size may be a `const` parameter, which the call that leaves this one out then has to match.
            is_sized = any(syntax.names_in(dim.size) for dim in node.type.dims or ())
            conversions.with_element(default, element_of(type_), None if is_sized else shape_of_type(type_))
        if name.text in constants:
            return tree.Constant(name.span, type_, constants[name.text])
        declared[name.text] = variable = tree.Variable(name.span, name.text, type_, mutable=node.qualifier == "inout")
        body.launch_values.add(variable)
        return tree.Name(name.span, type_, variable)

    def rank(node: syntax.Parameter) -> tuple[bool, bool, bool]:
        return bool(node.mode), node.type.dims is not None, node.name.text not in constants

    for node in sorted(routine.parameters, key=rank):
        with body.mistakes:
            scope.define(node.name, partial(meaning, node))
    in_order = [node.name.text for node in routine.parameters]
    return variables, {name: declared[name] for name in in_order if name in declared}


def _value_type(checker: Expressions, node: syntax.Parameter) -> Type:
    if node.qualifier == "inout" and checker.body.kind != "fn":
        raise mistake(f"a {checker.body.kind}'s parameter cannot be `inout`", node.span, "use a `readwrite` accessor")
    for dim in node.type.dims or ():
        for name in syntax.names_in(dim.size):
            binding = checker.scope.find(name.text)
            if binding is None or isinstance(binding, tree.Name):
                raise mistake(
                    f"`{node.name.text}` has no mode, and `{name.text}` is no constant", node.span, NEEDS_A_MODE
                )
    return checker.type(node.type)


def _accessor(checker: Expressions, node: syntax.Parameter, clause: syntax.Clause) -> tree.Accessor:
    assert clause.name is not None
    mode = clause.name.text
    if mode not in access.PASSES_AS:
        hint = did_you_mean(mode, access.PASSES_AS, f"the modes are {', '.join(access.PASSES_AS)}")
        raise mistake(f"unknown mode `{mode}`", clause.name.span, hint)
    if clause.arguments and mode != "reduce":
        raise mistake(f"the mode `{mode}` takes no arguments", clause.span)
    accessor = memory(checker, node.name, cast(Mode, mode), node.type)
    if checker.body.kind == "fn" and (extra := node.window or node.border):
        raise mistake(f"a function's parameter has no {extra.kind}", extra.span, "it keeps that of its argument")
    if checker.body.kind == "program" and node.window:
        raise mistake("a program's parameter has no window", node.window.span, "put it on a kernel's parameter")
    if mode == "reduce":
        accessor = replace(accessor, reduction=_reduction(checker, accessor, clause))
    if node.border:
        accessor = replace(accessor, borders=borders(checker, accessor, node.border))
    return accessor


def memory(
    checker: Expressions, name: syntax.Name, mode: Mode, node: syntax.Type, any_size: bool = False
) -> tree.Accessor:
    element = checker.base_type(node)
    if isinstance(element, Array):
        raise mistake(f"the elements of an accessor cannot be {element}", node.span, "give it more axes")
    if mode == "push" and node.dims != ():
        raise mistake("a stack has one axis, without a size", node.span, f"write it as `push {element}[]`")
    if node.dims == ():
        if mode != "push" and checker.body.kind != "fn":
            raise mistake("this axis needs a size", node.span, f"name it, as in `{element}[N]`")
        return tree.Accessor(name.span, name.text, mode, element, (None,), (None,))
    nodes = node.dims or ()
    if len(nodes) > MAX_AXES:
        raise mistake(f"an accessor has at most {MAX_AXES} axes", node.span)
    extent = checker.extent if any_size else partial(launch_extent, checker)
    dims = [extent(dim.size, "a dimension") for dim in nodes]
    for dim in dims:
        if isinstance(dim, tree.Constant) and isinstance(dim.value, int) and dim.value < 0:
            raise mistake(f"a dimension cannot be {dim.value}", dim.span)
    by = [_axis_id(checker, dim.by) if dim.by else None for dim in nodes]
    return tree.Accessor(name.span, name.text, mode, element, tuple(dims), tuple(by))


def _axis_id(checker: Expressions, node: syntax.Type) -> Id:
    type_ = checker.type(node)
    if not isinstance(type_, Id):
        raise mistake(f"`by` takes an id, not {type_}", node.span, "declare one with `id Name;`")
    return type_


def launch_extent(checker: Expressions, node: syntax.Expr, what: str) -> tree.Expr:
    return known_at_launch(checker, checker.extent(node, what), what)


def known_at_launch(checker: Expressions, value: tree.Expr, what: str) -> tree.Expr:
    for part in parts_of(value):
        is_whole = isinstance(part.type, Scalar) and not part.type.is_float
        is_known = not isinstance(part, tree.Name) or part.variable in checker.body.launch_values
        if not (is_whole and is_known and isinstance(part, ARITHMETIC)):
            raise mistake(f"{what} can use only constants, shape symbols and integer parameters", part.span)
    return value


ARITHMETIC = tree.Constant | tree.Name | tree.Chain | tree.Cast | tree.Conditional | tree.Logical | tree.Builtin


def parts_of(value: tree.Expr) -> list[tree.Expr]:
    """An expression and its operands at any depth, as far as they are arithmetic or loads."""
    found = [value]
    for part in found:
        match part:
            case tree.Chain(_, _, first, links):
                found += [first, *[link.operand for link in links]]
            case tree.Cast(_, _, operand) | tree.Field(_, _, operand, _):
                found.append(operand)
            case tree.Conditional(_, _, condition, then, otherwise):
                found += [condition, then, otherwise]
            case tree.Logical(_, _, _, operands) | tree.Builtin(_, _, _, operands) | tree.Element(_, _, _, operands):
                found += operands
            case tree.Index(_, _, base, indices):
                found += [base, *indices]
    return found


def borders(checker: Expressions, accessor: tree.Accessor, clause: syntax.Clause) -> tuple[Border | Filled, ...]:
    modes = ("read", "readwrite", "reduce") if checker.body.kind == "program" else ("read", "reduce")
    if accessor.mode not in modes:
        message = f"only a `{'`, `'.join(modes[:-1])}` or `reduce` accessor has a border, and this is `{accessor.mode}`"
        raise mistake(
            message, clause.span, "read from one buffer, and write to another" * (accessor.mode == "readwrite")
        )
    rules, axes = each(partial(_border_rule, checker, accessor), clause.arguments), len(accessor.dims)
    if not axes or len(rules) not in (1, axes):
        message = f"`{accessor.name}` has {counted(axes, 'axis', 'axes')}, but {counted(len(rules), 'border rule')}"
        raise mistake(message, clause.span)
    return tuple(rules * (axes // len(rules)))


def _border_rule(checker: Expressions, accessor: tree.Accessor, node: syntax.Expr) -> Border | Filled:
    name = node.callee.span.text if isinstance(node, syntax.Call) else node.span.text
    known = (*get_args(Border), "fill")
    if name not in known:
        hint = _BORDERS_ELSEWHERE.get(name) or did_you_mean(name, known, f"the rules are {', '.join(known)}(...)")
        raise mistake(f"unknown border rule `{name}`", node.span, hint)
    if (name == "fill") != isinstance(node, syntax.Call):
        message = f"the border rule `{name}` takes {'a value' if name == 'fill' else 'no value'}"
        raise mistake(message, node.span, "a constant border is written `fill(1.0)`")
    if not isinstance(node, syntax.Call):
        return cast(Border, name)
    if accessor.mode == "reduce":
        raise mistake("a `reduce` accessor loads nothing, so it has no `fill`", node.span, "`zero` drops the update")
    value = conversions.converted(checker.value(node.arguments[0]), accessor.element)
    if not isinstance(value, tree.Constant):
        hint = "a parameter is one if its type starts with `const`"
        raise mistake("the value of `fill` must be a constant", value.span, hint)
    return Filled(value.value) if any(pack(value.value, accessor.element)) else "zero"


def _reduction(checker: Expressions, accessor: tree.Accessor, clause: syntax.Clause) -> tree.Reduction:
    element = accessor.element
    if len(clause.arguments) == 2:
        return _user_reduction(checker, accessor, clause)
    symbol = clause.arguments[0].span.text if len(clause.arguments) == 1 else ""
    if symbol not in _REDUCE_OPS:
        raise mistake("`reduce` needs an operator, or a function and its identity", clause.span, _REDUCE_HINT)
    kinds = ("integer", "bool") if symbol in "&|^" else operators.NUMBERS
    if isinstance(element, Complex) and symbol in "+*":
        if symbol == "*" and accessor.dims:
            raise mistake(f"`reduce(*)` of {element} needs a buffer without axes", clause.span, "use `prod`")
        combine = "add" if symbol == "+" else operators.multiplier(element, clause.span)
        return tree.Reduction(combine, arithmetic.element_identity(operators.OPS[symbol], element))
    if not isinstance(element, Scalar) or operators.kind_of(element) not in kinds:
        raise mistake(f"`reduce({symbol})` cannot combine values of {element}", clause.span)
    op = operators.OPS.get(symbol, symbol)
    return tree.Reduction(op, arithmetic.identity(op, element))


def _user_reduction(checker: Expressions, accessor: tree.Accessor, clause: syntax.Clause) -> tree.Reduction:
    function_node, identity_node = clause.arguments
    definition = checker.meaning(function_node) if function_node.span.text not in _REDUCE_OPS[:5] else None
    if not isinstance(definition, Callee):
        raise mistake(f"`{function_node.span.text}` is not a `fn`", function_node.span, _REDUCE_HINT)
    if accessor.dims:
        raise mistake("a `reduce` with a function needs a buffer without axes", clause.span)
    identity = conversions.converted(checker.value(identity_node), accessor.element)
    if not isinstance(identity, tree.Constant):
        raise mistake("the identity must be a constant", identity_node.span)
    return tree.Reduction(definition.combiner(accessor.element, function_node.span, checker.body), identity.value)
