"""Walking and rewriting the IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

from krn.compiler import build, ir

ExprRewrite = Callable[[ir.Expr], ir.Expr]
MemoryAccess = ir.Load | ir.Store | ir.Atomic | ir.Reduce


# Expressions


def subexpressions(expr: ir.Expr) -> Iterator[ir.Expr]:
    pending = [expr]
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, ir.Op):
            pending += reversed(node.args)


def has_more_nodes(expr: ir.Expr, count: int) -> bool:
    return next(islice(subexpressions(expr), count, None), None) is not None


def variables_in(*exprs: ir.Expr) -> set[ir.Var]:
    return {node for expr in exprs for node in subexpressions(expr) if isinstance(node, ir.Var)}


def transform(expr: ir.Expr, function: ExprRewrite) -> ir.Expr:
    """Apply `function` to each node, operands first, and fold what changes."""
    if isinstance(expr, ir.Op):
        args = [transform(arg, function) for arg in expr.args]
        if any(new is not old for new, old in zip(args, expr.args, strict=True)):
            expr = build.op(expr.name, *args, type_=expr.type)
    return function(expr)


def substitute(expr: ir.Expr, values: Mapping[ir.Var, ir.Expr]) -> ir.Expr:
    if isinstance(expr, ir.Op):
        args = [substitute(arg, values) for arg in expr.args]
        if any(new is not old for new, old in zip(args, expr.args, strict=True)):
            return build.op(expr.name, *args, type_=expr.type)
    return values.get(expr, expr) if isinstance(expr, ir.Var) else expr


# One statement


def place_expressions(place: ir.Place) -> tuple[ir.Expr, ...]:
    return (*place.indices, *(step for step in place.path if not isinstance(step, str)), place.when)


def map_place(place: ir.Place, function: ExprRewrite) -> ir.Place:
    path = tuple(step if isinstance(step, str) else function(step) for step in place.path)
    return ir.Place(place.memory, tuple(map(function, place.indices)), path, function(place.when), place.site)


def expressions_of(statement: ir.Statement) -> tuple[ir.Expr, ...]:
    """What the statement itself evaluates, without its blocks and without its memory's strides."""
    match statement:
        case ir.Let() | ir.Assign() | ir.Collective():
            return (statement.value,)
        case ir.Load():
            return place_expressions(statement.place)
        case ir.Update():
            return (*place_expressions(statement.place), statement.value, statement.term)
        case ir.Store() | ir.Reduce():
            return (*place_expressions(statement.place), statement.value)
        case ir.Atomic():
            return (*place_expressions(statement.place), *statement.operands)
        case ir.If():
            return (statement.condition,)
        case ir.For():
            return (statement.begin, statement.end)
        case ir.Require():
            return (statement.condition, *statement.evidence)
        case ir.Allocate() | ir.Loop() | ir.Scope() | ir.Exit() | ir.Barrier() | ir.Line():
            return ()


def map_expressions(statement: ir.Statement, function: ExprRewrite) -> ir.Statement:
    """Replace each of `expressions_of(statement)`."""
    match statement:
        case ir.Let() | ir.Assign():
            return type(statement)(statement.var, function(statement.value))
        case ir.Collective():
            return replace(statement, value=function(statement.value))
        case ir.Load():
            return replace(statement, place=map_place(statement.place, function))
        case ir.Update(place, value, op, term):
            return ir.Update(map_place(place, function), function(value), op, function(term))
        case ir.Store() | ir.Reduce():
            return replace(statement, place=map_place(statement.place, function), value=function(statement.value))
        case ir.Atomic(var, op, place, operands):
            return ir.Atomic(var, op, map_place(place, function), tuple(map(function, operands)))
        case ir.If():
            return replace(statement, condition=function(statement.condition))
        case ir.For():
            return replace(statement, begin=function(statement.begin), end=function(statement.end))
        case ir.Require(var, site, condition, evidence):
            return ir.Require(var, site, function(condition), tuple(map(function, evidence)))
        case ir.Allocate() | ir.Loop() | ir.Scope() | ir.Exit() | ir.Barrier() | ir.Line():
            return statement


