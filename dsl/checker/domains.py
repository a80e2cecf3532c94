"""A kernel's domain, whose bounds follow from the launch and from the earlier axes."""

from __future__ import annotations

from collections.abc import Collection

from krn.dsl import syntax, tree
from krn.dsl.checker.expressions import Expressions
from krn.dsl.checker.parameters import known_at_launch
from krn.dsl.limits import MAX_AXES
from krn.dsl.mistakes import mistake
from krn.dsl.traverse import uses
from krn.dsl.types import I64

_BOUND = "a domain's bound"


def domain(checker: Expressions, node: syntax.Routine | syntax.Over) -> tuple[tree.Range, ...]:
    ranges, axes = [], list[tree.Variable]()
    for written in node.domain:
        with checker.body.mistakes:
            range_ = checker.range(written, checker.scope)
            axes.append(range_.variable)
            if len(axes) == MAX_AXES + 1:
                raise mistake(f"a domain has at most {MAX_AXES} axes", written.span)
            if written.step:
                raise mistake("a domain has no step", written.step.span, "multiply the variable instead")
            for bound in (range_.begin, range_.end):
                if _moves(checker, bound, axes) and node.group:
                    message = "with groups, a domain's bound cannot use an earlier axis"
                    raise mistake(message, bound.span, "run over a box, and guard the work with `if`")
            ranges.append(range_)
    return tuple(ranges)


def _moves(checker: Expressions, bound: tree.Expr, axes: Collection[tree.Variable]) -> bool:
    """Whether it uses an axis."""
    if wrong := not_affine(bound, axes):
        hint = "run over a box and guard the work with `if`, or use a `for` loop for this axis"
        raise mistake(f"{_BOUND} must be affine in the earlier axes, as `2 * i + 1` is", wrong.span, hint)
    if not checker.body.is_over_block:
        checker.body.launch_values.update(axes)
        try:
            known_at_launch(checker, bound, _BOUND)
        finally:
            checker.body.launch_values.difference_update(axes)
    return uses(bound, axes)


def not_affine(bound: tree.Expr, axes: Collection[tree.Variable]) -> tree.Expr | None:
    """The part that uses an axis other than in sums, in multiples, and under `min`, `max` and a constant divisor."""
    if isinstance(bound, tree.Name) or not uses(bound, axes):
        return None
    match bound:
        case tree.Builtin(_, type_, "neg" | "min" | "max" | "clamp", operands) if type_ == I64:
            pass
        case tree.Chain(_, type_, first, links) if type_ == I64:
            moves, operands = uses(first, axes), (first, *(link.operand for link in links))
            for link in links:
                also = uses(link.operand, axes)
                divisor = link.operand.value if isinstance(link.operand, tree.Constant) else None
                is_monotonic = link.op in ("add", "sub") or (link.op == "mul" and not (moves and also))
                if (moves or also) and not is_monotonic and not (link.op == "div" and _is_positive(divisor)):
                    return bound
                moves |= also
        case _:
            return bound
    return next(filter(None, (not_affine(operand, axes) for operand in operands)), None)


def _is_positive(value: object) -> bool:
    return isinstance(value, int) and value > 0
