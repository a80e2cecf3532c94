"""Users' names and text, made safe for C."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter

from krn.dsl.source import Span

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
    co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype default
    delete do double dynamic_cast else enum explicit export extern false float for friend goto if import inline int
    long module mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct switch
    template this thread_local throw true try typedef typeid typename typeof typeof_unqual union unsigned using virtual
    void volatile while xor xor_eq
"""
KEYWORDS = _KEYWORDS.split()
_WORDS = """
    complex constant generic global half imaginary kernel kernel_exec local pipe quad read_only read_write uchar uint
    ulong uniform ushort vec_step write_only
    blockDim blockIdx dim3 gridDim threadIdx warpSize
    assert defined errno i386 linux offsetof printf stderr stdin stdout unix va_arg va_copy va_end va_list va_start
    args grid
    barrier clz isinf isnan max min mul_hi popcount
"""
_MATH = """
    acos asin atan atan2 cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs floor fma fmax fmin fmod hypot lgamma
    log log10 log1p log2 pow rint rsqrt sin sinh sqrt tan tanh trunc
"""
_RESERVED = frozenset([*KEYWORDS, *_WORDS.split(), *_MATH.split(), *(f"{name}f" for name in _MATH.split())])
# Families that the dialects' headers own. Capitals may be a macro, and each driver has its own.
_TAKEN = re.compile(
    r"[A-Z][A-Z0-9_]{2,}|(krn|cl|cles|CL|CLK|as|convert|get|make|native|atom|atomic|pocl|cuda|nv)_.*|(atomic|cuda)[A-Z].*"
    r"|.*_t|[iuf](8|16|32|64)|bf16|(u?(char|short|int|long|longlong)|float|double|half|bool|quad)[0-9x]+"
)
_LONGEST = 60


def _spelled(letter: str) -> str:
    if letter.isascii():
        return letter if letter.isalnum() else "_"
    if unicodedata.combining(letter):
        return ""
    return f"_{unicodedata.name(letter, 'x').split()[-1].split('-')[-1].lower()}_"


def ascii_name(name: str) -> str:
    """`Δt` becomes `delta_t`."""
    text = "".join(map(_spelled, unicodedata.normalize("NFKD", name)))
    text = re.sub("_+", "_", text[:_LONGEST]).strip("_")
    return text if text[:1].isalpha() else f"v{text}"


_ESCAPES = {ord("\n"): "\\n", ord("\\"): "\\\\", ord('"'): '\\"', ord("?"): "\\?"}


def string(text: str | None) -> str:
    """A literal. Octal escapes end after three digits, whatever follows."""
    data = (text or "").encode("utf-8", "surrogateescape")
    return '"{}"'.format("".join(_ESCAPES.get(b) or (chr(b) if 32 <= b < 127 else f"\\{b:03o}") for b in data))


def directive(span: Span) -> str:
    return f"#line {span.line} {string(span.source.name)}"


def comment(text: str) -> str:
    """One line that no backslash or trigraph can join to the next."""
    return "// " + re.sub(r"[^ -~]|\\|(?<=\?)\?", " ", text.strip()[:100]).rstrip()


class Names:
    """Hands out each identifier once."""

    def __init__(self) -> None:
        self.used: set[str] = set()
        self.counts: Counter[str] = Counter()

    def fresh(self, wish: str) -> str:
        stem = ascii_name(wish)
        while True:
            self.counts[stem] += 1
            name = stem if self.counts[stem] == 1 else f"{stem}_{self.counts[stem]}"
            if name in _RESERVED or _TAKEN.fullmatch(name):
                name += "_"
            if name not in self.used:
                self.used.add(name)
                return name