def blocks_of(statement: ir.Statement) -> tuple[ir.Block, ...]:
    if isinstance(statement, ir.If):
        return (statement.then, statement.otherwise)
    return (statement.body,) if isinstance(statement, ir.For | ir.Loop | ir.Scope) else ()


def map_blocks(statement: ir.Statement, function: Callable[[ir.Block], ir.Block]) -> ir.Statement:
    if isinstance(statement, ir.If):
        then, otherwise = function(statement.then), function(statement.otherwise)
        return ir.If(statement.condition, then, otherwise, statement.rare, statement.kept)
    if isinstance(statement, ir.For | ir.Loop | ir.Scope):
        return replace(statement, body=function(statement.body))
    return statement


def defined_by(statement: ir.Statement) -> ir.Var | None:
    if isinstance(statement, ir.Let | ir.Load | ir.Atomic | ir.For | ir.Collective | ir.Require):
        return statement.var
    return None


# Blocks


def walk(block: ir.Block) -> Iterator[ir.Statement]:
    """Every statement at any depth, in the order of the text."""
    pending = list(reversed(block))
    while pending:
        statement = pending.pop()
        yield statement
        for inner in reversed(blocks_of(statement)):
            pending += reversed(inner)


def usual_statements(block: ir.Block) -> list[ir.Statement]:
    """At any depth, but for those on a fault's path."""
    found: list[ir.Statement] = []
    for statement in block:
        found.append(statement)
        for inner in blocks_of(statement)[isinstance(statement, ir.If) and statement.rare :]:
            found += usual_statements(inner)
    return found


def is_fault_path(statement: ir.Statement) -> bool:
    """Whether a pass may leave it to another copy of the code."""
    return isinstance(statement, ir.If) and statement.rare and not statement.kept


def is_seldom(statement: ir.Statement) -> bool:
    """Whether it is a branch that estimates of cost should leave out: a fault's path, or the look-up of a ghost."""
    if not isinstance(statement, ir.If):
        return False
    loads = (own for own in statement.then if isinstance(own, ir.Load))
    return statement.rare or any(isinstance(own.place.memory, ir.GhostTable) for own in loads)


def without_lines(block: ir.Block) -> ir.Block:
    return tuple(statement for statement in block if not isinstance(statement, ir.Line))


def perfect_nest(loop: ir.For) -> list[ir.For]:
    """The loop, and each that is all the body of the one before."""
    match without_lines(loop.body):
        case [ir.For() as inner]:
            return [loop, *perfect_nest(inner)]
    return [loop]


def accesses_in(block: ir.Block) -> Iterator[MemoryAccess]:
    return (statement for statement in walk(block) if isinstance(statement, MemoryAccess))


def assigned_in(block: ir.Block) -> set[ir.Var]:
    return {statement.var for statement in walk(block) if isinstance(statement, ir.Assign)}


def defined_in(block: ir.Block) -> set[ir.Var]:
    return {var for var in map(defined_by, walk(block)) if var}


def changing_in(loop: ir.For | ir.Loop) -> set[ir.Var]:
    """The variables that may have another value in each turn."""
    return defined_in((loop,)) | assigned_in(loop.body)


def used_in(block: ir.Block) -> set[ir.Var]:
    return variables_in(*(expr for statement in walk(block) for expr in expressions_of(statement)))


def exits_of(block: ir.Block) -> set[ir.Label]:
    """The labels outside the block that it may leave for."""
    statements = list(walk(block))
    inner = {statement.label for statement in statements if isinstance(statement, ir.Scope)}
    return {statement.label for statement in statements if isinstance(statement, ir.Exit)} - inner


def has_barrier(block: ir.Block) -> bool:
    return any(isinstance(statement, ir.Barrier | ir.Collective) for statement in walk(block))


