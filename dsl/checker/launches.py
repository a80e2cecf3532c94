"""The arguments of a launch in a program."""

from __future__ import annotations

from dataclasses import replace

from krn.dsl import syntax, tree
from krn.dsl.checker import access, aggregates, conversions
from krn.dsl.checker.defaults import default_of
from krn.dsl.checker.expressions import Expressions
from krn.dsl.checker.kernels import fixed_parameters
from krn.dsl.checker.parameters import free_sizes, matched
from krn.dsl.checker.scope import Body, KernelName, Scope
from krn.dsl.checker.symbols import equations, standing_alone
from krn.dsl.checker.untyped import Operand, Untyped, default_type, element_of, shape_of, shape_of_type, shaped
from krn.dsl.limits import MAX_AXES
from krn.dsl.mistakes import counted, each, mistake
from krn.dsl.source import Span
from krn.dsl.types import I64, RANGE, Type, Value


class Arguments:
    def __init__(self, checker: Expressions, definition: KernelName, node: syntax.Call) -> None:
        self.checker, self.routine, self.file, self.span = checker, definition.node, definition.file, node.span
        self.name = self.routine.name.text
        self.parameters = {parameter.name.text: parameter for parameter in self.routine.parameters}
        self.lets: list[tree.Let] = []  # to run before the launch
        written = matched(self.routine, node, free_sizes(self.routine, self.file))
        self.given = dict(zip(written, each(lambda name: self._argument(name, written[name]), written), strict=True))
        for name in (name for name in self.parameters if name not in written):
            self.given[name] = replace(default_of(self.routine, self.file, self.parameters[name]), span=node.span)

    def _argument(self, name: str, node: syntax.Expr) -> Operand | tree.Region:
        if name not in self.parameters or not (mode := self.parameters[name].mode):
            return self.checker.value(node)
        is_read = mode.name is not None and mode.name.text == "read"
        if not is_read and (output := self.checker.output(node)):
            return output
        if region := self._region(node, is_read):
            return region
        value = self.checker.value(node)
        if not is_read:
            hint = "pass a buffer, a slice or an element of one, or a `var`"
            raise mistake(f"`{self.name}` changes `{name}`, so it cannot be given this value", node.span, hint)
        return value

    def _region(self, node: syntax.Expr, is_read: bool) -> tree.Region | None:
        if isinstance(node, syntax.Name):
            meaning = self.checker.meaning(node)
            if isinstance(meaning, tree.Name) and meaning.variable.mutable:
                is_copied = is_read and conversions.is_integer(meaning.type)  # so that the host can keep it
                return None if is_copied else tree.Region(node.span, meaning.variable)
            return tree.Region(node.span, meaning.accessor) if isinstance(meaning, tree.Whole) else None
        if isinstance(node, syntax.Call) and isinstance(node.callee, syntax.Member):
            is_method = node.callee.name.text == "reshaped" and (whole := self._region(node.callee.base, False))
            return self._reshaped(whole, node) if is_method and whole else None
        if not isinstance(node, syntax.Index) or not (outer := self._region(node.base, is_read)):
            return None
        if outer.shape:
            raise mistake("a reshaped buffer cannot be sliced", node.span)
        accessor, subscripts = _as_accessor(outer.base), list(outer.subscripts)
        if accessor.mode == "push":
            raise access.against_mode("slice", accessor, node.span)
        subscripts = subscripts or [tree.Subscript(node.span)] * len(accessor.dims)
        left = [axis for axis, own in enumerate(subscripts) if own.end or not own.begin]
        if len(node.subscripts) > len(left):
            raise access.wrong_index_count(accessor, len(subscripts) - len(left) + len(node.subscripts), node.span)
        for axis, written in zip(left, node.subscripts, strict=False):
            if subscripts[axis].end:
                raise mistake("a launch cannot slice one axis twice", written.span, "write one range for it")
            subscripts[axis] = self._subscript(accessor, axis, written)
        return tree.Region(node.span, outer.base, tuple(subscripts))

    def _reshaped(self, whole: tree.Region, node: syntax.Call) -> tree.Region:
        base = whole.base
        if not isinstance(base, tree.Accessor) or whole.subscripts or whole.shape or None in base.dims:
            raise mistake("only a whole buffer can be reshaped", node.span)
        if base.mode not in ("read", "write", "readwrite"):
            raise access.against_mode("reshape", base, node.span)
        if not 1 <= len(node.arguments) <= MAX_AXES:
            raise mistake(f"`reshaped` takes 1 to {MAX_AXES} lengths", node.span)
        lengths = each(lambda own: self.checker.extent(own, "a length"), node.arguments)
        return tree.Region(node.span, base, shape=tuple(lengths))

    def _subscript(self, accessor: tree.Accessor, axis: int, node: syntax.Expr) -> tree.Subscript:
        if isinstance(node, syntax.Interval):
            return tree.Subscript(node.span, *each(lambda bound: self.checker.extent(bound, "a bound"), node.bounds))
        value = self.checker.value(node)
        if isinstance(value, Untyped) or value.type != RANGE:
            return tree.Subscript(node.span, conversions.cast_node(access.index_for(accessor, axis, value), I64))
        bounds = tree.Name(node.span, RANGE, self._let("range", value))
        ends = (aggregates.field_of(bounds, syntax.Name(node.span, name), node.span) for name, _ in RANGE.fields)
        return tree.Subscript(node.span, *ends)

    def _let(self, name: str, value: tree.Expr) -> tree.Variable:
        self.lets.append(tree.Let(value.span, tree.Variable(value.span, name, value.type), value))
        return self.lets[-1].variable

    def choices(self) -> tuple[dict[str, Type], dict[str, Value]]:
        """The callee's type parameters and `const` parameters."""
        types = {name.text: self._inferred(name.text) for name in self.routine.generics}
        header, constants = Expressions(Scope(self.file), Body("file")), dict[str, Value]()
        header.scope.bindings.update(types)
        for parameter in sorted(fixed_parameters(self.routine), key=lambda own: own.type.dims is not None):
            name, given = parameter.name.text, self.given[parameter.name.text]
            assert not isinstance(given, tree.Region)
            value = conversions.converted(given, header.type(parameter.type))
            if not isinstance(value, tree.Constant):
                raise mistake(f"`{name}` must be given a constant", given.span, "a program may have `const` parameters")
            constants[name], header.scope.bindings[name] = value.value, value
        return types, constants

    def _inferred(self, generic: str) -> Type:
        names = [name for name, own in self.parameters.items() if [part.text for part in own.type.path] == [generic]]
        values: dict[str, Operand] = {}
        for name in names:
            if isinstance(given := self.given[name], tree.Region):
                return _as_accessor(given.base).element
            values[name] = given
        if not values:
            raise mistake(f"nothing tells `{self.name}` what `{generic}` is", self.span, "pass it a value of that type")
        literals = [value for value in values.values() if isinstance(value, Untyped)]
        element = conversions.common_element(list(values.values()), self.span) or default_type(*literals)
        shapes = (shape_of(value)[len(self.parameters[name].type.dims or ()) :] for name, value in values.items())
        return shaped(element, max(shapes, key=len), self.span)

    def launch(self, callee: tree.Kernel | tree.Program) -> tree.Launch:
        arguments = each(self._passed, callee.parameters)
        unknown = {own for own in callee.symbols if own.name not in self.given} - standing_alone(callee.parameters)
        unknown -= {equation.symbol for equation in equations(callee.parameters, unknown)}
        symbols: list[tree.Expr | None] = []
        for symbol in callee.symbols:
            given = self.given.get(symbol.name)
            assert not isinstance(given, tree.Region)
            if symbol in unknown:
                hint = f"add `{symbol.name} = ...` to the arguments"
                raise mistake(f"no argument gives `{self.name}` its shape symbol `{symbol.name}`", self.span, hint)
            symbols.append(conversions.extent(given, "a shape symbol") if given else None)
        return tree.Launch(self.span, callee, tuple(arguments), tuple(symbols))

    def _passed(self, parameter: tree.Variable | tree.Accessor) -> tree.Expr | tree.Region:
        given = self.given[parameter.name]
        if isinstance(parameter, tree.Variable):
            assert not isinstance(given, tree.Region)
            return conversions.converted(given, parameter.type)
        if not isinstance(given, tree.Region):
            value = conversions.with_element(given, parameter.element)
            given = tree.Region(given.span, self._let(parameter.name, value))
        accessor = _as_accessor(given.base)
        accessor = replace(accessor, by=(None,) * len(given.shape)) if given.shape else accessor
        _require_match(parameter, accessor, given.subscripts, given.span)
        return given


