"""Turns a program's folds into `over` blocks that reduce into cells, and makes its control flow depend on formulas.

    let a = rr / sum(p[i] * q[i] for i in 0..N);        total = 0.0;
                                                        over (i in 0..N) { total += p[i] * q[i]; }
                                                        let a = rr / total;

    while rr > tolerance { ... }                        var holds = rr > tolerance;
                                                        while holds { ...;  holds = rr > tolerance; }

A fold stays in its statement if it has few terms, or if a side effect in that statement may come before it.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from math import prod

from krn.compiler.lowering.values import is_large
from krn.compiler.program import trees
from krn.compiler.program.inlining import formula_domain
from krn.compiler.program.integers import as_formula, is_formula, may_divide_by_zero, named
from krn.compiler.program.names import Names
from krn.compiler.program.trees import integer_value, name_of, number, operation
from krn.dsl import tree
from krn.dsl.arithmetic import element_identity, identity
from krn.dsl.checker.domains import not_affine
from krn.dsl.checker.untyped import element_of
from krn.dsl.limits import MAX_AXES
from krn.dsl.source import Span
from krn.dsl.traverse import Part, Tree, rewrite, uses, walk
from krn.dsl.types import BOOL, I64, Array, Complex, Scalar, Struct, Type, Value

_FEW_TERMS = 64
Out = list[tree.Statement]


def launch_folds(block: tree.Block, names: Names) -> tree.Block:
    return _Hoister(names).block(block)


def _terms(fold: tree.Fold) -> float:
    def length(range_: tree.Range) -> float:
        begin, end, step = map(integer_value, (range_.begin, range_.end, range_.step or number(1, fold.span)))
        return float("inf") if begin is None or end is None or not step else max(1, -((begin - end) // step))

    return prod(length(part) for part in walk(fold) if isinstance(part, tree.Range))


def _is_launched(part: Part) -> bool:
    is_fold = isinstance(part, tree.Fold) and not (isinstance(part.op, tree.Function) and is_large(part.type))
    return is_fold and isinstance(part, tree.Fold) and _terms(part) > _FEW_TERMS


def _has_folds(root: object) -> bool:
    return any(map(_is_launched, walk(root)))


class _Hoister:
    def __init__(self, names: Names) -> None:
        self.names = names

    def block(self, block: tree.Block) -> tree.Block:
        out: Out = []
        for statement in block:
            self.statement(statement, out)
        return tuple(out)

    def statement(self, node: tree.Statement, out: Out) -> None:
        match node:
            case tree.If():
                out += self.branch(node)
            case tree.For(span, range_, body):
                body, range_ = self.block(body), self.hoisted(range_, out)
                if trees.has_stages(body):
                    bounds = filter(None, (range_.begin, range_.end, range_.step))
                    range_ = tree.Range(range_.variable, *(as_formula(own, "bound", out) for own in bounds))
                out.append(tree.For(span, range_, body))
            case tree.While():
                self.loop(node, out)
            case tree.Over() | tree.Launch():
                out.append(node)
            case _:
                out.append(self.hoisted(node, out))

    def branch(self, node: tree.If) -> tree.Block:
        """If the host runs it, each arm becomes an `if` of its own."""
        rest = self.block(node.otherwise)
        blocks = [self.block(body) for _, body in node.arms]
        flat = trees.with_blocks(node, [*blocks, rest])
        if not trees.is_structure(flat) and not _has_folds([condition for condition, _ in node.arms]):
            return (flat,)
        for (condition, _), body in zip(reversed(node.arms), reversed(blocks), strict=True):
            out: Out = []
            condition = as_formula(self.hoisted(condition, out), "holds", out)
            rest = (*out, tree.If(node.span, ((condition, body),), rest))
        return rest

    def loop(self, node: tree.While, out: Out) -> None:
        """Loop inversion lets the test share a kernel with the statements before it."""
        body, span = self.block(node.body), node.condition.span
        if is_formula(node.condition) or not (trees.has_stages(body) or _has_folds(node.condition)):
            out.append(replace(node, body=body))
            return
        holds = tree.Variable(span, "holds", BOOL, mutable=True)
        self.statement(tree.Let(span, holds, node.condition), out)

        def tested(block: tree.Block) -> tree.Block:
            own: Out = []
            for statement in block:
                if isinstance(statement, tree.Jump) and statement.kind == "continue":
                    self.statement(tree.Assign(span, name_of(holds), node.condition), own)
                elif isinstance(statement, tree.If):
                    statement = trees.with_blocks(statement, list(map(tested, trees.blocks_of(statement))))
                own.append(statement)
            return tuple(own)

        out.append(tree.While(node.span, name_of(holds), tested((*body, tree.Jump(span, "continue")))[:-1]))

    def hoisted(self, root: Tree, out: Out) -> Tree:
        if not _has_folds(root) or _acts_early(root):
            return root

        def change(part: Part) -> Part | None:
            match part:
                case tree.Fold():
                    return self.fold(part, out) if _is_launched(part) else part
                case tree.Logical() if _has_folds(part.operands[1:]):
                    return self.conditional(_as_choice(part), out)
                case tree.Conditional() if _has_folds((part.then, part.otherwise)):
                    return self.conditional(part, out)
            return None

        return rewrite(root, change)

    def conditional(self, node: tree.Conditional, out: Out) -> tree.Expr:
        span, chosen = node.span, name_of(tree.Variable(node.span, "chosen", node.type, mutable=True))
        constant = next((arm for arm in (node.then, node.otherwise) if isinstance(arm, tree.Constant)), None)
        then, otherwise = (
            (tree.Assign(span, chosen, arm),) * (arm is not constant) for arm in (node.then, node.otherwise)
        )
        out.append(tree.Let(span, chosen.variable, constant))
        self.statement(tree.If(span, ((node.condition, then),), otherwise), out)
        return chosen

    def fold(self, node: tree.Fold, out: Out) -> tree.Expr:
        while (
            isinstance(inner := node.value, tree.Fold)
            and inner.op == node.op
            and not (node.condition or inner.identity)
        ):
            if node.op in ("argmin", "argmax"):
                break
            node = replace(inner, span=node.span, ranges=node.ranges + inner.ranges)
        span, first = node.span, self.hoisted(node.ranges[0], out)
        first = tree.Range(first.variable, *(_fixed(own, out) for own in (first.begin, first.end, first.step) if own))
        axis, prologue = _counted(first)
        domain = _domain(axis, node.ranges[1:], {first.variable} if prologue else set())
        if isinstance(node.op, tree.Function):
            assert node.identity
            reduction, type_ = _optional(node.op, node.type, span)
            start, term = (
                _struct(type_, own, tree.Constant(span, BOOL, True))
                for own in (self.hoisted(node.identity, out), node.value)
            )
        elif node.op in ("argmin", "argmax"):
            reduction, type_ = _search(node.op, node.value.type, span)
            start, term = (
                tree.Constant(span, type_, reduction.identity),
                _struct(type_, node.value, name_of(axis.variable)),
            )
        else:
            element = element_of(node.type)
            assert isinstance(element, Scalar | Complex)
            reduction, term = tree.Reduction(node.op, element_identity(node.op, element)), node.value
            start = tree.Constant(span, node.type, _spread(reduction.identity, node.type))
        program = self.names.program_at(span)
        cell = self.names.cell(tree.Variable(span, "total", start.type))
        out.append(trees.initialisation(cell, start, span))
        # The cell is a `reduce` for this block alone.
        out.append(
            tree.Alias(
                span, view := replace(cell, mode="reduce", reduction=reduction), tree.Region(span, cell), program
            )
        )
        self.names.bases[view] = cell
        update: tree.Statement = tree.Contribute(span, trees.contents(view, start.type), term)
        update = trees.when(node.condition, update) if node.condition else update
        for range_ in reversed(node.ranges[len(domain) :]):
            update = tree.For(span, range_, (update,))
        out.append(tree.Over(span, program, formula_domain(domain, out), None, (*prologue, update)))
        total = trees.contents(cell, start.type)
        if node.op not in ("argmin", "argmax"):
            return _field(total, "value") if isinstance(node.op, tree.Function) else total
        where = _field(total, "where")
        found = _at(first, where) if prologue else where
        return tree.Conditional(span, I64, operation("eq", where, I64.highest), first.end, found)


def _as_choice(node: tree.Logical) -> tree.Conditional:
    """`a && b` is `a ? b : false`. It parts before the first later operand that has a fold."""
    cut = next(at for at, operand in enumerate(node.operands) if at and _has_folds(operand))
    head, tail = (
        replace(node, operands=own) if own[1:] else own[0] for own in (node.operands[:cut], node.operands[cut:])
    )
    decided = tree.Constant(node.span, BOOL, node.op == "or")
    return tree.Conditional(node.span, BOOL, head, *((tail, decided) if node.op == "and" else (decided, tail)))


def _acts_early(root: object) -> bool:
    """Whether it has a side effect, other than that of an outermost call, which comes after its operands."""
    outermost = root.value if isinstance(root, tree.Let | tree.Discard | tree.Assign) else root
    return any(part is not outermost and _acts(part) for part in walk(root))


def _acts(part: Part) -> bool:
    if isinstance(part, tree.Call):
        return any(map(trees.may_change, part.function.parameters))
    return isinstance(part, tree.Atomic | tree.Push | tree.Alloc)


def _fixed(bound: tree.Expr, out: Out) -> tree.Expr:
    return bound if is_formula(bound) and not may_divide_by_zero(bound) else named(bound, "bound", out)


def _counted(range_: tree.Range) -> tuple[tree.Range, tree.Block]:
    """An axis for a range, and the statements that give the range's variable if it has a step."""
    begin, end, step, span = range_.begin, range_.end, range_.step, range_.variable.span
    if step is None or integer_value(step) == 1:
        return tree.Range(range_.variable, begin, end), ()

    def trips(low: tree.Expr, high: tree.Expr, sign: int) -> tree.Expr:
        known = integer_value(step)
        stride: tree.Expr = tree.Builtin(span, I64, "max", (operation("mul", step, sign), number(1, span)))
        stride = number(abs(known), span) if known else stride
        return operation("add", operation("div", operation("sub", operation("sub", high, low), 1), stride), 1)

    count, zero = (trips(begin, end, 1), trips(end, begin, -1)), number(0, span)
    if known := integer_value(step):
        length = count[known < 0]
    else:
        downward = tree.Conditional(span, I64, operation("lt", step, 0), count[1], zero)
        length = tree.Conditional(span, I64, operation("gt", step, 0), count[0], downward)
    trip = tree.Variable(span, f"{range_.variable.name}_trip", I64)
    return tree.Range(trip, zero, length), (tree.Let(span, range_.variable, _at(range_, name_of(trip))),)