def size(block: ir.Block) -> int:
    return sum(not isinstance(statement, ir.Line) for statement in walk(block))


def rewrite(block: ir.Block, function: Callable[[ir.Statement], Iterable[ir.Statement]]) -> ir.Block:
    """Replace each statement by any number of others, after doing so inside it."""
    result: list[ir.Statement] = []
    for statement in block:
        result += function(map_blocks(statement, lambda inner: rewrite(inner, function)))
    return tuple(result)


def rewrite_expressions(block: ir.Block, function: ExprRewrite) -> ir.Block:
    """Replace every whole expression, at any depth."""
    return rewrite(block, lambda statement: (map_expressions(statement, function),))


def clone(block: ir.Block, values: Mapping[ir.Var, ir.Expr] | None = None) -> ir.Block:
    """A copy with its own variables, labels and private arrays, and with `values` for variables from outside.

    A variable that the block assigns may be given another variable as its value.
    """
    renamed: dict[ir.Var, ir.Expr] = dict(values or {})
    labels: dict[ir.Label, ir.Label] = {}
    memories: dict[ir.Memory, ir.Memory] = {}
    for statement in walk(block):
        if (var := defined_by(statement)) is not None:
            renamed[var] = replace(var)
        elif isinstance(statement, ir.Scope):
            labels[statement.label] = replace(statement.label)
        elif isinstance(statement, ir.Allocate):
            memories[statement.memory] = replace(statement.memory)

    def variable(var: ir.Var) -> ir.Var:
        new = renamed.get(var, var)
        assert isinstance(new, ir.Var)
        return new

    def copy(statement: ir.Statement) -> Iterable[ir.Statement]:
        statement = map_expressions(statement, lambda expr: substitute(expr, renamed))
        if isinstance(statement, ir.Let | ir.Assign | ir.Load | ir.Atomic | ir.For | ir.Collective | ir.Require):
            statement = replace(statement, var=variable(statement.var))
        if isinstance(statement, MemoryAccess) and statement.place.memory in memories:
            statement = replace(statement, place=replace(statement.place, memory=memories[statement.place.memory]))
        elif isinstance(statement, ir.Scope | ir.Exit):
            statement = replace(statement, label=labels.get(statement.label, statement.label))
        elif isinstance(statement, ir.Allocate):
            statement = ir.Allocate(memories[statement.memory])
        elif isinstance(statement, ir.For) and statement.fold:
            totals = tuple(map(variable, statement.fold.totals))
            statement = replace(statement, fold=replace(statement.fold, totals=totals))
        return (statement,)

    return rewrite(block, copy)


def map_bodies(kernel: ir.Kernel, function: Callable[[ir.Block], ir.Block]) -> ir.Kernel:
    """Apply a pass to the body, the stages beside it or in its pipeline, and each accumulator's `merge`."""
    return replace(
        kernel,
        body=function(kernel.body),
        stages=tuple(replace(stage, body=function(stage.body)) for stage in kernel.stages),
        pipeline=kernel.pipeline and kernel.pipeline.with_bodies(function),
        accumulators=tuple(replace(each, merge=function(each.merge)) for each in kernel.accumulators),
    )


def replace_memories(kernel: ir.Kernel, memories: Mapping[ir.Memory, ir.Memory]) -> ir.Kernel:
    def moved(place: ir.Place) -> ir.Place:
        return replace(place, memory=memories[place.memory]) if place.memory in memories else place

    def access(statement: ir.Statement) -> ir.Block:
        return (replace(statement, place=moved(statement.place)) if isinstance(statement, MemoryAccess) else statement,)

    kernel = replace(
        kernel,
        buffers=tuple(memories.get(memory, memory) for memory in kernel.buffers),
        locals=tuple(memories.get(memory, memory) for memory in kernel.locals),
        accumulators=tuple(replace(each, places=tuple(map(moved, each.places))) for each in kernel.accumulators),
    )
    return map_bodies(kernel, lambda block: rewrite(block, access))
