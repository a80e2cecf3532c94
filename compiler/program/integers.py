"""The expressions that the host can evaluate, and their formulas."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import reduce
from itertools import islice

from krn.compiler.formula import Formula
from krn.compiler.program.trees import integer_value, name_of, variables_in
from krn.dsl import tree
from krn.dsl.traverse import Part, rewrite, uses, walk
from krn.dsl.types import BOOL, I64, Scalar, Type

_MAX_PARTS = 400
_MAX_EXPONENT = 8
_BUILTINS = frozenset({"neg", "not", "abs", "sign", "min", "max", "clamp", "eq", "ne", "lt", "le", "gt", "ge"})
_ARITHMETIC = (
    tree.Constant | tree.Name | tree.Variable | tree.Chain | tree.Link | tree.Cast | tree.Conditional | tree.Logical
)


def is_whole(type_: Type) -> bool:
    return isinstance(type_, Scalar) and not type_.is_float


def is_formula(node: tree.Expr) -> bool:
    """Whether the host can evaluate it, once it has the variables."""
    parts = list(islice(walk(node), _MAX_PARTS + 1))
    return len(parts) <= _MAX_PARTS and all(map(_is_arithmetic, parts))


def _is_arithmetic(part: Part) -> bool:
    if not isinstance(part, tree.Builtin):
        return isinstance(part, _ARITHMETIC) and is_whole(part.type)
    # A formula repeats an operand of these two, so it must be short.
    if part.name == "round_up":
        return part.type == I64 and isinstance(part.operands[1], tree.Name | tree.Constant)
    if part.name == "whole_power":
        return isinstance(part.operands[0], tree.Name) and 0 < (integer_value(part.operands[1]) or 0) <= _MAX_EXPONENT
    return part.name in _BUILTINS and is_whole(part.type)


def is_stable(node: tree.Expr) -> bool:
    """Whether it is a formula that keeps its value for as long as its variables are in scope."""
    return is_formula(node) and not any(variable.mutable for variable in variables_in(node))


def may_divide_by_zero(root: object) -> bool:
    divisors: list[tree.Expr] = []
    for part in walk(root):
        if isinstance(part, tree.Link | tree.Assign) and part.op in ("div", "mod"):
            divisors.append(part.operand if isinstance(part, tree.Link) else part.value)
        elif isinstance(part, tree.Builtin) and part.name == "round_up":
            divisors.append(part.operands[1])
    floats = (own for own in divisors if isinstance(own.type, Scalar) and own.type.is_float)
    return not all(map(integer_value, set(divisors).difference(floats)))


def named(node: tree.Expr, name: str, out: list[tree.Statement]) -> tree.Name:
    """Evaluates it now."""
    variable = tree.Variable(node.span, name, node.type)
    out.append(tree.Let(node.span, variable, node))
    return name_of(variable)


def as_formula(
    node: tree.Expr, name: str, out: list[tree.Statement], axes: Collection[tree.Variable] = ()
) -> tree.Expr:
    """Names the parts that only the device can evaluate. It must be affine in the axes."""

    def change(part: Part) -> Part | None:
        if not isinstance(part, tree.Expr) or uses(part, axes):
            return None
        return part if is_formula(part) else named(part, name, out)

    return rewrite(node, change)


def formula_of(node: tree.Expr, meaning: Callable[[tree.Variable], Formula]) -> Formula:
    def of(own: tree.Expr) -> Formula:
        return formula_of(own, meaning)

    match node:
        case tree.Constant(value=int(value)):
            return int(value)
        case tree.Name():
            return meaning(node.variable)
        case tree.Cast():
            return (
                ("ne", of(node.operand), 0)
                if node.type == BOOL
                else ("typed", "cast", str(node.type), of(node.operand))
            )
        case tree.Chain():
            return reduce(
                lambda a, link: ("typed", link.op, str(link.type), a, of(link.operand)), node.links, of(node.first)
            )
        case tree.Conditional():
            return ("select", of(node.condition), of(node.then), of(node.otherwise))
        case tree.Logical(_, _, op, operands) if not may_divide_by_zero(operands[1:]):
            return (op, *map(of, operands))
        case tree.Logical(_, _, op, operands):  # a guard against division by zero must see what is skipped
            return reduce(lambda a, b: ("select", a, b, 0) if op == "and" else ("select", a, 1, b), map(of, operands))
    assert isinstance(node, tree.Builtin)
    return _builtin(node.name, str(node.operands[0].type), [of(operand) for operand in node.operands])


def _builtin(name: str, type_name: str, operands: list[Formula]) -> Formula:
    def typed(op: str, *own: Formula) -> Formula:
        return ("typed", op, type_name, *own)

    match name, operands:
        case "clamp", [value, low, high]:
            return typed("min", typed("max", value, low), high)
        case "sign", [value]:
            return typed("min", value if type_name[0] == "u" else typed("max", value, -1), 1)
        case "round_up", [value, multiple]:
            return typed("mul", typed("div", typed("add", value, typed("sub", multiple, 1)), multiple), multiple)
        case "whole_power", [base, int(exponent)]:
            return reduce(lambda a, b: typed("mul", a, b), [base] * exponent)
    return typed(name, *operands)
