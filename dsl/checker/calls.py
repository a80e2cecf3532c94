"""Calls of all that is not a user's function: casts, constructors, built-ins and a stack's methods."""

from __future__ import annotations

import math
import typing
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from krn.dsl import arithmetic, syntax, tree
from krn.dsl.checker import access, aggregates, conversions, operators
from krn.dsl.checker.folding import flat
from krn.dsl.checker.scope import BuiltinName, Effect, KernelName, Meaning, Namespace
from krn.dsl.checker.untyped import (
    Literal,
    Open,
    Operand,
    Traits,
    Untyped,
    describe,
    element_of,
    is_complex,
    is_float,
    nested,
    settle,
    shape_of,
    shaped,
)
from krn.dsl.mistakes import counted, did_you_mean, each, mistake
from krn.dsl.source import Span
from krn.dsl.types import BOOL, I64, SCALARS, Array, Complex, Id, Numeric, Scalar, Struct, is_half

if TYPE_CHECKING:
    from krn.dsl.checker.expressions import Expressions

Outcome: TypeAlias = Operand | tree.View | tree.Statement
_ATOMICS = ("add", "min", "max", "and", "or", "xor", "exchange", "cas", "load")
_COLLECTIVES: dict[str, typing.Literal["add", "min", "max", "scan"]] = {
    "group_sum": "add",
    "group_min": "min",
    "group_max": "max",
    "group_scan": "scan",
}
_OF_VECTORS = {
    "dot": "write it as `sum(a[i, k] * b[i, k] for k in 0..N)`",
    "norm": "write it as `sqrt(sum(a[i, k] ** 2 for k in 0..N))`",
    "cross": "declare the last axis as 3, as in `read f32[N, 3]`",
}


def call(checker: Expressions, node: syntax.Call) -> Outcome:
    callee: Meaning
    if isinstance(node.callee, syntax.Member):
        base = checker.meaning(node.callee.base)
        if isinstance(base, tree.Whole) and base.accessor.dims:
            return _stack_method(checker, base.accessor, node.callee.name, node)
        if node.callee.name.text in BUILTIN_NAMES and not isinstance(base, Namespace):
            hint = f"write `{node.callee.name.text}({node.callee.base.span.text})`"
            raise mistake("a value has no methods", node.callee.name.span, hint)
        callee = checker.member(base, node.callee)
    else:
        if isinstance(node.callee, syntax.Name):
            checker.scope.look_up(node.callee, "function")  # whose hint names only what can be called
        callee = checker.meaning(node.callee)
    match callee:
        case BuiltinName(name):
            return SPECIAL_FORMS.get(name, _pure)(checker, name, node)
        case Scalar() | Id():
            (value,) = checker.values(arguments(node, 1))
            return conversions.cast(value, callee, node.span)
        case Complex():
            return _complex(checker, callee, node)
        case Struct():
            return _construct(checker, callee, node)
        case KernelName(routine):
            what = f"`{routine.name.text}` is a {routine.keyword}"
            if checker.body.kind == "program":
                raise mistake(f"{what}, and returns no value", node.callee.span, "pass it a `var` for its result")
            hint = "make it a `fn`, or launch it from a `program`"
            if checker.body.is_over_block:
                hint = "launch it outside the `over` block"
            raise mistake(f"{what}, and cannot be called", node.callee.span, hint)
    if isinstance(callee, Operand | tree.View | Array | Namespace):
        hint = "index it with `[...]`" if isinstance(callee, tree.View) else ""
        if node.callee.span.text in BUILTIN_NAMES:
            hint = "this name hides the built-in one"
        raise mistake(f"`{node.callee.span.text}` is not a function", node.callee.span, hint)
    return callee.call(checker, node)


def arguments(node: syntax.Call, count: int) -> tuple[syntax.Expr, ...]:
    if len(node.arguments) != count:
        message = f"`{node.callee.span.text}` takes {counted(count, 'argument')}, but is given {len(node.arguments)}"
        raise mistake(message, node.span)
    return node.arguments


def element_of_span(view: tree.View, indices: Sequence[Operand], span: Span) -> tree.Call:
    """`a[r][k]`. Only a name can be indexed, so this calls a function that gives the span one."""
    accessor = access.named(view, access.accessor_of(view).name, view.span)
    (index,) = access.element(accessor, indices, span).indices
    parameter = tree.Variable(index.span, "index", index.type)
    load = access.element(accessor, [tree.Name(index.span, index.type, parameter)], span)
    access.require_load(load)
    function = tree.Function(span, "element", (accessor, parameter), (), load.type, (tree.Jump(span, "return", load),))
    return tree.Call(span, load.type, function, (view, index))


