"""Turns each `ir.Update` into a plain store where work-items keep apart, and into an indivisible update elsewhere.

| The memory's accesses | Become |
|---|---|
| Only updates of a buffer, with one operator | `ir.Reduce`, so that a back end may use private copies |
| Others too | `ir.Atomic` |
| An update by a user's function | A compare-and-swap loop |
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.analysis.injective import Injectivity
from krn.compiler.passes.dead_code import remove_dead_code
from krn.compiler.traverse import MemoryAccess, accesses_in, expressions_of, map_blocks, rewrite, variables_in, walk
from krn.compiler.writer import Writer
from krn.dsl.types import Complex, ElementType, Scalar


def updates_in(block: ir.Block) -> dict[ir.Memory, list[ir.Update]]:
    found: dict[ir.Memory, list[ir.Update]] = {}
    for access in accesses_in(block):
        if isinstance(access, ir.Update):
            found.setdefault(access.place.memory, []).append(access)
    return found


def store_injective_updates(kernel: ir.Kernel) -> ir.Kernel:
    """Settles the memories whose indices alone keep the updates apart."""
    if not (updates := updates_in(kernel.body)):
        return kernel
    injectivity = Injectivity(kernel)
    apart = [memory for memory, own in updates.items() if injectivity.holds_for([each.place for each in own])]
    return replace(kernel, body=_stored(kernel.body, apart))


def _stored(block: ir.Block, apart: Collection[ir.Memory]) -> ir.Block:
    def stored(update: ir.Statement) -> ir.Block:
        is_apart = isinstance(update, ir.Update) and update.place.memory in apart
        return (ir.Store(update.place, update.value) if isinstance(update, ir.Update) and is_apart else update,)

    return rewrite(block, stored)


def lower_updates(kernel: ir.Kernel, apart: Collection[int]) -> ir.Kernel:
    """`apart` numbers memories in the order of `updates_in`."""
    if not (memories := list(updates_in(kernel.body))):
        return kernel
    body = _indivisible(_stored(kernel.body, [memories[number] for number in apart]))
    reduced = {} if kernel.aliased else only_operators(kernel)
    reduced = {memory: op for memory, op in reduced.items() if memories.index(memory) not in apart}

    def deferred(statement: ir.Statement) -> ir.Block:
        if isinstance(statement, ir.Atomic) and statement.place.memory in reduced:
            return (ir.Reduce(statement.op, statement.place, *statement.operands),)
        return (statement,)

    return replace(kernel, body=rewrite(remove_dead_code(body), deferred))


def only_operators(kernel: ir.Kernel) -> dict[ir.Memory, str]:
    """The buffers that the kernel touches only by updates with one built-in operator."""
    uses: dict[ir.Memory, set[str | None]] = {memory: set() for memory in updates_in(kernel.body)}
    for access in accesses_with_updates(kernel) if uses else ():
        uses.get(access.place.memory, set()).add(access.op if isinstance(access, ir.Atomic) else None)
    return _with_one_operator(uses)


def accesses_with_updates(kernel: ir.Kernel) -> list[MemoryAccess]:
    """With an `ir.Atomic` for each update, and without the loads that only fed one."""
    return list(accesses_in(remove_dead_code(_indivisible(kernel.body))))


def reducing_atomics(kernel: ir.Kernel) -> dict[ir.Memory, str]:
    """The buffers that the kernel touches only by atomics with one operator, whose results nothing uses."""
    if not any(isinstance(access, ir.Atomic) for access in accesses_in(kernel.body)):
        return {}
    body = remove_dead_code(kernel.body)
    used = {var for statement in walk(body) for var in variables_in(*expressions_of(statement))}
    uses: dict[ir.Memory, set[str | None]] = {}
    for access in accesses_in(body):
        op = access.op if isinstance(access, ir.Atomic) and access.var not in used else None
        uses.setdefault(access.place.memory, set()).add(op)
    return _with_one_operator(uses)


def _with_one_operator(uses: dict[ir.Memory, set[str | None]]) -> dict[ir.Memory, str]:
    single = {memory: ops.pop() for memory, ops in uses.items() if len(ops) == 1 and memory.space == ir.Space.BUFFER}
    return {memory: op for memory, op in single.items() if op in ir.UPDATE_OPERATORS and can_reduce(memory.element, op)}


def can_reduce(element: ElementType, op: str) -> bool:
    """Whether private copies can take a built-in operator."""
    return op == "add" if isinstance(element, Complex) else isinstance(element, Scalar)


def _indivisible(block: ir.Block) -> ir.Block:
    result: list[ir.Statement] = []
    for statement in block:
        if not isinstance(statement, ir.Update):
            result.append(map_blocks(statement, _indivisible))
        elif statement.op in ir.UPDATE_OPERATORS:
            old = ir.Var("old", statement.value.type)
            result.append(ir.Atomic(old, statement.op, statement.place, (statement.term,)))
        elif statement.op == ir.STRUCT_FUNCTION:
            result.append(ir.Store(statement.place, statement.value))
        else:
            loads = {each.var: at for at, each in enumerate(result) if isinstance(each, ir.Load)}
            assert isinstance(statement.term, ir.Var)
            at = loads[statement.term]
            result[at:] = _swap_loop(statement, statement.term, tuple(result[at + 1 :]))
    return tuple(result)


def _swap_loop(update: ir.Update, old: ir.Var, function: ir.Block) -> ir.Block:
    out, type_, place = Writer(), old.type, update.place

    def bits(value: ir.Expr) -> ir.Expr:
        return build.bitcast(value, type_.word) if type_.is_float else value

    zero = build.const(0, type_)
    first = out.atomic("load", type_, place) if type_.bits >= 32 else out.atomic("cas", type_, place, zero, zero)
    seen = out.let("seen", first, mutable=True)
    with out.repeating(always_ends=True) as done:
        out.emit(ir.Let(old, seen), *function)
        found = out.atomic("cas", type_, place, old, update.value)
        out.emit(ir.If(build.op("eq", bits(found), bits(old)), (done,)), ir.Assign(seen, found))
    return out.draft.block
