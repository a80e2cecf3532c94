"""A checked source: the front end's one entry point."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Lock
from typing import cast

from krn.dsl import syntax, tree
from krn.dsl.checker.defaults import default_value
from krn.dsl.checker.expressions import Expressions
from krn.dsl.checker.files import CheckedFile, Files
from krn.dsl.checker.growth import size_limit
from krn.dsl.checker.kernels import fixed_parameters
from krn.dsl.checker.parameters import free_sizes
from krn.dsl.checker.programs import instance_of
from krn.dsl.checker.scope import Body, KernelName, Lazy, Namespace, Scope
from krn.dsl.checker.trials import trials
from krn.dsl.errors import CompileError
from krn.dsl.header import KernelHeader, ParameterHeader
from krn.dsl.limits import deep_recursion
from krn.dsl.source import Source, Span
from krn.dsl.types import Id, Mode, Struct, Type, Value

_TRIALS = 3


def check_source(source: Source, directory: Path, imports: Sequence[Source] = ()) -> Module:
    """Raises `CompileError`. Imports are relative to `directory`; `imports` stand for the files of their names."""
    with deep_recursion(), size_limit():
        files = Files(imports)
        file = files.check(source, directory)
        first_trials = {}
        for node in _kernels_of(file):
            with files.mistakes:
                first_trials[node.name.text] = next(_trials(node, file.scope), None)
        files.mistakes.raise_any()
        return Module(tuple(files.sources), file, first_trials)


def _kernels_of(file: CheckedFile) -> list[syntax.Routine]:
    return [item for item in file.syntax.items if isinstance(item, syntax.Routine) and item.keyword != "fn"]


def _trials(node: syntax.Routine, scope: Scope) -> Iterator[tree.Kernel | tree.Program]:
    return trials(node, scope, fixed_parameters(node), (), partial(_instance, node, scope))


def _instance(
    node: syntax.Routine, scope: Scope, types: Mapping[str, Type], constants: Mapping[str, Value]
) -> tree.Kernel | tree.Program:
    definition = scope.bindings[node.name.text]
    if not isinstance(definition, KernelName) or definition.node is not node:  # its name was taken
        definition = KernelName(node, scope)
    return instance_of(definition, types, constants, node.name.span)[0]


class Module:
    def __init__(
        self,
        sources: tuple[Source, ...],
        file: CheckedFile,
        first_trials: Mapping[str, tree.Kernel | tree.Program | None],
    ) -> None:
        self.sources = sources  # its own first, then every import
        self._scope = file.scope
        self._nodes = {node.name.text: node for node in _kernels_of(file)}
        self._plain = {
            name: kernel
            for name, kernel in first_trials.items()
            if kernel and not self._nodes[name].generics and not fixed_parameters(self._nodes[name])
        }
        self._lock = Lock()
        comments = {comment.end_line: comment for comment in file.syntax.comments}
        lines = sources[0].lines
        self.kernels = {name: _header(node, file.scope, lines, comments) for name, node in self._nodes.items()}
        self.types = _types_in(file.scope)
        for name, binding in file.scope.bindings.items():
            if isinstance(binding, Namespace):
                self.types |= {f"{name}.{member}": type_ for member, type_ in _types_in(binding.scope).items()}

    def kernel(
        self, name: str, types: Mapping[str, Type], constants: Mapping[str, Value]
    ) -> tree.Kernel | tree.Program:
        """`types` and `constants` have an entry for each type parameter and each `const` parameter."""
        if name in self._plain:
            return self._plain[name]
        try:
            with self._lock, deep_recursion(), size_limit():
                return _instance(self._nodes[name], self._scope, types, constants)
        except CompileError as error:
            choices = ", ".join(f"{key} = {value}" for key, value in {**types, **constants}.items())
            note = f"in `{name}` with {choices}"
            raise CompileError(replace(found, note=found.note or note) for found in error.diagnostics) from None

    def trials(self, name: str) -> Iterator[tree.Kernel | tree.Program]:
        """The kernel, or a few well-typed instances of a generic one. There may be none."""
        if name in self._plain:
            yield self._plain[name]
            return
        instances = _trials(self._nodes[name], self._scope)
        for _ in range(_TRIALS):
            with self._lock, deep_recursion(), size_limit():
                kernel = next(instances, None)
            if kernel:
                yield kernel


def _types_in(scope: Scope) -> dict[str, Struct | Id]:
    meanings = {
        name: binding.get(binding.name.span) if isinstance(binding, Lazy) else binding
        for name, binding in scope.bindings.items()
    }
    return {name: meaning for name, meaning in meanings.items() if isinstance(meaning, Struct | Id)}


def _header(node: syntax.Routine, scope: Scope, lines: list[str], comments: Mapping[int, Span]) -> KernelHeader:
    generics = tuple(name.text for name in node.generics)
    fixed = {parameter.name.text for parameter in fixed_parameters(node)}
    checker = Expressions(scope, Body("file"))
    parameters = []
    for parameter in node.parameters:
        name, base = parameter.name.text, parameter.type.path[0].text
        kind = parameter.mode.name.text if parameter.mode and parameter.mode.name else "value"
        element = None if base in generics else checker.base_type(parameter.type)
        parameters.append(
            ParameterHeader(
                name,
                "const" if name in fixed else cast(Mode, kind),
                element or base,
                _text_of(parameter.span, lines),
                _text_of(parameter.type.span, lines),
                default_value(node, scope, parameter, element) if parameter.default else None,
                _text_of(parameter.default.span, lines) if parameter.default else "",
            )
        )
    symbols = tuple(name.text for name in free_sizes(node, scope))
    return KernelHeader(
        node.name.text,
        generics,
        tuple(parameters),
        symbols,
        _doc(node, lines, comments),
        node.name.span,
        node.keyword == "program",
        tuple(dict.fromkeys(_called_in(node.body))) if node.keyword == "program" else (),
    )


def _called_in(node: object) -> Iterator[str]:
    match node:
        case syntax.Evaluate(value=syntax.Call(callee=syntax.Name(text=name))):
            yield name
        case tuple():
            for own in node:
                yield from _called_in(own)
        case syntax.Block() | syntax.If() | syntax.Loop():
            yield from _called_in(tuple(vars(node).values()))


def _text_of(span: Span, lines: list[str]) -> str:
    return " ".join(" ".join(_lines_of(span, lines)).split())


def _lines_of(span: Span, lines: list[str]) -> list[str]:
    covered = lines[span.line - 1 : span.end_line]
    covered[-1] = covered[-1][: span.end_column - 1]
    covered[0] = covered[0][span.column - 1 :]
    return covered


def _doc(node: syntax.Routine, lines: list[str], comments: Mapping[int, Span]) -> str:
    """The comments that end on the lines just above."""
    doc: list[str] = []
    line = node.span.line
    while comment := comments.get(line - 1):
        text = "\n".join(_lines_of(comment, lines))
        if text.startswith("//"):
            doc.append(text.lstrip("/").removeprefix(" ").rstrip())
        else:
            doc.append("\n".join(part.strip().lstrip("*").strip() for part in text[2:-2].split("\n")).strip())
        line = comment.line
    return "\n".join(reversed(doc)).strip()