def _at(range_: tree.Range, trip: tree.Expr) -> tree.Expr:
    return operation("add", range_.begin, operation("mul", trip, range_.step or 1))


def _domain(first: tree.Range, rest: tuple[tree.Range, ...], hidden: set[tree.Variable]) -> tuple[tree.Range, ...]:
    """As many ranges as can be axes. The others are loops of each work-item."""
    domain = [first]
    for range_ in rest[: MAX_AXES - 1]:
        bounds, axes = (range_.begin, range_.end), [axis.variable for axis in domain]
        is_plain = all(is_formula(own) and not not_affine(own, axes) for own in bounds)
        is_named = all(axis.name != range_.variable.name for axis in axes)
        if range_.step or not (is_plain and is_named) or may_divide_by_zero(bounds) or uses(bounds, hidden):
            break
        domain.append(range_)
    return tuple(domain)


def _spread(value: Value, type_: Type) -> Value:
    return (_spread(value, type_.indexed(1)),) * type_.shape[0] if isinstance(type_, Array) else value


def _field(base: tree.Expr, name: str) -> tree.Field:
    assert isinstance(base.type, Struct)
    return tree.Field(base.span, base.type.field(name), base, name)


def _struct(type_: Struct, *parts: tree.Expr) -> tree.Expr:
    if len(values := [part.value for part in parts if isinstance(part, tree.Constant)]) == len(parts):
        return tree.Constant(parts[0].span, type_, tuple(values))
    return tree.Construct(parts[0].span, type_, tuple(zip(dict(type_.fields), parts, strict=True)))


