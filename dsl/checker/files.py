"""The definitions of a file, and its imports."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from hashlib import sha256
from pathlib import Path

from krn.dsl import syntax
from krn.dsl.checker import precise
from krn.dsl.checker.calls import BUILTIN_NAMES
from krn.dsl.checker.expressions import Expressions
from krn.dsl.checker.functions import FunctionDefinition
from krn.dsl.checker.scope import Binding, Body, BuiltinName, KernelName, Lazy, Namespace, Scope
from krn.dsl.checker.trials import trials
from krn.dsl.checker.untyped import Literal, check_size, element_of
from krn.dsl.errors import CompileError
from krn.dsl.limits import MAX_IMPORT_DEPTH, MAX_NESTING
from krn.dsl.loading import read_source
from krn.dsl.mistakes import Mistakes, did_you_mean, each, mistake
from krn.dsl.parser import parse
from krn.dsl.source import Source, Span
from krn.dsl.types import NUMERICS, RANGE, Id, Struct, Type

_STANDARD_LIBRARY = Path(__file__).parent.parent.parent / "stdlib"


@cache
def builtin_scope() -> Scope:
    scope, nowhere = Scope(), Span(Source("<built-in>", ""), 1, 1, 1, 1)
    scope.bindings.update({name: BuiltinName(name) for name in BUILTIN_NAMES})
    scope.bindings.update(NUMERICS, range=RANGE)
    for name, value in (("pi", precise.evaluate("pi")), ("inf", math.inf), ("nan", math.nan)):
        assert value is not None
        scope.bindings[name] = Literal(nowhere, (value,))
    return scope


@dataclass(frozen=True)
class CheckedFile:
    syntax: syntax.File
    scope: Scope


class Files:
    """A source and all that it imports, each read and checked once. Kernels and programs are left to the caller."""

    def __init__(self, known: Sequence[Source] = ()) -> None:
        self._known = {source.name: source for source in known}  # these are not read again
        self.sources: list[Source] = []
        self.mistakes = Mistakes()
        self._imported: dict[str, Scope | CompileError] = {}
        self._open: list[str] = []
        self._prefixes: set[str] = set()
        self._depths: dict[str, int] = {}  # how deeply each struct nests

    def check(self, source: Source, directory: Path, prefix: str = "", trusted: bool = False) -> CheckedFile:
        """Of a `trusted` file, only what is used gets checked."""
        self.sources.append(source)
        parsed, scope = parse(source), Scope(builtin_scope())
        self._open.append(os.path.realpath(source.name))
        bindings = [(item, self._binding(item, scope, directory, prefix)) for item in parsed.items]
        self._open.pop()
        if prefix:
            imports = [own.scope.origin for _, own in bindings if isinstance(own, Namespace)]
            digest = sha256(ascii((source.name, source.text, prefix, imports)).encode()).hexdigest()
            scope.origin = "std." * trusted + digest
        for item, binding in bindings:
            with self.mistakes:
                scope.declare(item.name, binding)
        for item, binding in bindings:
            with self.mistakes:
                if isinstance(binding, CompileError):
                    raise binding
                if isinstance(binding, Lazy):
                    binding.get(item.span)
                elif isinstance(binding, FunctionDefinition) and not trusted:
                    _check_function(binding)
        return CheckedFile(parsed, scope)

    def _binding(self, item: syntax.Item, scope: Scope, directory: Path, prefix: str) -> Binding:
        checker = Expressions(scope, Body("file"))
        match item:
            case syntax.Routine(keyword="kernel" | "program"):
                return KernelName(item, scope)
            case syntax.Routine():
                return FunctionDefinition(item, scope, prefix)
            case syntax.Declare():
                return Lazy(item.name, partial(checker.constant, item), is_value=True)
            case syntax.TypeDefinition(_, name, fields):
                if fields is None:
                    return Id(prefix + name.text)
                return Lazy(name, partial(self._struct, checker, name, fields, prefix), is_value=False)
            case syntax.Import():
                try:
                    return Namespace(item.name.text, self._import(item, directory))
                except CompileError as error:
                    return error.detached()

    def _struct(
        self, checker: Expressions, name: syntax.Name, fields: tuple[syntax.Parameter, ...], prefix: str
    ) -> Struct:
        if not fields:
            raise mistake("a struct needs at least one field", name.span)
        names = Scope()

        def checked(field: syntax.Parameter) -> tuple[str, Type]:
            type_ = checker.type(field.type)
            names.declare(field.name, type_)
            return field.name.text, type_

        struct = Struct(prefix + name.text, tuple(each(checked, fields)))
        depth = 1 + max(self._depths.get(str(element_of(type_)), 0) for _, type_ in struct.fields)
        if depth > MAX_NESTING:
            raise mistake(f"structs are nested deeper than the limit of {MAX_NESTING}", name.span)
        self._depths[struct.name] = depth
        check_size(struct, name.span)
        return struct

    def _import(self, item: syntax.Import, directory: Path) -> Scope:
        path = directory / item.path
        if item.standard:
            path = _STANDARD_LIBRARY / f"{item.path}.krn"
            known = sorted(file.stem for file in _STANDARD_LIBRARY.glob("*.krn"))
            if item.path not in known:
                hint = did_you_mean(item.path, known, f"it has {', '.join(known)}")
                raise mistake(f"the standard library has no module `{item.path}`", item.span, hint)
        key = os.path.realpath(path)
        if key in self._open:
            raise mistake(f"this import makes a cycle: {item.path} is already being imported", item.span)
        if len(self._open) > MAX_IMPORT_DEPTH:
            raise mistake(f"imports are nested deeper than the limit of {MAX_IMPORT_DEPTH}", item.span)
        if key not in self._imported:
            try:
                source = self._known.get(os.fspath(path)) or read_source(path, item.span)
                self._imported[key] = self.check(source, path.parent, self._prefix(item), item.standard).scope
            except CompileError as error:
                self._imported[key] = error.detached()
        scope = self._imported[key]
        if isinstance(scope, CompileError):
            raise CompileError(scope.diagnostics)
        if not item.name.text.isidentifier():
            hint = f'name it, as in `import "{item.path}" as lib;`'
            raise mistake(f"`{item.name.text}` cannot be used as a name", item.name.span, hint)
        return scope

    def _prefix(self, item: syntax.Import) -> str:
        """Types are told apart by name, so files that share one get a number."""
        prefix = item.name.text if item.name.text not in self._prefixes else f"{item.name.text}#{len(self._prefixes)}"
        self._prefixes.add(prefix)
        return f"{prefix}."


def _check_function(function: FunctionDefinition) -> None:
    node = function.node
    fixed = [parameter for parameter in node.parameters if parameter.qualifier == "const"]
    next(trials(node, function.file, fixed, function.sizes, partial(function.instance, called_at=function.span)), None)