def _complex(checker: Expressions, type_: Complex, node: syntax.Call) -> tree.Expr:
    """`c64(x)` converts, and so does `c64(re, im)` for each part."""
    if any(isinstance(argument, syntax.Named) for argument in node.arguments):
        return _construct(checker, type_, node)
    values = checker.values(arguments(node, 1 if len(node.arguments) < 2 else 2))
    if len(values) == 1:
        return conversions.cast(values[0], type_, node.span)
    parts = each(lambda own: conversions.converted(conversions.cast(own, type_.part, own.span), type_.part), values)
    return aggregates.construct(type_, list(zip(("re", "im"), parts, strict=True)), node.span)


def _construct(checker: Expressions, struct: Struct, node: syntax.Call) -> tree.Expr:
    types = dict(struct.fields)
    given: dict[str, syntax.Expr] = {}
    for position, argument in enumerate(node.arguments):
        if isinstance(argument, syntax.Named):
            name, value = argument.name.text, argument.value
            if name not in types:
                raise aggregates.unknown_field(struct, argument.name)
        elif position < len(types):
            name, value = struct.fields[position][0], argument
        else:
            raise mistake(f"{struct} has only {counted(len(types), 'field')}", argument.span)
        if name in given:
            raise mistake(f"the field `{name}` is given twice", argument.span)
        given[name] = value
    if missing := [f"`{name}`" for name in types if name not in given]:
        raise mistake(f"{struct} also needs {', '.join(missing)}", node.span, f"`var x: {struct};` makes one of zeros")
    parts = each(lambda name: (name, conversions.converted(checker.value(given[name]), types[name])), given)
    return aggregates.construct(struct, parts, node.span)


def _stack_method(checker: Expressions, stack: tree.Accessor, method: syntax.Name, node: syntax.Call) -> Outcome:
    if method.text not in ("push", "alloc"):
        hint = f"write `len({stack.name})`" if method.text in ("len", "size") and stack.mode != "push" else ""
        if method.text in operators.FOLDS:
            hint = _fold_hint(method.text, stack.name, stack)
        elif stack.mode == "push":
            hint = did_you_mean(method.text, ("push", "alloc"), "it has `push` and `alloc`")
        raise mistake(f"`{stack.name}` has no method `{method.text}`", method.span, hint)
    if stack.mode != "push":
        message = f"cannot {method.text} on `{stack.name}`, whose mode is `{access.mode_of(stack)}`"
        raise mistake(message, node.span, f"a stack is declared as `push {stack.element}[]`")
    (value,) = checker.values(arguments(node, 1))
    checker.body.effects.append(Effect(node.span, "adds to a stack"))
    if method.text == "push":
        return tree.Push(node.span, BOOL, stack, conversions.converted(value, stack.element))
    return tree.Alloc(node.span, stack, conversions.extent(value, "a count"))


def _pure(checker: Expressions, name: str, node: syntax.Call) -> Operand:
    def operand(argument: syntax.Expr) -> Operand:
        meaning = checker.meaning(argument)
        if name in _OF_VECTORS and isinstance(meaning, tree.View):
            accessor = access.accessor_of(meaning)
            if len(accessor.dims) == 1 and access.constant_dims(accessor.dims) is None:
                message = f"`{name}` takes fixed arrays, but the length of `{argument.span.text}` is no constant"
                raise mistake(message, argument.span, _OF_VECTORS[name])
        return checker.loaded(meaning, argument)

    return operators.builtin(name, each(operand, arguments(node, operators.BUILTINS[name].arity)), node.span)


def _extreme(checker: Expressions, name: str, node: syntax.Call) -> Operand:
    if len(node.arguments) < 2:
        return _of_array(checker, name, node)
    operands = checker.values(node.arguments)
    if element := conversions.common_element(operands, node.span):
        operands = list(conversions.all_with_element(operands, element))
    while len(operands) > 1:
        pairs = [operands[at : at + 2] for at in range(0, len(operands), 2)]
        operands = [operators.builtin(name, pair, node.span) if len(pair) == 2 else pair[0] for pair in pairs]
    return operands[0]


