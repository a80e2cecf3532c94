"""What is known of a kernel or a program before its type parameters and `const` parameters are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from krn.dsl.source import Span
from krn.dsl.types import Mode, Type


@dataclass(frozen=True)
class ParameterHeader:
    name: str
    kind: Literal["value", "const"] | Mode  # an integer parameter that sizes the group is `const` too
    # The type, or the element's for an accessor or a fixed array. A string names a type parameter.
    base: Type | str
    declaration: str  # as written, up to any default
    type_text: str = ""  # likewise, with any dimensions
    default: Any = None  # as Python would pass it; as wide as it can be, where the type is a parameter
    default_text: str = ""

    @property
    def written(self) -> str:
        return f"{self.declaration} = {self.default_text}" if self.default_text else self.declaration


@dataclass(frozen=True)
class KernelHeader:
    name: str
    type_parameters: tuple[str, ...]
    parameters: tuple[ParameterHeader, ...]
    symbols: tuple[str, ...]
    doc: str  # the comment above it
    span: Span
    is_program: bool = False
    calls: tuple[str, ...] = ()  # the unqualified names that a program's statements call
    is_of_kernel: bool = False  # a kernel's derivative, which is a program that speaks as the kernel does

    @property
    def defaults(self) -> dict[str, Any]:
        return {own.name: own.default for own in self.parameters if own.default is not None}

    @property
    def keyword(self) -> str:
        return "program" if self.is_program and not self.is_of_kernel else "kernel"
