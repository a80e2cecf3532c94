"""Atomics and collectives as calls: the hardware's own where it has them, else functions from the prelude."""

from __future__ import annotations

from functools import partial

from krn.backends.cfamily.expressions import Code, Expressions
from krn.backends.cfamily.unit import Unit, unsigned
from krn.compiler import build, ir
from krn.dsl.types import Scalar


def _combined(unit: Unit, op: str, type_: Scalar) -> str:
    """`op` on two variables named `a` and `b`."""
    a, b = ir.Var("a", type_), ir.Var("b", type_)
    return Expressions(unit, {a: "a", b: "b"}, {}).text(b if op == "exchange" else build.combined(op, a, b))


def _native(unit: Unit, op: str, type_: Scalar) -> str | None:
    atomics = unit.dialect.atomics
    return atomics.get(f"{op}:{type_}") or (atomics.get(f"{op}:{type_.bits}") if type_.is_integer else None)


def atomic(unit: Unit, op: str, type_: Scalar, space: ir.Space, address: str, operands: list[str]) -> str:
    """A call that gives the old value."""
    if type_.bits == 64:
        unit.features.add("atomics64")
    if native := _native(unit, op, type_):
        return native.format(address, *operands, type=type_.name)
    atomics, word, expressions = unit.dialect.atomics, unsigned(type_, 32), Expressions(unit, {}, {})
    load = atomics[f"load:{word}"].format("word")
    cas = atomics[f"cas:{word.bits}"].format("word", "seen", "wanted", type=word.name)
    define = partial(unit.helper, name=f"atomic_{op}_{space.value}", type_=type_, word=word)
    define = partial(define, pointer=unit.dialect.pointers[space.value])
    if type_.bits < 32:
        combined = "a == expected ? b : a" if op == "cas" else _combined(unit, op, type_)
        function = define("short_atomic", load=load, cas=cas, combined=combined, compares=op == "cas")
    else:
        define = partial(define, from_bits=expressions.bitcast(Code("seen"), word, type_).text)
        to_bits = expressions.bitcast(Code("{}"), type_, word).text
        if op == "load":
            function = define("atomic_load", load=load)
        elif op == "cas":
            function = define("float_cas", cas=cas, to_bits=to_bits)
        else:
            flushing = atomics.get(f"flushing {op}:{type_}", "").format("address", "b")
            combined = _combined(unit, op, type_)
            function = define("atomic", load=load, cas=cas, to_bits=to_bits, combined=combined, flushing=flushing)
    return f"{function}({', '.join([address, *operands])})"


def warp_add(unit: Unit, type_: Scalar, address: str, value: str) -> str:
    """An integer `add` at an address that all threads agree on, as one atomic for each warp."""
    word = unsigned(type_)
    return f"({type_}){unit.helper('warp_add', 'warp_add', word)}(({word}*){address}, {value})"


def collective(unit: Unit, statement: ir.Collective, threads: int) -> str:
    """A function of the thread's value and, without shuffles, a local array with an element for each thread."""
    type_, scan = statement.value.type, statement.op == "scan"
    op = "add" if scan else statement.op
    combine = unit.helper("combine", f"combine_{op}", type_, combined=_combined(unit, op, type_))
    macro = "shuffled_collective" if unit.dialect.shuffles else "collective"
    return unit.helper(macro, f"group_{statement.op}", type_, combine=combine, scan=scan, threads=threads)
