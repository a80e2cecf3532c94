"""The values of number and string tokens."""

from __future__ import annotations

import re
from fractions import Fraction

from krn.dsl.limits import MAX_LITERAL_BITS
from krn.dsl.mistakes import mistake
from krn.dsl.syntax import Imaginary
from krn.dsl.tokens import Token

_MAX_DIGITS = MAX_LITERAL_BITS * 3 // 10
_FLOAT = re.compile(r"(?P<digits>[0-9.]+)(?:e(?P<exponent>[-+]?[0-9]+))?")
_ESCAPES = {'"': '"', "\\": "\\", "n": "\n", "t": "\t"}


def number_value(token: Token) -> int | Fraction | Imaginary:
    text = token.text.replace("_", "").lower()
    if text.endswith("j") and _FLOAT.fullmatch(text[:-1]):
        return Imaginary(Fraction(_real_value(text[:-1], token)))
    return _real_value(text, token)


def _real_value(text: str, token: Token) -> int | Fraction:
    if len(text) > _MAX_DIGITS:
        raise mistake(f"this number has more than {_MAX_DIGITS} digits", token.span)
    if re.fullmatch("[0-9]+", text):
        return int(text)
    if re.fullmatch("0x[0-9a-f]+|0b[01]+|0o[0-7]+", text):
        return int(text, 0)
    parts = _FLOAT.fullmatch(text)
    if not parts:
        hint = "a number takes no suffix: its context or a cast gives it a type, as in `f64(0.5)`"
        if text.endswith("i") and _FLOAT.fullmatch(text[:-1]):
            hint = f"an imaginary number ends in j: `{token.text[:-1]}j`"
        raise mistake(f"`{token.text}` is not a number", token.span, hint)
    digits, exponent = Fraction(parts["digits"]), int(parts["exponent"] or 0)
    if digits and exponent > _MAX_DIGITS:
        raise mistake(f"`{token.text}` does not fit any type", token.span, "infinity is written `inf`")
    # Far below the least f64, one small number rounds like another.
    return digits * Fraction(10) ** max(min(exponent, _MAX_DIGITS), -2 * _MAX_DIGITS)


def string_value(token: Token) -> str:
    def unescape(match: re.Match[str]) -> str:
        if match[1] not in _ESCAPES:
            raise mistake(f"unknown escape `{match[0]}`", token.span, r"a string takes \" \\ \n and \t")
        return _ESCAPES[match[1]]

    return re.sub(r"\\(.)", unescape, token.text[1:-1])