def _operands(type_: Struct, span: Span) -> tuple[tree.Name, tree.Name]:
    return name_of(tree.Variable(span, "first", type_)), name_of(tree.Variable(span, "second", type_))


def _function(name: str, first: tree.Name, second: tree.Name, result: tree.Expr) -> tree.Function:
    body = (tree.Jump(result.span, "return", result),)
    return tree.Function(result.span, name, (first.variable, second.variable), (), result.type, body)


@lru_cache(maxsize=64)  # so that copies of one fold are one kernel
def _search(op: str, number_type: Scalar, span: Span) -> tuple[tree.Reduction, Struct]:
    """The better value wins, and of equal ones the earlier. A NaN is neither better nor equal."""
    type_ = Struct(f"{op} of {number_type}", (("value", number_type), ("where", I64)))
    first, second = _operands(type_, span)

    def compared(op: str, name: str) -> tree.Expr:
        return operation(op, _field(second, name), _field(first, name))

    is_earlier = tree.Logical(span, BOOL, "and", (compared("eq", "value"), compared("lt", "where")))
    wins = tree.Logical(span, BOOL, "or", (compared("lt" if op == "argmin" else "gt", "value"), is_earlier))
    function = _function(op, first, second, tree.Conditional(span, type_, wins, second, first))
    return tree.Reduction(function, (identity(op.removeprefix("arg"), number_type), I64.highest)), type_


@lru_cache(maxsize=64)
def _optional(function: tree.Function, value_type: Type, span: Span) -> tuple[tree.Reduction, Struct]:
    """A share of the terms starts empty, so that the fold's identity is used once, and need be no constant."""
    type_ = Struct(f"fold of {value_type}", (("value", value_type), ("is_set", BOOL)))
    first, second = _operands(type_, span)
    call = tree.Call(span, value_type, function, (_field(first, "value"), _field(second, "value")))
    both = tree.Conditional(span, type_, _field(second, "is_set"), _struct(type_, call, _field(first, "is_set")), first)
    result = tree.Conditional(span, type_, _field(first, "is_set"), both, second)
    return tree.Reduction(_function(function.name, first, second, result), trees.zero_of(type_)), type_
