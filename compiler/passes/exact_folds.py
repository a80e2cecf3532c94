"""Recognises the `for` loops that are folds whose result is the same in any order.

Those are sums and the like of integers, `min` and `max`, and a best value so far with the counter at which it was met.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import cache

from krn.compiler import ir
from krn.compiler.traverse import (
    accesses_in,
    assigned_in,
    defined_by,
    defined_in,
    exits_of,
    expressions_of,
    has_barrier,
    place_expressions,
    rewrite,
    subexpressions,
    variables_in,
    walk,
    without_lines,
)

_EXACT_FOR_INTEGERS = frozenset({"add", "mul", "and", "or", "xor", "min", "max"})


def recognise_exact_folds(kernel: ir.Kernel) -> ir.Kernel:
    shared = {total for accumulator in kernel.accumulators for total in accumulator.totals}

    def recognised(loop: ir.Statement) -> ir.Block:
        if not isinstance(loop, ir.For) or loop.fold or exits_of(loop.body) or has_barrier(loop.body):
            return (loop,)
        own = defined_in(loop.body)
        updates = [each for each in walk(loop.body) if isinstance(each, ir.Assign) and each.var not in own]
        only_loads = all(isinstance(access, ir.Load) for access in accesses_in(loop.body))
        if not updates or not only_loads or any(update.var in shared for update in updates):
            return (loop,)
        nodes = (node for each in walk(loop.body) for expr in expressions_of(each) for node in subexpressions(expr))
        reads = Counter(node for node in nodes if isinstance(node, ir.Var))
        return _combining(loop, updates, reads) or _best_so_far(loop, updates, reads) or (loop,)

    return replace(kernel, body=rewrite(kernel.body, recognised))


def _operator(update: ir.Assign) -> str | None:
    match update.value:
        case ir.Op(op, (a, b)) if update.var in (a, b) and op in _EXACT_FOR_INTEGERS:
            return op if op in ("min", "max") or not update.var.type.is_float else None
    return None


def _combining(loop: ir.For, updates: list[ir.Assign], reads: Counter[ir.Var]) -> ir.Block:
    """`count += e`, where nothing else reads `count`."""
    op, *others = {_operator(update) for update in updates}
    counts = Counter(update.var for update in updates)
    if op is None or others or any(reads[var] != count for var, count in counts.items()):
        return ()
    return (replace(loop, fold=ir.Fold(op, tuple(counts))),)


def _best_so_far(loop: ir.For, updates: list[ir.Assign], reads: Counter[ir.Var]) -> ir.Block:
    """`if e < best { best = e; at = k; }`. Without `at`, the loop gets one, as 0.0 and -0.0 tie."""
    for test in walk(loop.body):
        if not isinstance(test, ir.If) or test.otherwise:
            continue
        if {each for each in without_lines(test.then) if not isinstance(each, ir.Let | ir.Load | ir.Require)} != {
            *updates
        }:
            continue
        values = {update.var: update.value for update in updates}
        match test.condition:
            case ir.Op("lt" | "gt" as op, (a, b)) if len(values) == len(updates):
                term, best, is_least = (b, a, op == "gt") if a in values else (a, b, op == "lt")
            case _:
                return ()
        if not isinstance(best, ir.Var) or not _is_same(loop, values.pop(best, None), term) or reads[best] != 1:
            return ()
        fold = "argmin" if is_least else "argmax"
        if not values:
            at = ir.Var("at", loop.var.type, mutable=True)
            noted = replace(test, then=(*test.then, ir.Assign(at, loop.var)))
            body = rewrite(loop.body, lambda each: (noted if each == test else each,))  # noqa: B023
            return ir.Let(at, loop.begin), replace(loop, body=body, fold=ir.Fold(fold, (best, at)))
        (at, position), *others = values.items()
        if others or reads[at] or position is not loop.var or _is_in_inner_loop(loop, test):
            return ()
        return (replace(loop, fold=ir.Fold(fold, (best, at))),)
    return ()


def _is_in_inner_loop(loop: ir.For, test: ir.If) -> bool:
    return any(isinstance(inner, ir.For | ir.Loop) and test in walk(inner.body) for inner in walk(loop.body))


def _is_same(loop: ir.For, a: ir.Expr | None, b: ir.Expr) -> bool:
    """Two loads of one element count as one, since the loop stores nothing."""
    definitions = {var: each for each in walk(loop.body) if (var := defined_by(each)) and not var.mutable}
    changing = assigned_in(loop.body)

    @cache
    def same(a: ir.Expr, b: ir.Expr) -> bool:
        if a == b:
            return variables_in(a).isdisjoint(changing)
        if isinstance(a, ir.Op) and isinstance(b, ir.Op):
            return (a.name, a.type) == (b.name, b.type) and all(map(same, a.args, b.args))
        match [definitions.get(own) if isinstance(own, ir.Var) else None for own in (a, b)]:
            case ir.Let(_, value), _:
                return same(value, b)
            case _, ir.Let(_, value):
                return same(a, value)
            case ir.Require() as first, ir.Require() as second:
                return same(first.condition, second.condition)
            case ir.Load(_, first), ir.Load(_, second) if (first.memory, first.path) == (second.memory, second.path):
                return all(map(same, place_expressions(first), place_expressions(second)))
        return False

    return a is not None and (a == b or same(a, b))
