"""Replaces each `Require` by a test, or by nothing. A work-item keeps its first fault, and reports it as it ends."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace

from krn.compiler import arguments, build, ir, records
from krn.compiler.checks.spinning import stop_spinning
from krn.compiler.lowering.services import word, words
from krn.compiler.lowering.values import private_array
from krn.compiler.traverse import map_bodies, rewrite, walk
from krn.compiler.writer import Writer
from krn.dsl.types import BOOL, U64

RECORD = words(arguments.FAULTS, U64, records.FAULT_WORDS)
FAULTED = ir.Var("faulted", BOOL, mutable=True)


def trust(kernel: ir.Kernel, checked: Container[int] = ()) -> ir.Kernel:
    """Takes all but the `checked` sites for granted."""

    def trusted(statement: ir.Statement) -> ir.Block:
        is_trusted = isinstance(statement, ir.Require) and statement.site not in checked
        return (ir.Let(statement.var, ir.TRUE) if isinstance(statement, ir.Require) and is_trusted else statement,)

    return map_bodies(kernel, lambda block: rewrite(block, trusted))


def insert_checks(kernel: ir.Kernel, outranking: Container[int]) -> ir.Kernel:
    """For the `Require`s that are left. A fault at one of the `outranking` sites is reported before any other."""
    # Only the body belongs to a work-item, so all else just keeps its guards.
    guarded = map_bodies(replace(kernel, body=()), lambda block: rewrite(block, _guard))
    kernel = replace(guarded, body=kernel.body, buffers=(*kernel.buffers, RECORD))
    required = [statement for statement in walk(kernel.body) if isinstance(statement, ir.Require)]
    if not required:
        return kernel
    launch_id = next(scalar for scalar in kernel.scalars if scalar.name == arguments.LAUNCH_ID)
    # In memory, so that it takes no registers from the work-items that never fault.
    length = 1 + max(len(each.evidence) for each in required)
    evidence = private_array("fault", U64, (length,))

    def claim(out: Writer) -> ir.Expr:
        return out.atomic("cas", U64, word(RECORD, records.FAULT_OWNER), build.const(0, U64), launch_id)

    def poll(out: Writer) -> ir.Expr:
        return build.op("ne", out.atomic("load", U64, word(RECORD, records.FAULT_OWNER)), 0)

    body, is_polled = stop_spinning(kernel, FAULTED, poll)

    def checked(statement: ir.Statement) -> ir.Block:
        if not isinstance(statement, ir.Require):
            return (statement,)
        out = Writer()
        out.emit(*_guard(statement))
        values = [build.const(statement.site), *statement.evidence]
        values += [build.ZERO] * (length - len(values))
        with out.when(build.negate(statement.var), rare=True):
            first = build.negate(FAULTED)
            out.emit(*(ir.Store(word(evidence, k, first), build.cast(value, U64)) for k, value in enumerate(values)))
            out.emit(ir.Assign(FAULTED, ir.TRUE))
            if is_polled:
                claim(out)
        return out.draft.block

    out = Writer()
    out.emit(ir.Let(FAULTED, ir.FALSE), ir.Allocate(evidence), *rewrite(body, checked))
    with out.when(FAULTED, rare=True):
        _report(out, kernel, evidence, launch_id, claim, sorted({r.site for r in required if r.site in outranking}))
    return replace(kernel, body=out.draft.block)


def _guard(statement: ir.Statement) -> ir.Block:
    return (ir.Let(statement.var, statement.condition) if isinstance(statement, ir.Require) else statement,)


def _report(
    out: Writer,
    kernel: ir.Kernel,
    evidence: ir.Memory,
    launch_id: ir.Var,
    claim: Callable[[Writer], ir.Expr],
    outranking: list[int],
) -> None:
    owner = claim(out)
    with out.when(build.op("or", build.op("eq", owner, 0), build.op("eq", owner, launch_id))):
        out.atomic("add", U64, word(RECORD, records.FAULT_COUNT), build.const(1, U64))
        lowness = build.sub(build.const(records.MAX_WORK_ITEMS), build.item_number(kernel.axes))
        key = build.op("shl", build.cast(lowness, U64), records.PIECE_BITS)
        if outranking:
            # Race sites are numbered last.
            outranks = build.op("ge", out.load("site", U64, word(evidence, 0)), outranking[0])
            key = build.op("or", key, build.select(outranks, build.const(records.OUTRANKS, U64), 0))
        key = out.named("key", key)
        best = out.atomic("max", U64, word(RECORD, records.FAULT_PIECES), key)
        pieces = build.mul(evidence.extents[0], records.PIECES_PER_VALUE)
        with out.when(build.op("le", best, key)), out.counting(pieces) as k:
            value = out.load("value", U64, ir.Place(evidence, (build.op("div", k, records.PIECES_PER_VALUE),)))
            shift = build.mul(build.op("mod", k, records.PIECES_PER_VALUE), records.PIECE_BITS)
            piece = build.op("and", build.op("shr", value, shift), (1 << records.PIECE_BITS) - 1)
            target = ir.Place(RECORD, (build.add(k, records.FAULT_PIECES),))
            out.atomic("max", U64, target, build.op("or", key, piece))