def _as_accessor(base: tree.Accessor | tree.Variable) -> tree.Accessor:
    return base if isinstance(base, tree.Accessor) else cell_for(base)


def cell_for(variable: tree.Variable) -> tree.Accessor:
    """Memory that can hold it."""
    dims = tuple(tree.Constant(variable.span, I64, size) for size in shape_of_type(variable.type))
    return tree.Accessor(
        variable.span, variable.name, "readwrite", element_of(variable.type), dims, (None,) * len(dims)
    )


def _require_match(
    parameter: tree.Accessor, given: tree.Accessor, subscripts: tuple[tree.Subscript, ...], span: Span
) -> None:
    wanted, mode = access.mode_of(parameter), access.mode_of(given)
    if mode != wanted and (mode != "readwrite" or wanted == "push"):
        hint = "pass a `push` parameter of the program" if wanted == "push" else "declare it `readwrite`"
        raise mistake(f"cannot pass `{given.name}`, whose mode is `{mode}`, as `{wanted}`", span, hint)
    if given.element != parameter.element:
        raise mistake(f"expected elements of {parameter.element}, but `{given.name}` holds {given.element}", span)
    if subscripts:
        kept = [by for by, own in zip(given.by, subscripts, strict=True) if own.end or not own.begin]
        given = replace(given, by=tuple(kept))
    if len(given.by) != len(parameter.by):
        axes = counted(len(parameter.by), "axis", "axes")
        raise mistake(f"`{parameter.name}` has {axes}, but `{span.text}` has {len(given.by)}", span)
    for wanted_by, by in zip(parameter.by, given.by, strict=True):
        if wanted_by and by and wanted_by != by:
            raise mistake(f"expected an axis indexed by {wanted_by}, but `{given.name}` has one by {by}", span)
