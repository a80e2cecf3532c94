"""A program's host IR as text, a statement to a line."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from krn.compiler.formula import Formula, Values, describe, names_in, operands_of, substituted
from krn.compiler.program import host
from krn.compiler.program.facts import Facts
from krn.compiler.signature import SMALL


def program_text(program: host.Program) -> str:
    lines: list[str] = []
    for title, block in (("checks", program.checks), ("body", program.body)):
        lines += [f"{title}:", *_lines(block, program, 1)] * bool(block)
    return "\n".join(lines)


def kernel_names(program: host.Program) -> list[str]:
    """All different: one that is not alone, or that is named after the program, has its number added."""
    names = [own.name for own in program.kernels]
    taken, found = {program.signature.name, *names}, []
    for number, name in enumerate(names):
        if name == program.signature.name or names.count(name) > 1:
            while (name := f"{name}_{number}") in taken:
                pass
            taken.add(name)
        found.append(name)
    return found


def steps_of(
    program: host.Program, shown: Callable[[Formula], Formula] = lambda own: own
) -> list[tuple[host.Statement, str]]:
    """For a user to read: without the guards and the upkeep of cells, and with the names that `kernel_names` gives.

    `shown` gives what is left of a branch's condition. Where that is 1 or 0, only one side is listed.
    """
    names, cells = kernel_names(program), {own.name for own in program.temporaries if own.is_cell}
    sets = [own for own in host.walk(program.body) if isinstance(own, host.Set)]
    counts, defined = Counter(own.name for own in sets), dict[Formula, str]()

    def short(formula: Formula) -> Formula:
        """With a variable in the place of the formula that has defined it."""
        if not isinstance(formula, tuple):
            return formula
        operands = operands_of(formula)
        formula = (*formula[: len(formula) - len(operands)], *map(short, operands))
        return defined.get(formula, formula)

    def steps(block: host.Block, indent: str) -> Iterator[tuple[host.Statement, str]]:
        for own in block:
            if (
                isinstance(own, host.Set)
                and counts[own.name] == 1
                and all(counts[it] < 2 for it in names_in(own.value))
            ):
                defined.setdefault(own.value, own.name)
            if isinstance(own, host.If):
                if isinstance(condition := shown(own.condition), int):
                    yield from steps(own.then if condition else own.otherwise, indent)
                    continue
                yield own, f"{indent}if {describe(condition)}:"
            elif isinstance(own, host.Launch):
                bounds = program.kernels[own.kernel].domain
                texts = ("..".join(describe(substituted(end, dict(own.scalars))) for end in axis) for axis in bounds)
                call = f"{names[own.kernel]}({', '.join(map(_operand, own.operands))})"
                over = f" over ({', '.join(texts)})" * bool(bounds)
                yield own, f"{indent}launch {call}{over}, line {own.span.line}"
            elif not isinstance(own, host.Guard) and getattr(own, "buffer", None) not in cells:
                shortened = replace(own, dims=tuple(map(short, own.dims))) if isinstance(own, host.Allocate) else own
                yield own, indent + statement_text(shortened, program)
            for number, inner in enumerate(host.blocks_of(own)):
                yield from [(own, f"{indent}else:")] * bool(number and inner)
                yield from steps(inner, indent + "  ")

    return list(steps(program.body, ""))


def fusion_conditions(plain: host.Program, known: Values) -> Callable[[Formula], Formula]:
    """For `steps_of`: leaves out of the branches that fusion added what is known, and what only huge sizes fail."""
    written = {own.condition for own in host.walk(plain.body) if isinstance(own, host.If)}

    def shown(condition: Formula) -> Formula:
        ranges = {name: (1 if name in plain.signature.symbols else -SMALL, SMALL) for name in names_in(condition)}
        facts = Facts(ranges | {name: (value, value) for name, value in known.items()})
        return condition if condition in written else facts.simplified(condition)

    return shown


def _lines(block: host.Block, program: host.Program, depth: int) -> Iterator[str]:
    for statement in block:
        yield "  " * depth + statement_text(statement, program)
        for number, inner in enumerate(host.blocks_of(statement)):
            yield from ["  " * depth + "else:"] * bool(number and inner)
            yield from _lines(inner, program, depth + 1)


def statement_text(node: host.Statement, program: host.Program) -> str:
    """Without the statements inside it."""
    match node:
        case host.Set(name, value):
            return f"{name} = {describe(value)}"
        case host.Fetch(name, cell):
            return f"{name} = wait for {cell}"
        case host.Guard():
            return f"require {describe(node.condition)}  (line {node.span.line})"
        case host.Allocate(buffer, dims):
            element = next(own.element for own in program.temporaries if own.name == buffer)
            return f"allocate {buffer}: {element}" + f"[{', '.join(map(describe, dims))}]" * bool(dims)
        case host.Free(buffer):
            return f"free {buffer}"
        case host.Fill(buffer, value):
            return f"fill {buffer} with {'zeros' if value is None else value}"
        case host.Swap(first, second):
            return f"swap {first}, {second}"
        case host.Launch():
            return _launch(node, program)
        case host.If():
            return f"if {describe(node.condition)}:"
        case host.For(name, begin, end, step):
            return f"for {name} in {describe(begin)}..{describe(end)}" + f" step {describe(step)}" * (step != 1) + ":"
        case host.Loop():
            return "repeat:"
        case host.Jump(kind):
            return kind


def _launch(node: host.Launch, program: host.Program) -> str:
    kernel, constants = program.kernels[node.kernel], {own.name: repr(own.value) for own in program.constants}
    arguments = [f"{own.mode} {_operand(given)}" for own, given in zip(kernel.accessors, node.operands, strict=True)]
    values = ((name, describe(value)) for name, value in node.scalars if value != name)
    arguments += [f"{name} = {constants.get(text, text)}" for name, text in values]
    domain = ", ".join(f"{describe(begin)}..{describe(end)}" for begin, end in kernel.domain)
    over = f" over ({domain})" * bool(domain)
    return f"launch #{node.kernel} {kernel.name}({', '.join(arguments)}){over}  (line {node.span.line})"


def _operand(operand: host.Operand) -> str:
    axes = ("..".join(describe(end) for end in (own.begin, own.end) if end is not None) for own in operand.subscripts)
    return operand.buffer + f"[{', '.join(axes)}]" * bool(operand.subscripts) + " reshaped" * operand.is_reshaped
