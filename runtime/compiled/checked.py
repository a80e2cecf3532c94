"""A source that has no mistakes. If the disk cache knows that, it is parsed only when new code must be made."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from krn.dsl.header import KernelHeader
from krn.dsl.limits import deep_recursion
from krn.dsl.source import Source
from krn.dsl.types import Id, Struct, Type, Value
from krn.runtime.compiled import cache
from krn.runtime.compiled.encoding import decode, encode
from krn.runtime.process import LOCK

if TYPE_CHECKING:
    from krn.compiler.gradients.request import Request
    from krn.compiler.instance import Instance
    from krn.compiler.program.instance import ProgramInstance
    from krn.dsl import tree
    from krn.dsl.module import Module


class CheckedSource:
    kernels: dict[str, KernelHeader]
    types: dict[str, Struct | Id]

    def __init__(self, source: Source, directory: Path, imports: tuple[Source, ...] = ()) -> None:
        """Raises `CompileError`. `imports` stand for the files of their names."""
        self._source, self._directory, self._imports = source, directory, imports
        self._instances: dict[str, Instance | ProgramInstance] = {}
        self.derivatives: dict[tuple[str, Request], Any] = {}  # the runtime's binders for them
        # Only the parser knows which files are imported, and they must be read now, before they can change.
        self.sources = self._module.sources if "import" in source.text else (source,)
        self.identity = hashlib.sha256(ascii([(own.name, own.text) for own in self.sources]).encode()).hexdigest()
        self.kernels, self.types = self.remembered((self.identity,), self._check)

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (self._source, self._directory, self.sources[1:])

    @cached_property
    def _module(self) -> Module:
        from krn.dsl.module import check_source

        return check_source(self._source, self._directory, self._imports)

    def _check(self) -> object:
        from krn.compiler.modules import check_module

        self._instances = check_module(self._module)
        return self._module.kernels, self._module.types

    def typed(
        self, kernel: str, types: Mapping[str, Type], constants: Mapping[str, Value]
    ) -> tree.Kernel | tree.Program:
        return self._module.kernel(kernel, types, constants)

    def instance(
        self, kernel: str, types: Mapping[str, Type], constants: Mapping[str, Value]
    ) -> Instance | ProgramInstance:
        from krn.compiler.modules import instance_of

        return self._instances.get(kernel) or instance_of(self.typed(kernel, types, constants))

    def derivative(
        self, kernel: str, request: Request, types: Mapping[str, Type], constants: Mapping[str, Value]
    ) -> ProgramInstance:
        from krn.compiler.gradients.instance import DerivativeInstance

        return DerivativeInstance(self.typed(kernel, types, constants), self.kernels[kernel], request)

    def remembered(self, question: tuple[object, ...], answer: Callable[[], object]) -> Any:
        """From the disk cache, or else put there. The question's repr must name all that the answer depends on."""
        key = cache.key_of(*question)
        with deep_recursion():
            if (entry := cache.load(key)) is not None:
                return decode(entry[0], self.sources)
            found = answer()
            cache.save(key, encode(found, self.sources))
        return found


@lru_cache(maxsize=32)
def _unpickled(source: Source, directory: Path, imports: tuple[Source, ...]) -> CheckedSource:
    with LOCK:
        return CheckedSource(source, directory, imports)