def _of_array(checker: Expressions, name: str, node: syntax.Call) -> Operand:
    """A fold without a range."""
    meaning = checker.meaning(node.arguments[0]) if len(node.arguments) == 1 and name in operators.FOLDS else None
    is_fixed = isinstance(meaning, tree.Whole) and access.constant_dims(meaning.accessor.dims)
    if meaning is not None and (is_fixed or isinstance(meaning, Operand)):
        array = checker.loaded(meaning, node.arguments[0])
        if shape_of(array):
            return operators.builtin(f"fold {operators.FOLDS[name]}", [array], node.span)
    wanted = {"min": "two numbers, ", "max": "two numbers, "}.get(name, "") + "a fixed array or " * (
        name in operators.FOLDS
    )
    hint = f"write it as `{name}({'f, identity, ' * (name == 'fold')}x[k] for k in 0..N)`"
    if isinstance(meaning, tree.View):
        hint = _fold_hint(name, node.arguments[0].span.text, access.accessor_of(meaning))
    raise mistake(f"`{name}` needs {wanted}a range", node.span, hint)


def _fold_hint(fold: str, written: str, accessor: tree.Accessor) -> str:
    variables = "klmnpq"[: len(accessor.dims)]
    ends = (dim.span.text if dim else f"len({written})" for dim in accessor.dims)
    ranges = ", ".join(f"{variable} in 0..{end}" for variable, end in zip(variables, ends, strict=True))
    return f"write it as `{fold}({written}[{', '.join(variables)}] for {ranges})`"


def _len(checker: Expressions, name: str, node: syntax.Call) -> Operand:
    (argument,) = arguments(node, 1)
    meaning = checker.meaning(argument)
    if not isinstance(meaning, tree.View):
        value = checker.operand(meaning, argument)
        if not shape_of(value):
            raise mistake(f"`len` takes an accessor, a span or a fixed array, not {describe(value)}", argument.span)
        return tree.Constant(node.span, I64, shape_of(value)[0])
    accessor = access.accessor_of(meaning)
    if accessor.mode == "push":
        raise access.against_mode("take the length of", accessor, argument.span)
    if not accessor.dims:
        raise mistake(f"`{accessor.name}` has no axes, and so no length", argument.span)
    if checker.body.kind != "fn" and (sizes := access.constant_dims(accessor.dims[:1])):
        return tree.Constant(node.span, I64, sizes[0])
    return tree.Length(node.span, I64, meaning)


def _bitcast(checker: Expressions, name: str, node: syntax.Call) -> Operand:
    type_node, value_node = arguments(node, 2)
    target, value = checker.meaning(type_node), checker.value(value_node)
    if not isinstance(target, Scalar) or target == BOOL:
        found = f", not {target}" if isinstance(target, Scalar | Id | Struct) else ""
        raise mistake(f"`bitcast` needs a number type first{found}", type_node.span, "write it as `bitcast(u32, x)`")
    if isinstance(value, Untyped) and is_complex(value):
        value = settle(value)
    if isinstance(value, Untyped):
        negative = isinstance(value, Literal) and min(value.items) < 0
        value = settle(value, SCALARS.get(f"{'f' if is_float(value) else 'i' if negative else 'u'}{target.bits}"))
    source = element_of(value.type)
    if not isinstance(source, Scalar) or source == BOOL or source.bits != target.bits:
        raise mistake(f"cannot bitcast {value.type} to {target}", node.span, "both must be numbers of one size")
    type_ = shaped(target, shape_of(value), node.span)
    if isinstance(value, tree.Constant):
        before = flat(value.value)
        after = [arithmetic.bitcast(number, source, target) for number in before]
        # A Python float may not keep all the bits of a NaN.
        if all(
            not math.isnan(b) or arithmetic.bitcast(b, target, source) == a for a, b in zip(before, after, strict=True)
        ):
            return tree.Constant(node.span, type_, nested(after, shape_of(value)))
    return tree.Builtin(node.span, type_, "bitcast", (value,))


def _stop_gradient(checker: Expressions, name: str, node: syntax.Call) -> Operand:
    (value,) = checker.values(arguments(node, 1))
    if isinstance(value, Untyped | tree.Constant):  # no float flows into these
        return value
    return tree.Builtin(node.span, value.type, name, (value,))


