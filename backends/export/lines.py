"""Ties generated code to the lines of the .krn source, for debuggers and profilers."""

from __future__ import annotations

import re
from urllib.parse import unquote_to_bytes

from krn.backends.cfamily.names import string
from krn.backends.cpu.llvm.writer import LINE_MARK
from krn.dsl.source import Span

_LLVM_MARK = re.compile(rf"  {LINE_MARK} (\d+) (\S*)")


def with_directives(text: str, file_name: str) -> str:
    """Repeats each `#line` that the printer left, since a statement takes several lines, up to its function's end."""
    lines: list[str] = []
    wanted = file = last_file = ""
    for line in text.split("\n"):
        code = line.strip()
        if code.startswith("#line "):
            _, wanted, file = code.split(" ", 2)
            continue
        if wanted and code.strip("{} ") not in ("", "else") and not code.startswith(("//", "#")):
            lines.append(f"#line {wanted}" if file == last_file else f"#line {wanted} {file}")
            last_file = file
        lines.append(line)
        if wanted and line == "}":
            lines.append(f"#line {len(lines) + 2} {string(file_name)}")
            wanted = last_file = ""
    return "\n".join(lines)


def _llvm_string(text: bytes) -> str:
    return '"{}"'.format("".join(f"\\{byte:02X}" for byte in text))


def with_line_table(text: str, name: str, span: Span) -> str:
    """Gives each instruction of an LLVM module the line of the mark before it, as DWARF."""
    nodes: dict[str, int] = {}

    def node(definition: str) -> str:
        return f"!{nodes.setdefault(definition, len(nodes))}"

    def file_of(path: bytes) -> str:
        return node(f'!DIFile(filename: {_llvm_string(path)}, directory: "")')

    def location(path: bytes, line: int | str) -> str:
        scope = node(f"!DILexicalBlockFile(scope: {function}, file: {file_of(path)}, discriminator: 0)")
        return node(f"!DILocation(line: {line}, scope: {scope})")

    own = span.source.name.encode("utf-8", "surrogateescape")
    unit = node(f"distinct !DICompileUnit(language: DW_LANG_C99, file: {file_of(own)}, emissionKind: LineTablesOnly)")
    lines, function, here = [], "", ""
    for line in text.split("\n"):
        if line.startswith("define "):
            symbol = line.partition("@")[2].partition("(")[0]
            function = node(
                f'distinct !DISubprogram(name: "{name}", linkageName: "{symbol}", file: {file_of(own)}, '
                f"line: {span.line}, type: {node('!DISubroutineType(types: !{})')}, "
                f"spFlags: DISPFlagDefinition, unit: {unit})"
            )
            here, line = location(own, span.line), f"{line.removesuffix('{')}!dbg {function} {{"
        elif mark := _LLVM_MARK.fullmatch(line):
            here = location(unquote_to_bytes(mark[2]), mark[1])
        elif line.startswith("  "):
            line += f", !dbg {here}"
        lines.append(line)
    flags = node('!{i32 2, !"Debug Info Version", i32 3}')
    lines += [f"!llvm.dbg.cu = !{{{unit}}}", f"!llvm.module.flags = !{{{flags}}}"]
    return "\n".join([*lines, *(f"!{number} = {definition}" for definition, number in nodes.items())])
