"""Prints the function that the header declares for a kernel or a program. See host/arguments.h."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from krn.backends.cfamily.names import Names, directive, string
from krn.backends.export.interface import Interface
from krn.backends.export.launches import launch_lines
from krn.backends.export.programs import ProgramPrinter
from krn.backends.export.scopes import Scope, is_integer
from krn.backends.export.tables import Tables
from krn.backends.export.text import braced, commented, fields, indented
from krn.backends.export.variants import IS_ALIASED, may_be_same
from krn.compiler import arguments
from krn.compiler.formula import Formula
from krn.compiler.instance import Instance
from krn.compiler.interval_arithmetic import whole
from krn.compiler.program import host
from krn.compiler.program.facts import joined
from krn.compiler.program.fusion.context import either
from krn.compiler.program.fusion.passes import fuse
from krn.compiler.program.fusion.target import Target
from krn.compiler.program.guards import guards_of, is_empty
from krn.compiler.program.instance import ProgramInstance
from krn.compiler.program.launches import dense_address
from krn.compiler.signature import AccessorParameter, Signature, ValueParameter
from krn.dsl.layout import buffer_alignment, size_of
from krn.dsl.types import I64, Array, Scalar, Value

_FREE = "device.free_bytes"


@dataclass(frozen=True)
class Exported:
    declaration: str  # as the source has it
    doc: str
    instance: Instance | ProgramInstance
    fusion: Target | None = None  # None if a program's launches run one at a time
    defaults: Mapping[str, Value] = field(default_factory=dict)
    name: str = ""  # in C, if not its own

    @property
    def signature(self) -> Signature:
        return replace(self.instance.signature, name=self.name or self.instance.signature.name)


def _function(head: str, body: Sequence[str]) -> list[str]:
    return [f"{head} {{", *indented(body), "}", ""]


class FunctionPrinter:
    def __init__(self, exported: Exported, interface: Interface, tables: Tables) -> None:
        self._exported, self._interface, self._tables = exported, interface, tables
        self._signature = signature = exported.signature
        keyword = "kernel" if isinstance(exported.instance, Instance) else exported.instance.program.keyword
        self._title = f"{keyword} {exported.instance.signature.name}"
        self._types: Mapping[str, str] = interface.parameters[signature.name]
        self._scope = scope = Scope(Names())
        self._names = {name: scope.fresh(name) for name in self._types}
        self._followed: list[str] = []  # the pointers that the host itself follows
        for symbol in signature.symbols:
            scope.integers[symbol], scope.ranges[symbol] = self._names[symbol], whole(I64)
        for value in (own for own in signature.parameters if isinstance(own, ValueParameter)):
            name = self._names[value.name]
            if isinstance(value.type, Scalar) and is_integer(value.type):
                scope.integers[value.name], scope.ranges[value.name] = f"(krn_wide){name}", whole(value.type)
            else:
                scope.addresses[value.name] = name if isinstance(value.type, Array) else f"&{name}"
                self._followed += [value.name] * isinstance(value.type, Array)
        for stack in (own.name for own in signature.accessors if own.mode == "push"):
            capacity = arguments.capacity(stack)
            scope.integers[capacity], scope.ranges[capacity] = f"{self._names[stack]}->capacity", whole(I64)
            self._followed.append(stack)

    def lines(self) -> list[str]:
        prefix, function = self._interface.prefix, self._interface.functions[self._signature.name]
        parameters = "".join(f",\n    {type_}{self._names[name]}" for name, type_ in self._types.items())
        lines = [f"/* {commented(self._exported.declaration)} */", ""]
        body = ["krn_context *const ctx = (krn_context *)context;", "KRN_TRY(krn_ready(ctx));"]
        if isinstance(instance := self._exported.instance, Instance):
            body += self._kernel(instance)
        else:
            program, kernels = instance.program, instance.kernels
            if self._exported.fusion:
                fused = fuse(program, kernels, self._exported.fusion)
                free = f"(krn_free_bytes(ctx) - krn_absent_bytes(buffers, {len(self._signature.accessors)}))"
                self._scope.integers[_FREE], self._scope.ranges[_FREE] = free, whole(I64)
                fits = ("or", ("eq", room, 0), ("le", room, _FREE)) if (room := fused.program.room) != 0 else 1
                either_way = either(joined("and", [fused.program.applies, fits]), fused.program.body, program.body)
                program, kernels = replace(fused.program, body=either_way), fused.kernels
            printer = ProgramPrinter(program, kernels, self._tables, self._scope)
            unused = f"(void)ctx, (void)buffers{''.join(f', (void){name}' for name in self._names.values())};"
            for part, statements in (("checks", printer.checks()), ("body", printer.body())):
                head = f"static int krn_{part}_of_{function}(krn_context *ctx, krn_buffer *buffers{parameters})"
                lines += _function(head, [unused, *statements])
            body += self._program(program, function)
        return [*lines, *_function(f"{prefix}_status {function}({prefix}_context *context{parameters})", body)]

    def _kernel(self, instance: Instance) -> list[str]:
        accessors, pairs = self._signature.accessors, may_be_same(instance)
        self._scope.integers[IS_ALIASED], self._scope.ranges[IS_ALIASED] = "(int64_t)is_aliased", (0, int(bool(pairs)))
        operands = [f"&buffers[{number}]" for number in range(len(accessors))]
        addresses = {own.name: dense_address(own) for own in accessors}
        return [
            *self._survey(len(accessors), pairs, is_empty(self._signature)),
            directive(self._signature.span),
            *launch_lines(self._tables, instance, self._scope, operands, addresses),
            "return KRN_OK;",
        ]

    def _program(self, program: host.Program, function: str) -> list[str]:
        count = len(self._signature.accessors)
        given = f"ctx, buffers{''.join(f', {name}' for name in self._names.values())}"
        return [
            *self._survey(count + len(program.temporaries), frozenset(), 0),
            f"KRN_TRY(krn_checks_of_{function}({given}));",
            f"const int status = krn_body_of_{function}({given});",
            f"return krn_end_program(ctx, status, given, {count}, buffers, {count + len(program.temporaries)});",
        ]

    def _survey(self, buffers: int, may_be_same: frozenset[tuple[int, int]], is_empty: Formula) -> list[str]:
        """Refuses bad arguments, and sets `given`, the parameters' `buffers` and `is_aliased`."""
        scope, accessors, lines = self._scope, self._signature.accessors, []
        for name in self._followed:
            message = string(f"{self._title}: {name} is NULL")
            lines.append(f'if (!{self._names[name]}) return krn_fail(ctx, KRN_BAD_ARGUMENT, "%s", {message});')
        lines += [line for guard in guards_of(self._signature) for line in scope.refusal(guard, self._title)]
        rows = [self._given(own, [(i, j) in may_be_same for i in range(j)]) for j, own in enumerate(accessors)]
        return [
            *lines,
            *("krn_given given[] = {", *(f"    {row}," for row in rows or ["{0}"]), "};"),
            f"krn_buffer buffers[{max(buffers, 1)}] = {{0}};",
            "bool is_aliased = false;",
            f"const bool is_empty = {scope.test(is_empty)};",
            f"KRN_TRY(krn_survey(ctx, {string(self._title)}, given, {len(rows)}, is_empty, buffers, &is_aliased));",
        ]

    def _given(self, accessor: AccessorParameter, may_be: Sequence[bool]) -> str:
        name, is_stack = self._names[accessor.name], accessor.mode == "push"
        return fields(
            name=string(accessor.name),
            memory=f"{name}->items" if is_stack else f"(void *){name}",
            stack=is_stack and name,
            axes=len(accessor.dims),
            shape=braced(f"krn_clamped({self._scope.text(dim)})" for dim in accessor.dims),
            element_bytes=size_of(accessor.element),
            alignment=buffer_alignment(accessor.element),
            is_written=accessor.mode != "read",
            may_be=string("".join("ny"[own] for own in may_be)),
        )