def _atomic(checker: Expressions, name: str, node: syntax.Call) -> Operand:
    op = name.removeprefix("atomic_")
    place_node, *rest = arguments(node, {"load": 1, "cas": 3}.get(op, 2))
    if (probed := checker.probed(place_node)) and rest:
        probed.assign(checker.value(rest[-1]), is_whole=False)
    place = checker.operand(checker.meaning(place_node), place_node)
    root = access.root_of(place)
    is_shared = access.is_shared(root, checker.body)
    if isinstance(place, Untyped) or not (isinstance(root, tree.Element) or is_shared):
        raise mistake(f"`{name}` needs an element of an `atomic` accessor or a `local` array", place_node.span)
    if isinstance(root, tree.Element) and root.accessor.mode not in access.PASSES_AS["atomic"] and not is_shared:
        message = f"cannot use `{name}` on `{root.accessor.name}`, whose mode is `{access.mode_of(root.accessor)}`"
        raise mistake(message, place_node.span, "declare it `atomic`")
    floats = op in ("add", "min", "max", "exchange", "load")
    if not isinstance(place.type, Scalar) or place.type.bits < 32 or (place.type.is_float and not floats):
        wanted = "numbers" if floats else "integers"
        hint = "`reduce` takes halves, and so does an update such as `+=` on `readwrite`" * is_half(place.type)
        hint = "apply it to `.re` and to `.im`" if isinstance(place.type, Complex) and floats else hint
        raise mistake(f"`{name}` takes {wanted} of 32 or 64 bits, not {place.type}", place_node.span, hint)
    operands = each(lambda operand: conversions.converted(checker.value(operand), place.type), rest)
    if op != "load":
        checker.body.effects.append(Effect(node.span, "is an atomic update"))
    return tree.Atomic(node.span, place.type, op, place, tuple(operands))


def _position(checker: Expressions, name: str, node: syntax.Call) -> Operand:
    axis = checker.constant_integer(arguments(node, 1)[0], "an axis", 0)
    checker.body.use_group(f"`{name}`", node.span, axis + 1)
    return tree.Position(node.span, I64, "local_id" if name == "local_id" else "group_id", axis)


def _synchronize(checker: Expressions, name: str, span: Span) -> None:
    checker.body.use_group(f"`{name}`", span)
    checker.body.effects.append(Effect(span, "is a barrier"))


def _barrier(checker: Expressions, name: str, node: syntax.Call) -> tree.Barrier:
    arguments(node, 0)
    _synchronize(checker, name, node.span)
    return tree.Barrier(node.span)


def _collective(checker: Expressions, name: str, node: syntax.Call) -> Operand:
    (value,) = checker.values(arguments(node, 1))
    _synchronize(checker, name, node.span)

    def build(type_: Numeric | None) -> tree.Expr:
        operand = settle(value, type_)
        if isinstance(operand.type, Complex):
            kinds = operators.FOLD_KINDS.get(_COLLECTIVES[name], operators.ANY_NUMBERS)
            operators.require_kind(name, kinds, operand, operand.span)
        elif not isinstance(operand.type, Scalar) or operand.type == BOOL:
            raise mistake(f"`{name}` takes a number, not {operand.type}", operand.span)
        return tree.Collective(node.span, operand.type, _COLLECTIVES[name], operand)

    return Open(node.span, (), value.traits | Traits.RUNS, build) if isinstance(value, Untyped) else build(None)


def _string(node: syntax.Expr) -> str | None:
    return node.value if isinstance(node, syntax.Literal) and isinstance(node.value, str) else None


def _assert(checker: Expressions, name: str, node: syntax.Call) -> tree.Assert:
    test, *message = arguments(node, 2 if len(node.arguments) > 1 else 1)
    if message and _string(message[0]) is None:
        raise mistake("the message of an `assert` must be a string", message[0].span)
    return tree.Assert(node.span, checker.condition(test), _string(message[0]) if message else None)


def _print(checker: Expressions, name: str, node: syntax.Call) -> tree.Print:
    def item(argument: syntax.Expr) -> str | tree.Expr:
        text = _string(argument)
        return settle(checker.value(argument)) if text is None else text

    checker.body.effects.append(Effect(node.span, "prints"))
    return tree.Print(node.span, tuple(each(item, node.arguments)))


SPECIAL_FORMS: dict[str, Callable[[Expressions, str, syntax.Call], Outcome]] = {
    **{f"atomic_{op}": _atomic for op in _ATOMICS},
    **dict.fromkeys(_COLLECTIVES, _collective),
    **dict.fromkeys((*operators.FOLDS, "argmin", "argmax", "fold"), _of_array),
    "min": _extreme,
    "max": _extreme,
    "len": _len,
    "bitcast": _bitcast,
    "stop_gradient": _stop_gradient,
    "local_id": _position,
    "group_id": _position,
    "barrier": _barrier,
    "assert": _assert,
    "print": _print,
}
BUILTIN_NAMES = (*operators.BUILTINS, *SPECIAL_FORMS)
