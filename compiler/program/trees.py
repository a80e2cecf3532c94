"""Small questions about a program's typed tree, and ways to build one."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from krn.dsl import tree
from krn.dsl.arithmetic import COMPARISONS, convert
from krn.dsl.source import Span
from krn.dsl.traverse import Part, Tree, rewrite, walk
from krn.dsl.types import BOOL, I64, Array, Struct, Type, Value, stored_as

Named: TypeAlias = tree.Variable | tree.Accessor
_STAGES = tree.Buffer | tree.Launch | tree.Over | tree.Swap | tree.Alias


@dataclass(frozen=True, eq=False)
class Reset(tree.Assign):
    """Gives a cell its first value, a constant. What it held until then is never read again."""


def name_of(variable: tree.Variable) -> tree.Name:
    return tree.Name(variable.span, variable.type, variable)


def number(value: int, span: Span) -> tree.Constant:
    return tree.Constant(span, I64, value)


def operation(op: str, first: tree.Expr, second: tree.Expr | int) -> tree.Expr:
    operand = number(second, first.span) if isinstance(second, int) else second
    if op in COMPARISONS:
        return tree.Builtin(first.span, BOOL, op, (first, operand))
    if integer_value(operand) == {"add": 0, "sub": 0, "mul": 1, "div": 1}[op]:
        return first
    return tree.Chain(first.span, first.type, first, (tree.Link(first.span, first.type, op, operand),))


def integer_value(node: tree.Expr | None) -> int | None:
    return node.value if isinstance(node, tree.Constant) and isinstance(node.value, int) else None


def zero_of(type_: Type) -> Value:
    if isinstance(type_, Array):
        return (zero_of(type_.indexed(1)),) * type_.shape[0]
    if isinstance(type_, Struct):
        return tuple(zero_of(field) for _, field in type_.fields)
    return convert(0, stored_as(type_))


def initial_value(node: tree.Let) -> tree.Expr:
    return node.value or tree.Constant(node.span, node.variable.type, zero_of(node.variable.type))


def contents(cell: tree.Accessor, type_: Type) -> tree.Element:
    return tree.Element(cell.span, type_, cell, ())


def initialisation(cell: tree.Accessor, value: tree.Expr, span: Span) -> tree.Assign:
    return (Reset if isinstance(value, tree.Constant) else tree.Assign)(span, contents(cell, value.type), value)


def when(condition: tree.Expr, *body: tree.Statement) -> tree.If:
    return tree.If(condition.span, ((condition, body),), ())


def blocks_of(statement: tree.Statement) -> tuple[tree.Block, ...]:
    """Those of its control flow, which an `over` block's body is not."""
    if isinstance(statement, tree.If):
        return *(body for _, body in statement.arms), statement.otherwise
    return (statement.body,) if isinstance(statement, tree.For | tree.While) else ()


def with_blocks(statement: tree.Statement, blocks: list[tree.Block]) -> tree.Statement:
    if isinstance(statement, tree.If):
        arms = tuple((arm[0], body) for arm, body in zip(statement.arms, blocks, strict=False))
        return replace(statement, arms=arms, otherwise=blocks[-1])
    return replace(statement, body=blocks[0]) if isinstance(statement, tree.For | tree.While) else statement


def statements_in(block: tree.Block) -> Iterator[tree.Statement]:
    pending = list(reversed(block))
    while pending:
        yield (statement := pending.pop())
        pending += reversed([inner for own in blocks_of(statement) for inner in own])


def jumps_from(block: tree.Block) -> set[str]:
    """The kinds of jump that leave it."""
    found: set[str] = {statement.kind for statement in block if isinstance(statement, tree.Jump)}
    for statement in block:
        for inner in map(jumps_from, blocks_of(statement)):
            found |= inner if isinstance(statement, tree.If) else inner & {"return"}
    return found


def has_stages(block: tree.Block) -> bool:
    return any(isinstance(statement, _STAGES) for statement in statements_in(block))


def is_structure(statement: tree.Statement) -> bool:
    """Whether the host must run it, since it cannot be part of a kernel."""
    return has_stages((statement,)) or bool(jumps_from((statement,)))


def names_in(root: object) -> dict[Named, None]:
    """In order of appearance."""
    return dict.fromkeys(part for part in walk(root) if isinstance(part, Named))


def variables_in(root: object) -> list[tree.Variable]:
    return [name for name in names_in(root) if isinstance(name, tree.Variable)]


def defined_in(root: object) -> set[Named]:
    found = set[Named]()
    for part in walk(root):
        if isinstance(part, tree.Let | tree.Range):
            found.add(part.variable)
        elif isinstance(part, tree.LetView | tree.Local):
            found.add(part.accessor)
    return found


def free_names(root: object) -> list[Named]:
    defined = defined_in(root)
    return [name for name in names_in(root) if name not in defined]


def root_of(place: tree.Expr | tree.View | tree.Region) -> Named | None:
    """The variable or accessor that a place or a view lies in."""
    match place:
        case tree.Field() | tree.Index() | tree.Slice():
            return root_of(place.base)
        case tree.Element() | tree.Whole() | tree.Row():
            return place.accessor
        case tree.Alloc():
            return place.stack
        case tree.Region():
            return place.base
    return place.variable if isinstance(place, tree.Name) else None


def may_change(parameter: Named) -> bool:
    return parameter.mutable if isinstance(parameter, tree.Variable) else parameter.mode != "read"


def changed_in(root: object) -> set[Named]:
    """What it assigns to, or lets a callee change."""
    found = set[Named | None]()
    for part in walk(root):
        match part:
            case tree.Assign() | tree.Contribute() | tree.Atomic():
                found.add(root_of(part.target))
            case tree.Call() | tree.Invoke() | tree.Launch():
                callee = part.callee if isinstance(part, tree.Launch) else part.function
                pairs = zip(callee.parameters, part.arguments, strict=True)
                found |= {root_of(argument) for parameter, argument in pairs if may_change(parameter)}
            case tree.Push() | tree.Alloc():
                found.add(part.stack)
            case tree.Swap():
                found |= {part.first, part.second}
    return {name for name in found if name}


def substitute(root: Tree, changes: Mapping[Named, Named | tree.Expr]) -> Tree:
    """A variable becomes another, an expression, or the contents of a cell. An accessor becomes another."""
    known = dict(changes)

    def change(part: Part) -> Part | None:
        if isinstance(part, tree.Local):
            known[part.accessor] = replace(part.accessor, dims=rewrite(part.accessor.dims, change))
        elif isinstance(part, tree.Let) and isinstance(cell := known.get(part.variable), tree.Accessor):
            return initialisation(cell, rewrite(initial_value(part), change), part.span)
        elif isinstance(part, tree.Name) and (new := known.get(part.variable)) and not isinstance(new, tree.Variable):
            return tree.Element(part.span, part.type, new, ()) if isinstance(new, tree.Accessor) else new
        return known.get(part) if isinstance(part, Named) else None

    return rewrite(root, change) if known else root


def unused_name(name: str, taken: Collection[str]) -> str:
    count = 1
    while (candidate := f"{name}_{count}" if count > 1 else name) in taken:
        count += 1
    return candidate
