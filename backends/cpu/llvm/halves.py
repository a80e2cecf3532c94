"""Conversions between f32 and halves, which lie in registers as their 16 bits.

LLVM would call a library where a processor lacks the instruction, and x86's instruction for bf16 flushes denormals.
So only f16 uses instructions, and all else is integer arithmetic.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from krn.dsl.types import BF16, F16, F32, I32, U16, Scalar

if TYPE_CHECKING:
    from krn.backends.cpu.llvm.arithmetic import Arithmetic

_SHORT, _LONG = F16.format, F32.format
_DROPPED = _LONG.fraction_bits - _SHORT.fraction_bits
_REBIAS = _LONG.bias - _SHORT.bias << _LONG.fraction_bits
_LEAST_DENORMAL = 2.0 ** (_SHORT.min_exponent - _SHORT.fraction_bits)


class Halves:
    def __init__(self, arithmetic: Arithmetic) -> None:
        self._own, self._out = arithmetic, arithmetic.out
        self._has_instructions = arithmetic.lanes.target.converts_f16

    def widened(self, source: Scalar, text: str) -> str:
        own = self._own
        if source == F16 and self._has_instructions:
            half = self._out.value(f"bitcast {own.type(U16)} {text} to {own.shaped('half')}")
            return self._fenced(self._out.value(f"fpext {own.shaped('half')} {half} to {own.type(F32)}"))
        bits = own.convert("zext", U16, text, I32)
        return own.convert("bitcast", I32, self._op("shl", bits, 16) if source == BF16 else self._from_f16(bits), F32)

    def narrowed(self, text: str, target: Scalar) -> str:
        own = self._own
        if target == F16 and self._has_instructions:
            half = self._out.value(f"fptrunc {own.type(F32)} {self._fenced(text)} to {own.shaped('half')}")
            return self._out.value(f"bitcast {own.shaped('half')} {half} to {own.type(U16)}")
        bits = own.convert("bitcast", F32, text, I32)
        number = self._rounded(bits, 16) if target == BF16 else self._to_f16(text, bits)
        is_nan = own.on_floats("isnan", F32, [text])
        return own.convert("trunc", I32, own.select(is_nan, I32, own.number(target.format.quiet_nan, I32), number), U16)

    def _fenced(self, text: str) -> str:
        """LLVM would do the arithmetic around it in its own `half`, much of which goes lane by lane."""
        return self._out.intrinsic("arithmetic.fence", self._own.type(F32), text)

    def _op(self, instruction: str, a: str, b: str | int) -> str:
        return self._own.binary(instruction, I32, a, self._own.number(b, I32) if isinstance(b, int) else b)

    def _rounded(self, bits: str, dropped: int) -> str:
        """To nearest even. A carry goes into the exponent, as it should."""
        is_odd = self._op("and", self._op("lshr", bits, dropped), 1)
        return self._op("lshr", self._op("add", self._op("add", bits, (1 << dropped - 1) - 1), is_odd), dropped)

    def _from_f16(self, bits: str) -> str:
        own, op = self._own, self._op
        size = op("and", bits, _SHORT.sign_mask - 1)
        moved = op("shl", size, _DROPPED)
        is_finite = op("icmp slt", size, _SHORT.exponent_mask)
        normal = own.select(is_finite, I32, op("add", moved, _REBIAS), op("or", moved, _LONG.exponent_mask))
        scaled = own.binary("fmul", F32, own.convert("sitofp", I32, size, F32), own.number(_LEAST_DENORMAL, F32))
        is_denormal = op("icmp sle", size, _SHORT.fraction_mask)
        result = own.select(is_denormal, I32, own.convert("bitcast", F32, scaled, I32), normal)
        return op("or", result, op("shl", op("and", bits, _SHORT.sign_mask), 16))

    def _to_f16(self, text: str, bits: str) -> str:
        own, op = self._own, self._op
        size = op("and", bits, _LONG.sign_mask - 1)
        normal = self._rounded(op("sub", size, _REBIAS), _DROPPED)
        normal = self._out.intrinsic("smin", own.type(I32), normal, own.number(_SHORT.exponent_mask, I32))
        # An f32 of this size has the spacing of f16's denormals, so the sum's low bits count them.
        anchor = own.number(_LEAST_DENORMAL * 2**_LONG.fraction_bits, F32)
        anchored = own.binary("fadd", F32, own.on_floats("abs", F32, [text]), anchor)
        denormal = op("and", own.convert("bitcast", F32, anchored, I32), _LONG.fraction_mask)
        is_denormal = op("icmp slt", size, _REBIAS + (1 << _LONG.fraction_bits))
        return op(
            "or", own.select(is_denormal, I32, denormal, normal), op("and", op("lshr", bits, 16), _SHORT.sign_mask)
        )
