"""The types of operators and of pure built-ins, whose operands may be untyped."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from krn.dsl import arithmetic, tree
from krn.dsl.checker import conversions, folding
from krn.dsl.checker.conversions import common_element, common_shape
from krn.dsl.checker.untyped import (
    TO_REAL,
    Literal,
    Open,
    Operand,
    Shape,
    Traits,
    Untyped,
    default_type,
    describe,
    element_of,
    is_complex,
    is_float,
    nested,
    require_exact,
    resolve,
    settle,
    shape_of_type,
    shaped,
    traits_of,
)
from krn.dsl.mistakes import mistake
from krn.dsl.source import Span
from krn.dsl.syntax import joined
from krn.dsl.types import BOOL, COMPLEXES, I64, U64, Complex, ElementType, Id, Numeric, Scalar, Struct, Type, stored_as


@dataclass(frozen=True)
class Rule:
    arity: int
    kinds: tuple[str, ...]  # that an operand's elements may have: bool integer float complex id
    gives_bool: bool = False
    gives_real: bool = False


def _rules(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


NUMBERS, FLOATS, INTEGERS, BOOLS = ("integer", "float"), ("float",), ("integer",), ("bool",)
ANY_NUMBERS, ANY_FLOATS = (*NUMBERS, "complex"), (*FLOATS, "complex")
BUILTINS = {
    **_rules("floor ceil round trunc rsqrt cbrt exp2 expm1 log2 log10 log1p", Rule(1, FLOATS)),
    **_rules("sin cos tan asin acos atan sinh cosh tanh erf erfc lgamma norm", Rule(1, FLOATS)),
    **_rules("sqrt exp log", Rule(1, ANY_FLOATS)),
    "pow": Rule(2, ANY_FLOATS),
    "arg": Rule(1, ANY_FLOATS, gives_real=True),
    "conj": Rule(1, ANY_NUMBERS),
    "dot": Rule(2, ANY_NUMBERS),
    **_rules("atan2 hypot copysign", Rule(2, FLOATS)),
    **_rules("isnan isinf", Rule(1, ANY_FLOATS, gives_bool=True)),
    **_rules("min max cross", Rule(2, NUMBERS)),
    **_rules("popcount clz", Rule(1, INTEGERS)),
    **_rules("mulhi round_up", Rule(2, INTEGERS)),
    "abs": Rule(1, ANY_NUMBERS, gives_real=True),
    "sign": Rule(1, NUMBERS),
    "clamp": Rule(3, NUMBERS),
    "fma": Rule(3, FLOATS),
    "mix": Rule(3, FLOATS),
}
FOLDS: dict[str, tree.FoldOperator] = {
    "sum": "add",
    "prod": "mul",
    "min": "min",
    "max": "max",
    "any": "or",
    "all": "and",
}
FOLD_KINDS = {"add": ANY_NUMBERS, "mul": ANY_NUMBERS, "min": NUMBERS, "max": NUMBERS, "or": BOOLS, "and": BOOLS}
_RULES = {
    **{f"fold {op}": Rule(1, kinds) for op, kinds in FOLD_KINDS.items()},
    **BUILTINS,
    **_rules("add sub mul div", Rule(2, ANY_NUMBERS)),
    "mod": Rule(2, NUMBERS),
    **_rules("re im", Rule(1, ("complex",), gives_real=True)),
    **_rules("and or xor", Rule(2, ("integer", "bool"))),
    **_rules("shl shr", Rule(2, INTEGERS)),
    **_rules("lt le gt ge", Rule(2, NUMBERS, gives_bool=True)),
    **_rules("eq ne", Rule(2, (*ANY_NUMBERS, "bool", "id"), gives_bool=True)),
    "neg": Rule(1, ANY_NUMBERS),
    "not": Rule(1, INTEGERS),
}
OPS = {
    "+": "add", "-": "sub", "*": "mul", "/": "div", "%": "mod", "&": "and", "|": "or", "^": "xor", "<<": "shl",
    ">>": "shr", "==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge",
}  # fmt: skip
SYMBOLS = {op: symbol for symbol, op in OPS.items()} | {"neg": "-", "not": "~"}
SYMBOLS |= {f"fold {op}": name for name, op in FOLDS.items()}
_OF_BOOLS = "convert it to the type that is needed, as in `f32(...)`, or choose with `c ? a : b`"
_OF_INTEGERS = {
    **dict.fromkeys(("floor", "round", "trunc"), "an integer is already whole, and `/` on integers rounds down"),
    "ceil": "an integer is already whole; to divide and round up, write `(a + b - 1) / b`",
    "pow": "convert it with `f32(...)`, or write `x ** 2` for a constant exponent",
}
_SHIFTS = ("shl", "shr")
_NEED_A_WIDTH = ("not", "popcount", "clz", "mulhi")


def kind_of(element: ElementType) -> str:
    if isinstance(element, Scalar):
        return "integer" if element.is_integer else element.kind
    return "id" if isinstance(element, Id) else "complex" if isinstance(element, Complex) else "struct"


def _require_kind(op: str, operand: Operand, span: Span) -> None:
    require_kind(SYMBOLS.get(op, op), _RULES[op].kinds, operand, span)


def require_kind(name: str, kinds: tuple[str, ...], operand: Operand, span: Span) -> None:
    if isinstance(operand, Untyped):
        kind = (
            "complex" if is_complex(operand) else "float" if is_float(operand) or "integer" not in kinds else "integer"
        )
    else:
        kind = kind_of(element_of(operand.type))
    if kind not in kinds:
        needs_floats = kinds in (FLOATS, ANY_FLOATS)
        wanted = "floats" if needs_floats else "numbers" if "float" in kinds else "integers"
        hint = "" if kind == "struct" else f"convert it with `{'f32' if needs_floats else 'i64'}(...)`"
        if kind == "complex":
            wanted, hint = "real numbers" if "float" in kinds else wanted, TO_REAL
        if kinds == BOOLS:
            wanted, hint = "bools", "" if kind == "struct" else "compare it, as in `x != 0`"
        elif kind == "bool":
            hint = {"~": "the opposite of a bool is `!x`", "sum": "count with `i64(...)`"}.get(name, _OF_BOOLS)
        elif kind == "integer" and name in _OF_INTEGERS:
            hint = _OF_INTEGERS[name]
        elif (name, kind) == ("^", "float"):
            hint = "a power is written `x ** 2`"
        raise mistake(f"`{name}` takes {wanted}, not {describe(operand)}", span, hint)


def _traits(op: str, operands: Sequence[Operand]) -> Traits:
    traits = traits_of(operands)
    if _RULES[op].gives_real and Traits.COMPLEX in traits:
        return traits & ~Traits.COMPLEX
    if _RULES[op].kinds in (FLOATS, ANY_FLOATS):
        return traits | Traits.FLOAT
    if "float" not in _RULES[op].kinds or (op == "div" and Traits.FLOAT not in traits):
        traits |= Traits.INTEGER_ONLY
    return traits | Traits.COMPLEMENT if op in _NEED_A_WIDTH else traits


def _result_shape(op: str, operands: Sequence[Operand], span: Span) -> Shape:
    if op.startswith("fold "):
        return ()
    if op not in ("dot", "cross", "norm"):
        return common_shape(operands, span)
    shape = common_shape(operands, span, scalars_spread=False)
    if len(shape) != 1 or (op == "cross" and shape != (3,)):
        wanted = "3 elements" if op == "cross" else "one axis"
        raise mistake(f"`{op}` takes fixed arrays with {wanted}, not {describe(operands[0])}", span)
    return shape if op == "cross" else ()


def _folded(op: str, element: ElementType, operands: Sequence[tree.Expr], node: tree.Typed) -> tree.Constant | None:
    values = [operand.value for operand in operands if isinstance(operand, tree.Constant)]
    if len(values) == len(operands) and isinstance(element, Complex):
        items = folding.fold_complex(op, element, values)
        return tree.Constant(node.span, node.type, nested(items, shape_of_type(node.type)), op == "mul")
    if len(values) < len(operands) or isinstance(element, Struct):
        return None
    try:
        numbers = folding.fold_typed(op, stored_as(element), values)
    except folding.NotFoldedError:
        return None
    return tree.Constant(node.span, node.type, nested(numbers, shape_of_type(node.type)), op == "mul")


def builtin(op: str, operands: Sequence[Operand], span: Span) -> Operand:
    """A built-in, a comparison, or unary `-` or `~`."""
    for operand in operands:
        _require_kind(op, operand, span)
    if op in ("conj", "arg") and not is_complex(real := operands[0]):
        return builtin("atan2", [Literal(span, (0.0,)), real], span) if op == "arg" else _as_value(real, span)
    shape = _result_shape(op, operands, span)
    element = common_element(operands, span)
    if element is None:
        return _untyped_builtin(op, [operand for operand in operands if isinstance(operand, Untyped)], shape, span)
    typed = conversions.all_with_element(operands, element)
    result = element.part if isinstance(element, Complex) and _RULES[op].gives_real else element
    node = tree.Builtin(span, shaped(BOOL if _RULES[op].gives_bool else result, shape, span), op, tuple(typed))
    return _folded(op, element, typed, node) or node


def _as_value(operand: Operand, span: Span) -> Operand:
    """The same, but no place."""
    return operand if isinstance(operand, Untyped) else conversions.cast_node(operand, element_of(operand.type), span)


def _untyped_builtin(op: str, operands: list[Untyped], shape: Shape, span: Span) -> Operand:
    traits = _traits(op, operands)
    literals = [operand for operand in operands if isinstance(operand, Literal)]
    if _RULES[op].gives_bool:
        if len(literals) < len(operands):
            return builtin(op, [settle(operand, default_type(*operands)) for operand in operands], span)
        for literal in literals if Traits.FLOAT in traits else ():
            require_exact(literal)
        truths = [bool(truth) for truth in folding.test_literals(op, literals)]
        return tree.Constant(span, shaped(BOOL, shape, span), nested(truths, shape))
    if len(literals) == len(operands) and op not in _NEED_A_WIDTH:
        return folding.fold_literals(op, literals, Traits.FLOAT in traits, shape, span)

    def build(type_: Numeric) -> Literal | tree.Expr:
        if isinstance(type_, Scalar) and is_complex(operands[0]):
            if type_ not in COMPLEXES:
                raise mistake(f"expected {type_}, found a part of a complex number", span, "convert it to f32 first")
            return closed(builtin(op, [resolve(operands[0], COMPLEXES[type_])], span), type_)
        resolved: list[Operand] = [resolve(operand, type_) for operand in operands]
        if op == "not" and isinstance(resolved[0], Literal) and isinstance(type_, Scalar):
            return Literal(span, tuple(arithmetic.wrap(~int(item), type_) for item in resolved[0].items), shape)
        if op in _NEED_A_WIDTH:
            resolved = [settle(operand, type_) for operand in resolved]
        return closed(builtin(op, resolved, span), type_)

    return Open(span, shape, traits, build)


def closed(value: Operand, type_: Numeric) -> Literal | tree.Expr:
    return resolve(value, type_) if isinstance(value, Open) else value


def logical_not(operand: Operand, span: Span) -> tree.Expr:
    operand = conversions.conditions(operand)
    node = tree.Builtin(span, operand.type, "not", (operand,))
    return _folded("not", BOOL, [operand], node) or node


def logical(symbol: str, operands: Sequence[tree.Expr], span: Span) -> tree.Expr:
    values = [operand.value for operand in operands if isinstance(operand, tree.Constant)]
    if len(values) == len(operands):
        return tree.Constant(span, BOOL, all(values) if symbol == "&&" else any(values))
    return tree.Logical(span, BOOL, "and" if symbol == "&&" else "or", tuple(operands))


def chain(ops: Sequence[str], operands: Sequence[Operand], span: Span) -> Operand:
    """Arithmetic, bitwise and shift operators, from the left. The untyped start takes the type of what follows it."""
    value, at = operands[0], 0
    while at < len(ops) and isinstance(value, Literal) and isinstance(right := operands[at + 1], Literal):
        here = joined(operands[0].span, right.span)
        _require_kind(ops[at], value, here)
        _require_kind(ops[at], right, here)
        floats = is_float(value) or is_float(right)
        value, at = (
            folding.fold_literals(ops[at], [value, right], floats, common_shape([value, right], here), here),
            at + 1,
        )
    start = at
    if isinstance(value, Untyped):
        while at < len(ops) and (ops[at] in _SHIFTS or isinstance(operands[at + 1], Untyped)):
            at += 1
        if at > start:
            value = _open_chain(ops[start:at], value, operands[start + 1 : at + 1])
    if at == len(ops):
        return replace(value, span=span)
    return _typed_chain(ops[at:], value, operands[at + 1 :], span)


def _open_chain(ops: Sequence[str], first: Untyped, rest: Sequence[Operand]) -> Open:
    span = joined(first.span, rest[-1].span)
    traits = first.traits
    for op, operand in zip(ops, rest, strict=True):
        _require_kind(op, first, span)
        _require_kind(op, operand, span)
        if op in _SHIFTS:
            traits |= Traits.INTEGER_ONLY | (Traits.NONE if is_constant(operand) else Traits.RUNS)
        else:
            traits |= _traits(op, [Literal(span, (0.0,)) if Traits.FLOAT in traits else first, operand])

    def build(type_: Numeric) -> Literal | tree.Expr:
        resolved: list[Operand] = [resolve(first, type_)]
        for op, operand in zip(ops, rest, strict=True):
            resolved.append(closed(operand, I64 if op in _SHIFTS else type_))
        typed_count = next((at for at, part in enumerate(resolved) if not isinstance(part, Literal)), len(resolved))
        head = chain(ops[: typed_count - 1], resolved[:typed_count], span) if typed_count else resolved[0]
        done = max(typed_count, 1)
        if done == len(resolved):
            return closed(head, type_)
        return _typed_chain(ops[done - 1 :], settle(head, type_), resolved[done:], span)

    return Open(span, common_shape([first, *rest], span), traits, build)


def is_constant(operand: Operand) -> bool:
    return Traits.RUNS not in operand.traits if isinstance(operand, Untyped) else isinstance(operand, tree.Constant)


def link(op: str, left: Operand, right: Operand, span: Span) -> tree.Link:
    """One step of a chain. `left` is typed, unless `right` is and `op` is no shift."""
    _require_kind(op, left, span)
    _require_kind(op, right, span)
    element = common_element([left] if op in _SHIFTS else [left, right], span)
    assert element is not None
    if op in _SHIFTS:
        huge = isinstance(right, Literal) and max(right.items) > I64.highest
        operand = settle(right, U64 if huge else I64)
    else:
        operand = conversions.beside(right, element)
    return tree.Link(span, shaped(element, common_shape([left, right], span), span), op, operand)


@lru_cache(maxsize=64)  # so that copies of one fold are one kernel
def multiplier(type_: Type, span: Span) -> tree.Function:
    """A product of complex numbers is not one of their parts, so folds and `reduce` take it as a function."""
    first, second = (tree.Name(span, type_, tree.Variable(span, name, type_)) for name in ("first", "second"))
    product = tree.Chain(span, type_, first, (tree.Link(span, type_, "mul", second),))
    return tree.Function(span, "*", (first.variable, second.variable), (), type_, (tree.Jump(span, "return", product),))


def _last_step(links: Sequence[tree.Link]) -> tree.Chain:
    """Stands for the chain so far, of which only the type matters."""
    return tree.Chain(links[-1].span, links[-1].type, links[-1].operand, ())


def _typed_chain(ops: Sequence[str], first: Operand, rest: Sequence[Operand], span: Span) -> tree.Expr:
    links: list[tree.Link] = []
    start = first.span
    for op, right in zip(ops, rest, strict=True):
        step = link(op, _last_step(links) if links else first, right, joined(start, right.span))
        if not links:
            first = conversions.beside(first, element_of(step.type))
            if folded := _folded(op, element_of(step.type), [first, step.operand], step):
                first = folded
                continue
        links.append(step)
    head = settle(first)
    return tree.Chain(span, links[-1].type, head, tuple(links)) if links else replace(head, span=span)
