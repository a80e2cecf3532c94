"""What a kernel demands of a launch's integers. Python, programs and the export all take it from here."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from krn.compiler.formula import Formula, Values, describe, evaluate, is_surely_true, operands_of, substituted
from krn.compiler.program.host import Guard
from krn.compiler.records import MAX_WORK_ITEMS
from krn.compiler.signature import Signature
from krn.dsl.source import Span


def lengths_of(signature: Signature) -> tuple[Formula, ...]:
    """Of the domain's axes."""
    return tuple(end if begin == 0 else ("sub", end, begin) for begin, end in signature.domain)


def is_empty(signature: Signature) -> Formula:
    """Whether the domain is."""
    return ("or", 0, *(("le", end, begin) for begin, end in signature.domain))


def guards_of(signature: Signature) -> tuple[Guard, ...]:
    """In order: each may count on those before it. Their texts follow the kernel's name."""
    found = {guard.condition: guard for guard in reversed(list(_guards(signature)))}
    return tuple(guard for guard in reversed(found.values()) if not is_surely_true(guard.condition))


def _guards(signature: Signature) -> Iterator[Guard]:
    span, empty = signature.span, is_empty(signature)
    for accessor in signature.accessors:
        if accessor.mode != "push":
            yield from shape_guards(accessor.name, accessor.dims, span)
    slopes = (slope for bounds in signature.bounds for slope in bounds.slopes)
    for formula in (*(bound for axis in signature.domain for bound in axis), *slopes):
        yield from division_guards(formula, span)
    with_work = [Guard(("ge", own, 0), (f"{own} is a length, but is ", ""), (own,), span) for own in signature.symbols]
    with_work += _domain_guards(signature)
    for name, dims in signature.local_arrays:
        with_work += shape_guards(f"local array {name}", dims, span)
    yield from (replace(guard, condition=("or", guard.condition, empty)) for guard in with_work)


def _domain_guards(signature: Signature) -> Iterator[Guard]:
    lengths = lengths_of(signature)
    for axis, (length, size) in enumerate(zip(lengths, signature.group or (), strict=False)):
        advice = f"run over round_up({describe(signature.domain[axis][1])}, {size}) and guard the rest"
        text = (
            f"axis {axis} of the domain has ",
            f" work-items, which is not a multiple of the group's {size}; {advice}",
        )
        yield Guard(("eq", ("mod", length, size), 0), text, (length,), signature.span)
    what, items = "the box around the domain" if signature.bounds else "the domain", ("mul", 1, *lengths)
    text = f"{what} has ", f" work-items, but the limit is {MAX_WORK_ITEMS}"
    yield Guard(("le", items, MAX_WORK_ITEMS), text, (items,), signature.span)


def shape_guards(name: str, dims: tuple[Formula, ...], span: Span) -> Iterator[Guard]:
    for axis, dim in enumerate(dims):
        yield from division_guards(dim, span)
        text = f"axis {axis} of {name} has the negative length {describe(dim)} = ", ""
        yield Guard(("ge", dim, 0), text, (dim,), span)


def division_guards(formula: Formula, span: Span) -> Iterator[Guard]:
    if divisors := list(_nonzero_divisors(formula)):
        yield Guard(("and", 1, *divisors), (f"{describe(formula)} divides by zero",), (), span, "division-by-zero")


def _nonzero_divisors(formula: Formula) -> Iterator[Formula]:
    if not isinstance(formula, tuple):
        return
    operands = operands_of(formula)
    if formula[0] == "select":
        condition, then, otherwise = operands
        yield from _nonzero_divisors(condition)
        yield from (("select", condition, own, 1) for own in _nonzero_divisors(then))
        yield from (("select", condition, 1, own) for own in _nonzero_divisors(otherwise))
        return
    for operand in operands:
        yield from _nonzero_divisors(operand)
    if formula[:2] in (("typed", "div"), ("typed", "mod")) and not is_surely_true(own := ("ne", operands[1], 0)):
        yield own


def with_scalars(guard: Guard, scalars: Mapping[str, Formula]) -> Guard:
    values = tuple(substituted(value, scalars) for value in guard.values)
    return replace(guard, condition=substituted(guard.condition, scalars), values=values)


def message_of(guard: Guard, values: Values) -> str:
    numbers = (*(str(evaluate(value, values)) for value in guard.values), "")
    return "".join(piece + number for piece, number in zip(guard.text, numbers, strict=True))
