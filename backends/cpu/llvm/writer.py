"""The text of one LLVM function."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

from krn.dsl.source import Span

LINE_MARK = "; line"  # a comment with the line's number, and its file's name, quoted as in a URL
UNLIKELY = ', !prof !{!"branch_weights", i32 1, i32 100000}'


def suffix(type_: str) -> str:
    """A type as it appears in an intrinsic's name."""
    if type_.startswith("<"):
        count, element = type_[1:-1].split(" x ")
        return f"v{count}{suffix(element)}"
    return {"float": "f32", "double": "f64", "ptr": "p0"}.get(type_, type_)


class Writer:
    def __init__(self, declarations: dict[str, str]) -> None:
        self.declarations = declarations  # the module's, by name
        self.block = "entry"
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def name(self, hint: str) -> str:
        self._count += 1
        return f"{hint}{self._count}"

    def opaque(self, text: str) -> str:
        """The same i64."""
        return self.value(f'call i64 asm "", "=r,0"(i64 {text}) memory(none)')

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def mark(self, span: Span) -> None:
        self.do(f"{LINE_MARK} {span.line} {quote(os.fsencode(span.source.name))}")

    def value(self, instruction: str) -> str:
        name = self.name("%v")
        self._lines.append(f"  {name} = {instruction}")
        return name

    def slot(self, type_: str) -> str:
        name = self.name("%slot")
        self._slots.append(f"  {name} = alloca {type_}")
        return name

    def array(self, size: int, padding: int) -> str:
        """Bytes on the stack, with more on both sides."""
        padded, name = self.slot(f"[{size + 2 * padding} x i8], align 64"), self.name("%array")
        self._slots.append(f"  {name} = getelementptr i8, ptr {padded}, i64 {padding}")
        return name

    def call(self, result: str, function: str, *args: tuple[str, str]) -> str:
        """Each argument is a type and a value."""
        if function not in self.declarations:
            self.declarations[function] = f"declare {result} @{function}({', '.join(type_ for type_, _ in args)})"
        instruction = f"call {result} @{function}({', '.join(map(' '.join, args))})"
        if result != "void":
            return self.value(instruction)
        self.do(instruction)
        return ""

    def intrinsic(self, name: str, type_: str, *args: str) -> str:
        """One whose operands and result all have one type."""
        return self.call(type_, f"llvm.{name}.{suffix(type_)}", *((type_, arg) for arg in args))

    def start(self, block: str) -> None:
        self.block = block
        self._lines.append(f"{block}:")

    def jump(self, block: str) -> None:
        self.do(f"br label %{block}")

    def enter(self, block: str) -> None:
        self.jump(block)
        self.start(block)

    def branch(self, condition: str, then: str, otherwise: str, rare: bool = False) -> None:
        self.do(f"br i1 {condition}, label %{then}, label %{otherwise}{UNLIKELY if rare else ''}")

    def go_on_if(self, condition: str, otherwise: str, rare: bool = False) -> None:
        following = self.name("next")
        self.branch(condition, following, otherwise, rare)
        self.start(following)

    @contextmanager
    def only_if(self, condition: str, rare: bool = False) -> Iterator[None]:
        after = self.name("after")
        self.go_on_if(condition, after, rare)
        yield
        self.enter(after)

    def definition(self, header: str) -> str:
        return "\n".join([f"{header} {{", "entry:", *self._slots, *self._lines, "}"])
