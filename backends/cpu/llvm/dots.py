"""The operations of `lowering.dots.DOTS`, in pieces of one register."""

from __future__ import annotations

from krn.backends.cpu.llvm.vectors import Vectors

_PAIR_SUMS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def _in_register(lanes: Vectors, name: str, count: int, total: str, *words: str) -> str:
    out, sums = lanes.out, f"<{count} x i32>"
    if name == "dot_u8_i8":
        return out.call(sums, f"llvm.x86.avx512.vpdpbusd.{32 * count}", *((sums, own) for own in (total, *words)))
    short = f"<{2 * count} x i16>" if name == "dot_i16" else f"<{4 * count} x i8>"
    factors = [(short, out.value(f"bitcast {sums} {own} to {short}")) for own in words]
    if name == "dot_i16":  # LLVM fuses the two where the processor can
        return out.value(f"add {sums} {total}, {out.call(sums, f'llvm.x86.{_PAIR_SUMS[count]}', *factors)}")
    return out.call(
        sums, f"llvm.aarch64.neon.{'s' if name == 'dot_i8' else 'u'}dot.v4i32.v16i8", (sums, total), *factors
    )


def dot(lanes: Vectors, name: str, *vectors: str) -> str:
    """The lanes fill whole registers."""
    count, pieces = lanes.target.vector_bytes // 4, []
    for first in range(0, lanes.width, count):
        parts = (lanes.shuffle(lanes.of("i32"), own, "poison", range(first, first + count)) for own in vectors)
        pieces.append(_in_register(lanes, name, count, *parts))
    return lanes.joined("i32", count, pieces, lanes.width)
