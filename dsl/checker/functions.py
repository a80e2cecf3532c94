"""Users' functions: one instance for each set of types and constants, and their calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from krn.dsl import syntax, tree
from krn.dsl.checker import access, calls, conversions, parameters
from krn.dsl.checker.defaults import default_of
from krn.dsl.checker.expressions import Expressions
from krn.dsl.checker.growth import Size
from krn.dsl.checker.inference import Typing, with_inferred_variables
from krn.dsl.checker.instances import Instances, too_deep
from krn.dsl.checker.scope import Body, Callee, Effect, Scope
from krn.dsl.checker.statements import Statements, can_end
from krn.dsl.checker.symbols import equations
from krn.dsl.checker.untyped import (
    Open,
    Operand,
    Traits,
    Untyped,
    check_size,
    default_type,
    describe,
    shape_of,
    shaped,
    traits_of,
)
from krn.dsl.errors import CompileError
from krn.dsl.limits import MAX_NESTING
from krn.dsl.mistakes import counted, each, mistake
from krn.dsl.source import Span
from krn.dsl.types import I64, Numeric, Results, Type, Value

Argument = Operand | tree.View


@dataclass(frozen=True)
class _Instance:
    function: tree.Function
    body: Body


class FunctionDefinition(Callee):
    def __init__(self, node: syntax.Routine, file: Scope, prefix: str) -> None:
        self.node = node
        self.file = file
        self.name = prefix + node.name.text
        self.span = node.name.span
        self._instances = Instances[_Instance](self.name, "calls")

    @property
    def sizes(self) -> list[syntax.Name]:
        """The names that take a value from a fixed array, as `N` does in `v: f32[N]`."""
        return parameters.free_sizes(self.node, self.file, accessors=False)

    def instance(
        self, types: Mapping[str, Type], constants: Mapping[str, Value], called_at: Span, caller: Body | None = None
    ) -> _Instance:
        size = caller.size.of_callee() if caller else Size()
        check = partial(with_inferred_variables, partial(self._check, types, constants, size))
        return self._instances.get(types, constants, called_at, check)

    def _signature_checker(self, types: Mapping[str, Type], constants: Mapping[str, Value]) -> Expressions:
        checker = Expressions(Scope(self.file), Body("fn"))
        for name in self.node.generics:
            if name.text in types:
                checker.scope.declare(name, types[name.text])
        for name in self.sizes:
            if name.text not in constants:
                raise mistake(f"unknown name `{name.text}`", name.span, "a size must stand alone in some parameter")
            checker.scope.declare(name, tree.Constant(name.span, I64, constants[name.text]))
        return checker

    def _check(
        self, types: Mapping[str, Type], constants: Mapping[str, Value], size: Size, typing: Typing
    ) -> _Instance:
        node, checker = self.node, self._signature_checker(types, constants)
        body = checker.body
        body.size, body.typing = replace(size), typing
        names = [name for name in parameters.free_sizes(node, self.file) if name.text not in constants]
        symbols, declared = parameters.declare(checker, node, names, constants)
        alone = [dim.size for parameter in node.parameters for dim in parameter.type.dims or ()]
        unknown = [symbol for symbol, name in zip(symbols, names, strict=True) if name not in alone]
        solved = _solved(list(declared.values()), unknown)
        for symbol in unknown:
            if symbol not in (let.variable for let in solved):
                hint = f"use it as a dimension such as `{symbol.name}` or `{symbol.name} + 1`"
                body.mistakes.add(mistake(f"nothing gives `{symbol.name}` a value", symbol.span, hint))
        if node.result:
            with body.mistakes:
                body.result = _result_type(checker, node.result)
            if can_end(node.body.statements):
                end = replace(node.body.span, line=node.span.end_line, column=node.span.end_column - 1)
                body.mistakes.add(mistake(f"`{self.name}` can end without returning a value", end, "add a `return`"))
        if body.result or not node.result:
            block = Statements(checker).block(node.body)
        body.mistakes.raise_any()
        symbols = tuple(symbol for symbol in symbols if symbol not in unknown)
        function = tree.Function(self.span, self.name, tuple(declared.values()), symbols, body.result, solved + block)
        return _Instance(function, body)

    def plain_result(self) -> Type | None:
        if self.node.generics or self.sizes or not isinstance(self.node.result, syntax.Type):
            return None
        return self._signature_checker({}, {}).type(self.node.result)

    def combiner(self, type_: Type, span: Span, caller: Body) -> tree.Function:
        wrong = mistake(f"`{self.name}` must take two values of {type_} and return one", span)
        if len(self.node.parameters) != 2 or any(each.mode or each.qualifier for each in self.node.parameters):
            raise wrong
        given = [tree.Name(span, type_, tree.Variable(span, "operand", type_))] * 2
        inferred = {name.text: self._infer(name.text, given, span) or type_ for name in self.node.generics}
        instance = self.instance(inferred, self._constants(inferred, given), span, caller)
        function = instance.function
        types = [parameter.type for parameter in function.parameters if isinstance(parameter, tree.Variable)]
        if [*types, function.result] != [type_] * 3:
            raise wrong
        if any(effect.escapes for effect in instance.body.effects) or instance.body.group_use:
            raise mistake(f"`{self.name}` has side effects, so it cannot combine values in any order", span)
        _count_call(caller, instance, span)
        return function

    def call(self, checker: Expressions, node: syntax.Call) -> calls.Outcome:
        written = parameters.matched(self.node, node)

        def argument(parameter: syntax.Parameter) -> Argument:
            if parameter.name.text in written:
                return _argument(checker, parameter, written[parameter.name.text])
            return replace(default_of(self.node, self.file, parameter), span=node.span)

        given = each(argument, self.node.parameters)
        types: dict[str, Type] = {}
        for name in self.node.generics:
            found = self._infer(name.text, given, node.span)
            if found is not None:
                types[name.text] = found
        unknown = [name.text for name in self.node.generics if name.text not in types]
        result = self.node.result

        def finish(context: Numeric | None) -> tree.Call | tree.Invoke:
            guesses = {name: self._guess(name, given, context, node.span) for name in unknown}
            return self._finish(checker, types | guesses, given, node.span)

        if not isinstance(result, syntax.Type) or _written(result) not in unknown or result.dims is not None:
            return finish(None)
        # Only literals tell its type, so the call is untyped as they are.
        literals = self._arguments_of(_written(result), given)
        traits = (
            traits_of([value for _, value in literals if isinstance(value, Untyped)]) & (Traits.FLOAT | Traits.COMPLEX)
            | Traits.RUNS
        )

        def build(type_: Numeric) -> tree.Expr:
            call = finish(type_)
            assert isinstance(call, tree.Call)
            return call

        checker.body.open_calls += 1
        return Open(node.span, _own_shape(literals), traits, build)

    def _arguments_of(self, generic: str, given: Sequence[Argument]) -> list[tuple[syntax.Parameter, Argument]]:
        return [pair for pair in zip(self.node.parameters, given, strict=True) if _written(pair[0].type) == generic]

    def _infer(self, generic: str, given: Sequence[Argument], span: Span) -> Type | None:
        """What the typed arguments say of a type parameter."""
        pairs = self._arguments_of(generic, given)
        for _, argument in pairs:
            if isinstance(argument, tree.View):
                return access.accessor_of(argument).element
        element = conversions.common_element([value for _, value in pairs if not isinstance(value, tree.View)], span)
        return shaped(element, _own_shape(pairs), span) if element else None

    def _guess(self, generic: str, given: Sequence[Argument], context: Numeric | None, span: Span) -> Type:
        pairs = self._arguments_of(generic, given)
        literals = [value for _, value in pairs if isinstance(value, Untyped)]
        if context and isinstance(self.node.result, syntax.Type) and _written(self.node.result) == generic:
            return shaped(context, _own_shape(pairs), span)
        if not literals:
            raise mistake(f"nothing tells `{self.name}` what `{generic}` is", span, "pass it a value of that type")
        return shaped(default_type(*literals), _own_shape(pairs), span)

    def _constants(self, types: Mapping[str, Type], given: Sequence[Argument]) -> dict[str, Value]:
        constants: dict[str, Value] = {}
        sizes = {name.text for name in self.sizes}
        for parameter, argument in zip(self.node.parameters, given, strict=True):
            if not isinstance(argument, tree.View) and not parameter.mode:
                dims = parameter.type.dims or ()
                if len(shape_of(argument)) < len(dims):
                    wanted = f"a fixed array with {counted(len(dims), 'axis', 'axes')}"
                    raise mistake(f"expected {wanted}, found {describe(argument)}", argument.span)
                for dim, size in zip(dims, shape_of(argument), strict=False):
                    if isinstance(dim.size, syntax.Name) and dim.size.text in sizes:
                        constants.setdefault(dim.size.text, size)
        for parameter, argument in zip(self.node.parameters, given, strict=True):
            if parameter.qualifier == "const" and not isinstance(argument, tree.View):
                value = conversions.converted(argument, self._signature_checker(types, constants).type(parameter.type))
                if not isinstance(value, tree.Constant):
                    raise mistake(f"`{parameter.name.text}` must be given a constant", argument.span)
                constants[parameter.name.text] = value.value
        return constants

    def _finish(
        self, checker: Expressions, types: Mapping[str, Type], given: Sequence[Argument], span: Span
    ) -> tree.Call | tree.Invoke:
        constants = self._constants(types, given)
        try:
            instance = self.instance(types, constants, span, checker.body)
        except CompileError as error:
            raise _in_instance(error, self.name, types, span) from None
        function, caller = instance.function, checker.body
        passed = [value for node, value in zip(self.node.parameters, given, strict=True) if node.qualifier != "const"]
        arguments = tuple(each(lambda pair: _passed(*pair), list(zip(function.parameters, passed, strict=True))))
        _count_call(caller, instance, span)
        if instance.body.group_use:
            caller.use_group(instance.body.group_use[0], span, instance.body.group_use[1])
        if any(effect.escapes for effect in instance.body.effects):
            caller.effects.append(Effect(span, f"call of `{self.name}` has them"))
        for node, argument in zip(self.node.parameters, given, strict=True):
            if node.qualifier == "inout" and not isinstance(argument, tree.View):
                escapes = isinstance(access.root_of(argument), tree.Element)
                caller.effects.append(Effect(argument.span, "is an `inout` argument", escapes))
        if function.result is None:
            return tree.Invoke(span, function, arguments)
        return tree.Call(span, function.result, function, arguments)


def _result_type(checker: Expressions, node: syntax.Type | syntax.Results) -> Type:
    if isinstance(node, syntax.Type):
        return checker.type(node)
    types = each(checker.type, node.types)
    results = Results(f"({', '.join(map(str, types))})", tuple((f"r{at}", own) for at, own in enumerate(types)))
    check_size(results, node.span)
    return results


def _solved(declared: list[tree.Variable | tree.Accessor], unknown: list[tree.Variable]) -> tuple[tree.Let, ...]:
    """Defines the symbols that follow from the length of an axis, as `M` does in `M + 1`."""
    lets = []
    for equation in equations(declared, unknown):
        span = equation.symbol.span
        length = tree.Length(span, I64, tree.Whole(span, equation.accessor), equation.axis)
        lets.append(tree.Let(span, equation.symbol, equation.solution(length)))
    return tuple(lets)


def _count_call(caller: Body, callee: _Instance, span: Span) -> None:
    caller.size.grow(callee.body.size.own, span)
    caller.call_depth = max(caller.call_depth, callee.body.call_depth + 1)
    if callee.body.call_depth >= MAX_NESTING:
        raise too_deep("calls", span)


def _in_instance(error: CompileError, name: str, types: Mapping[str, Type], called_at: Span) -> CompileError:
    """Say which use of a generic function a mistake shows in."""
    if not types:
        return error
    note = f"{called_at} calls `{name}` with {', '.join(f'{key} = {type_}' for key, type_ in types.items())}"
    return CompileError(replace(found, note=note) for found in error.diagnostics)


def _written(node: syntax.Type) -> str:
    return ".".join(name.text for name in node.path)


def _own_shape(pairs: Sequence[tuple[syntax.Parameter, Argument]]) -> tuple[int, ...]:
    """The axes that a type parameter has itself, as when `x: T` is given an array."""
    shapes = [
        shape_of(value)[len(parameter.type.dims or ()) :]
        for parameter, value in pairs
        if not isinstance(value, tree.View)
    ]
    return max(shapes, key=len, default=())


def _argument(checker: Expressions, parameter: syntax.Parameter, node: syntax.Expr) -> Argument:
    name, is_changed = parameter.name.text, parameter.qualifier == "inout"
    if is_changed and (output := checker.output(node)):
        return output
    meaning = checker.meaning(node)
    if parameter.mode:
        if not (view := access.as_view(meaning)):
            hint = f"a value goes to a parameter without a mode, as in `{name}: {parameter.type.span.text}`"
            raise mistake(f"`{name}` must be given an accessor, a row or a span", node.span, hint)
        return view
    if isinstance(meaning, tree.View) and parameter.type.dims:
        accessor = access.accessor_of(meaning)
        if len(accessor.dims) == len(parameter.type.dims) and access.constant_dims(accessor.dims) is None:
            declared = f"{'readwrite' if is_changed else 'read'} {parameter.type.span.text}"
            message = f"`{name}` is a fixed array, but the size of `{node.span.text}` is no constant"
            raise mistake(message, node.span, f"declare it as `{name}: {declared}`")
    value = checker.loaded(meaning, node)
    if is_changed:
        access.require_store(value, "pass as `inout`")
    return value


def _passed(parameter: tree.Variable | tree.Accessor, argument: Argument) -> tree.Expr | tree.View:
    if isinstance(parameter, tree.Accessor):
        assert isinstance(argument, tree.View)
        _require_match(parameter, access.accessor_of(argument), argument.span)
        return argument
    assert not isinstance(argument, tree.View)
    if parameter.mutable and not isinstance(argument, Untyped) and argument.type != parameter.type:
        raise mistake(f"expected {parameter.type} for `inout`, found {describe(argument)}", argument.span)
    return conversions.converted(argument, parameter.type)


def _require_match(parameter: tree.Accessor, given: tree.Accessor, span: Span) -> None:
    wanted_mode, given_mode = access.mode_of(parameter), access.mode_of(given)
    if given.mode not in access.PASSES_AS[parameter.mode] or (given.reduction and wanted_mode != given_mode):
        raise mistake(f"cannot pass `{given.name}`, whose mode is `{given_mode}`, as `{wanted_mode}`", span)
    if given.element != parameter.element:
        raise mistake(f"expected elements of {parameter.element}, but `{given.name}` holds {given.element}", span)
    if len(given.dims) != len(parameter.dims):
        axes = counted(len(parameter.dims), "axis", "axes")
        is_row = len(given.dims) > len(parameter.dims) > 0 and span.text.isidentifier()
        hint = f"a row is `{span.text}[i]`" if is_row else ""
        raise mistake(f"expected {axes}, but `{span.text}` has {len(given.dims)}", span, hint)
    for axis, (wanted, found) in enumerate(zip(parameter.dims, given.dims, strict=True)):
        if isinstance(wanted, tree.Constant) and isinstance(found, tree.Constant) and wanted.value != found.value:
            raise mistake(
                f"expected {wanted.value!r} elements on axis {axis}, but `{given.name}` has {found.value!r}", span
            )
        if parameter.by[axis] != given.by[axis]:
            wanted_by, given_by = (by[axis] or "an integer" for by in (parameter.by, given.by))
            raise mistake(f"expected an axis indexed by {wanted_by}, but `{given.name}` has one by {given_by}", span)
