"""A program, for given types and constants, and the statements that only programs have."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from krn.dsl import syntax, tree
from krn.dsl.checker import access, aggregates, calls, domains, parameters
from krn.dsl.checker.expressions import Expressions
from krn.dsl.checker.inference import Typing, with_inferred_variables
from krn.dsl.checker.instances import too_deep
from krn.dsl.checker.kernels import check_kernel, declare_header, group_of
from krn.dsl.checker.launches import Arguments
from krn.dsl.checker.scope import Body, Callee, KernelName, Namespace, Scope
from krn.dsl.checker.statements import Statements
from krn.dsl.errors import CompileError
from krn.dsl.limits import MAX_NESTING, MAX_STATEMENTS
from krn.dsl.mistakes import counted, each, mistake
from krn.dsl.source import Span
from krn.dsl.types import I64, RANGE, Type, Value


def instance_of(
    definition: KernelName, types: Mapping[str, Type], constants: Mapping[str, Value], used_at: Span
) -> tuple[tree.Kernel | tree.Program, Body]:
    """Each is checked once, so that all its launches share it."""
    node, file = definition.node, definition.file

    def check() -> tuple[tree.Kernel | tree.Program, Body]:
        if node.keyword == "kernel":
            kernel = check_kernel(node, file, types, constants)
            if file.origin:
                object.__setattr__(kernel, "origin", f"{file.origin} {kernel.name} {(types, constants)!r}")
            return kernel, Body("kernel")
        found = with_inferred_variables(partial(_check_program, node, file, types, constants))
        sibling = file.bindings.get(f"{node.name.text}_adjoint")
        if file.origin.startswith("std.") and isinstance(sibling, KernelName):
            object.__setattr__(found[0], "adjoint", lambda: instance_of(sibling, types, constants, used_at)[0])
        return found

    return definition.instances.get(types, constants, used_at, check)


def _check_program(
    node: syntax.Routine, file: Scope, types: Mapping[str, Type], constants: Mapping[str, Value], typing: Typing
) -> tuple[tree.Program, Body]:
    body = Body("program", name=node.name.text, typing=typing)
    checker = Expressions(Scope(file), body)
    symbols, declared = declare_header(checker, node, file, types, constants)
    block = _ProgramStatements(checker).block(node.body)
    body.mistakes.raise_any()
    return tree.Program(node.name.span, node.name.text, tuple(declared.values()), symbols, block), body


class _ProgramStatements(Statements):
    def statement(self, node: syntax.Statement) -> None:
        self.count(1, node.span)
        if isinstance(node, syntax.Buffer):
            self.checker.scope.define(node.name, lambda: self.buffer(node))
        elif isinstance(node, syntax.Over):
            self.done.append(self.over(node))
        else:
            super().statement(node)

    def count(self, statements: int, span: Span) -> None:
        self.body.statements += statements
        if self.body.statements - statements <= MAX_STATEMENTS < self.body.statements:
            message = f"with the programs that it launches, this one passes the limit of {MAX_STATEMENTS:,} statements"
            raise mistake(message, span, "repeat a launch with a loop")

    def name_view(self, view: tree.View, name: str, node: syntax.Node) -> tree.Whole:
        """Each kernel that uses a program's span slices it again, so a row must be one."""
        if isinstance(view, tree.Row):
            accessor, span = view.accessor, view.span
            if len(accessor.dims) > len(view.indices) + 1 or accessor.borders or not (length := accessor.dims[-1]):
                message = "outside an `over` block, only a row with one axis and no border can have a name"
                raise mistake(message, span, f"write `{span.text}` where it is used")
            bounds = aggregates.construct(RANGE, [("begin", tree.Constant(span, I64, 0)), ("end", length)], span)
            view = tree.Slice(span, tree.Whole(span, accessor), view.indices, bounds)
        return super().name_view(view, name, node)

    def buffer(self, node: syntax.Buffer) -> tree.Whole:
        accessor = parameters.memory(self.checker, node.name, "readwrite", node.type, any_size=True)
        if node.border:
            accessor = replace(accessor, borders=parameters.borders(self.checker, accessor, node.border))
        self.done.append(tree.Buffer(node.span, accessor))
        return tree.Whole(node.span, accessor)

    def over(self, node: syntax.Over) -> tree.Over:
        bindings = (binding for scope in self.checker.scope.outward() for binding in scope.bindings.values())
        body = Body(
            "kernel",
            group_axes=len(node.group.arguments) if node.group else None,
            launch_values={binding.variable for binding in bindings if isinstance(binding, tree.Name)},
            is_over_block=True,
            mistakes=self.body.mistakes,
            size=self.body.size,
            typing=self.body.typing,
        )
        checker = Expressions(Scope(self.checker.scope), body)
        domain, block = domains.domain(checker, node), Statements(checker).block(node.body)
        return tree.Over(node.span, self.body.name, domain, group_of(checker, node), block)

    def evaluate(self, node: syntax.Expr) -> tree.Statement:
        if isinstance(node, syntax.Call):
            if definition := self.launched(node.callee):
                return self.launch(definition, node)
            if node.callee == syntax.Name(node.span, "swap") and self.is_builtin_swap():
                return self.swap(node)
        return super().evaluate(node)

    def launched(self, node: syntax.Expr) -> KernelName | None:
        """As a statement, a kernel's name is hidden by neither a value nor a built-in."""
        found: object = None
        if isinstance(node, syntax.Name):
            found = self.checker.scope.find(node.text, lambda binding: isinstance(binding, KernelName))
        elif isinstance(node, syntax.Member) and isinstance(base := self.checker.meaning(node.base), Namespace):
            found = base.scope.bindings.get(node.name.text)
        return found if isinstance(found, KernelName) else None

    def is_builtin_swap(self) -> bool:
        return not isinstance(self.checker.scope.find("swap", lambda own: isinstance(own, Callee)), Callee)

    def launch(self, definition: KernelName, node: syntax.Call) -> tree.Launch:
        arguments = Arguments(self.checker, definition, node)
        types, constants = arguments.choices()
        try:
            callee, body = instance_of(definition, types, constants, node.span)
        except CompileError as error:
            choices = ", ".join(f"{key} = {value}" for key, value in {**types, **constants}.items())
            note = choices and f"{node.span} launches `{definition.node.name.text}` with {choices}"
            raise CompileError(replace(found, note=found.note or note) for found in error.diagnostics) from None
        self.count(body.statements, node.span)
        self.body.size.grow(body.size.own, node.span)
        self.body.call_depth = max(self.body.call_depth, body.call_depth + 1)
        if body.call_depth >= MAX_NESTING:
            raise too_deep("launches", node.span)
        launch = arguments.launch(callee)
        self.done += arguments.lets
        return launch

    def swap(self, node: syntax.Call) -> tree.Swap:
        first, second = each(self.swapped, calls.arguments(node, 2))
        if first.element != second.element:
            unlike = f"`{first.name}` holds {first.element}, and `{second.name}` holds {second.element}"
        elif len(first.dims) != len(second.dims):
            axes = counted(len(first.dims), "axis", "axes")
            unlike = f"`{first.name}` has {axes}, and `{second.name}` has {len(second.dims)}"
        else:
            return tree.Swap(node.span, first, second)
        raise mistake(f"cannot swap unlike buffers: {unlike}", node.span)

    def swapped(self, node: syntax.Expr) -> tree.Accessor:
        meaning = self.checker.meaning(node) if isinstance(node, syntax.Name) else None
        if not isinstance(meaning, tree.Whole) or (None in meaning.accessor.dims and meaning.accessor.mode != "push"):
            hint = "trade the elements of slices in an `over` block, and values through a `let`"
            raise mistake("`swap` takes two whole buffers", node.span, hint)
        if meaning.accessor.mode != "readwrite":
            raise access.against_mode("swap", meaning.accessor, node.span)
        return meaning.accessor
