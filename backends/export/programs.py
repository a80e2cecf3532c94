"""Prints a program's host IR as C. See host/programs.h."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from krn.backends.cfamily.names import directive
from krn.backends.export.launches import launch_lines
from krn.backends.export.scopes import Scope, is_integer
from krn.backends.export.tables import Tables
from krn.backends.export.text import braced, indented
from krn.backends.export.variants import IS_ALIASED
from krn.compiler import arguments
from krn.compiler.formula import Formula
from krn.compiler.instance import Instance
from krn.compiler.program import host
from krn.compiler.program.calls import Calls, extent
from krn.compiler.program.launches import Address, dense_address, sliced_address
from krn.compiler.reports import program_note
from krn.compiler.signature import AccessorParameter
from krn.compiler.slices import slice_address
from krn.dsl.errors import excerpt
from krn.dsl.layout import pack, size_of
from krn.dsl.types import Scalar, Type, Value


def _bytes(name: str, value: Value, type_: Type) -> str:
    return f"KRN_UNUSED static const unsigned char {name}[] = {braced(pack(value, type_))};"


def _joined(first: Sequence[str], second: Sequence[str]) -> tuple[str, ...]:
    return *first[:-1], first[-1] + second[0], *second[1:]


class ProgramPrinter:
    """Each method gives the body of a C function that has `ctx`, `buffers` and the names in `scope`."""

    def __init__(self, program: host.Program, kernels: Sequence[Instance], tables: Tables, scope: Scope) -> None:
        self._program, self._kernels, self._tables, self._scope = program, kernels, tables, scope
        self._title = f"{program.keyword} {program.signature.name}"
        self._calls = Calls(program)
        self._elements = self._calls.elements
        self._numbers = {name: number for number, name in enumerate(self._elements)}
        self._dims: dict[str, tuple[Formula, ...]] = {own.name: own.dims for own in program.signature.accessors}
        for own in program.temporaries:
            self._dims[own.name] = tuple(extent(own.name, axis) for axis in range(own.axes))
        self._has_started, self._is_program = False, program.keyword == "program"

    def checks(self) -> list[str]:
        self._has_started = False
        return self._function(self._program.checks)

    def body(self) -> list[str]:
        self._has_started = True
        return self._function(self._program.body)

    def _function(self, block: host.Block) -> list[str]:
        scope, lines = self._scope, []
        for constant in self._program.constants:
            if is_integer(constant.type):
                assert isinstance(constant.value, int)
                lines.append(scope.let(constant.name, int(constant.value), scope))
            else:
                scope.addresses[constant.name] = scope.fresh(constant.name)
                lines.append(_bytes(scope.addresses[constant.name], constant.value, constant.type))
        variables = [own.name for own in host.walk(block) if isinstance(own, host.Set | host.Fetch | host.For)]
        allocated = (own for own in host.walk(block) if isinstance(own, host.Allocate))
        variables += [extent(own.buffer, axis) for own in allocated for axis in range(len(own.dims))]
        for name in dict.fromkeys(variables):
            scope.integers[name] = scope.fresh(name)
            lines.append(f"KRN_UNUSED krn_wide {scope.integers[name]} = 0;")
        return [*lines, *self._block(block), "return KRN_OK;"]

    def _block(self, block: host.Block) -> list[str]:
        return [line for statement in block for line in self._statement(statement)]

    def _buffer(self, name: str) -> str:
        return f"&buffers[{self._numbers[name]}]"

    def _statement(self, statement: host.Statement) -> Iterator[str]:
        scope = self._scope
        match statement:
            case host.Set(name, value):
                yield f"{scope.integers[name]} = {scope.text(value)};"
            case host.Fetch(name, cell):
                type_ = self._elements[cell]
                assert isinstance(type_, Scalar)
                variable = scope.integers[name]
                yield f"KRN_TRY(krn_fetch(ctx, {self._buffer(cell)}, KRN_{type_.name.upper()}, &{variable}));"
            case host.Guard() if self._has_started:
                yield from self._fault(statement)
            case host.Guard(text=text, span=span):
                placed = replace(statement, text=_joined(text, [f", at line {span.line}" * self._is_program]))
                yield from scope.refusal(placed, self._title)
            case host.Allocate(buffer, dims):
                for axis, length in enumerate(dims):
                    yield f"{scope.integers[extent(buffer, axis)]} = {scope.text(length)};"
                size = scope.text(("mul", size_of(self._elements[buffer]), *self._dims[buffer]))
                yield f"KRN_TRY(krn_reserve(ctx, {self._buffer(buffer)}, {size}));"
            case host.Free(buffer):
                yield f"krn_free(ctx, {self._buffer(buffer)});"
            case host.Fill(buffer, None):
                yield f"KRN_TRY(krn_fill(ctx, {self._buffer(buffer)}, NULL, 0));"
            case host.Fill(buffer, value) if value is not None:
                yield _bytes(name := scope.fresh("element"), value, self._elements[buffer])
                yield f"KRN_TRY(krn_fill(ctx, {self._buffer(buffer)}, {name}, sizeof {name}));"
            case host.Swap(first, second):
                yield f"krn_swap({self._buffer(first)}, {self._buffer(second)});"
            case host.Launch():
                yield from (directive(statement.span), "{", *indented(self._launch(statement)), "}")
            case host.If(condition, then, otherwise):
                yield from (f"if {scope.test(condition)} {{", *indented(self._block(then)))
                yield from ("} else {", *indented(self._block(otherwise)), "}") if otherwise else "}"
            case host.For(name, begin, end, step, body):
                at, stop, pace = map(scope.fresh, ("at", "end", "step"))
                yield f"for (krn_wide {at} = {scope.text(begin)}, {stop} = {scope.text(end)},"
                yield f"              {pace} = {scope.text(step)};"
                yield f"     {pace} > 0 ? {at} < {stop} : {at} > {stop}; {at} += {pace}) {{"
                yield from (*indented([f"{scope.integers[name]} = {at};", *self._block(body)]), "}")
            case host.Loop(body):
                yield from ("for (;;) {", *indented(self._block(body)), "}")
            case host.Jump(kind):
                yield "return KRN_OK;" if kind == "return" else f"{kind};"

    def _fault(self, guard: host.Guard) -> list[str]:
        between = f"\n{excerpt(guard.span)}\n{' ' * len(f' {guard.span.line}')} = "
        pieces = _joined(_joined([f"fault[{guard.kind}]: {self._title}: "], guard.text), [between])
        pieces = _joined(pieces, program_note(self._program.signature.name, guard.span, guard.loops))
        return self._scope.guard(guard, "krn_fault", pieces, (*guard.values, *(name for _, name in guard.loops)))

    def _launch(self, launch: host.Launch) -> list[str]:
        """The kernel's names stand in a scope of their own."""
        instance, outer, scope = self._kernels[launch.kernel], self._scope, Scope(self._scope.names)
        integers: dict[str, Formula] = {IS_ALIASED: int(launch.aliased)}
        for name, formula in launch.scalars:
            if isinstance(formula, str) and formula in outer.addresses:
                scope.addresses[name] = outer.addresses[formula]
            else:
                integers[name] = formula
        loops = {f"loop.{number}": name for number, (_, name) in enumerate(launch.loops)}
        addresses = {}
        for accessor, operand in zip(instance.signature.accessors, launch.operands, strict=True):
            addresses[accessor.name] = self._address(accessor, operand, integers)
        lines = [scope.let(name, formula, outer) for name, formula in (integers | loops).items()]
        note = program_note(self._program.signature.name, launch.span, launch.loops) if self._is_program else ()
        operands = [self._buffer(operand.buffer) for operand in launch.operands]
        return [*lines, *launch_lines(self._tables, instance, scope, operands, addresses, note, list(loops))]

    def _address(self, accessor: AccessorParameter, operand: host.Operand, integers: dict[str, Formula]) -> Address:
        """Adds the `integers` that it names."""
        if accessor.mode == "push":
            integers[arguments.capacity(accessor.name)] = arguments.capacity(operand.buffer)
        if (pattern := self._calls.pattern(operand)) is None:
            return dense_address(accessor)
        axes = range(len(operand.subscripts))
        begins, lengths = (tuple(f"{accessor.name}.{kind}{axis}" for axis in axes) for kind in ("begin", "length"))
        integers |= dict(zip(begins, (own.begin for own in operand.subscripts), strict=True))
        integers |= dict(zip(lengths, self._dims[operand.buffer], strict=True))
        found = slice_address(accessor, pattern, begins, (1,) * len(axes), accessor.dims, lengths)
        return sliced_address(found, lengths)
