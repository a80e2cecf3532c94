"""Users' names and text, as C spells them."""

from __future__ import annotations

import re
from collections.abc import Iterable

from krn.backends.cfamily.names import KEYWORDS, ascii_name

# Macros of the standard headers and of compilers, and what the generated header itself uses.
_MACROS = re.compile(
    r"I|EOF|NULL|NAN|INFINITY|errno|complex|imaginary|i386|linux|unix|std(in|out|err)|u?int(8|16|32|64)_t"
    r"|_[A-Z_].*|(U?INT|SIZE|PTRDIFF|WCHAR|WINT|SIG_ATOMIC)\w*_(MIN|MAX|WIDTH)"
)


def commented(text: str) -> str:
    """One line that cannot end a block comment, or open another."""
    return re.sub(r"[^ -~]|\\|(?<=\?)\?|(?<=\*)/|(?<=/)\*", " ", text).rstrip()


def braced(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items)) or 0}}}"


def fields(**values: object) -> str:
    """An initialiser that leaves out what is zero."""
    return braced(f".{name} = {'true' if value is True else value}" for name, value in values.items() if value)


def indented(lines: Iterable[str]) -> list[str]:
    return [line if line.startswith("#") else f"    {line}" for line in lines]


def identifier(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else ascii_name(name)


def distinct(names: Iterable[str], taken: Iterable[str] = ()) -> dict[str, str]:
    """An identifier for each name: the name itself, unless C cannot have that."""
    names, used, chosen = list(names), set(taken), {}
    for name in sorted(names, key=lambda name: identifier(name) != name):
        spelled = identifier(name)
        while spelled in used:
            spelled += "_"
        used.add(spelled)
        chosen[name] = spelled
    return {name: chosen[name] for name in names}


def members(names: Iterable[str]) -> dict[str, str]:
    names = list(names)
    renamed = {name: f"v{name}" if name.startswith("_") and _MACROS.fullmatch(name) else name for name in names}
    spelled = distinct(renamed.values(), [*KEYWORDS, *filter(_MACROS.fullmatch, names)])
    return {name: spelled[renamed[name]] for name in names}
