"""Values over the lanes of a vector, and masks of the lanes that are active."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from dataclasses import dataclass

from krn.backends.cpu.llvm.writer import Writer, suffix
from krn.backends.cpu.target import Target
from krn.compiler.interval_arithmetic import Interval, whole, within
from krn.dsl import halves
from krn.dsl.arithmetic import wrap
from krn.dsl.types import BOOL, I32, Number, Scalar


@dataclass(frozen=True)
class Value:
    """With a `stride`, `text` is a scalar, and lane `k` holds `text + k * stride`. Without, it is a vector.

    Under 64 bits, a strided value does not wrap in the lanes that have a work-item.
    """

    type: Scalar
    text: str
    stride: int | None = 0
    known: Interval | None = None  # of an integer, in the lanes that have a work-item

    @property
    def is_uniform(self) -> bool:
        return self.stride == 0

    @property
    def bounds(self) -> Interval:
        return self.known or whole(self.type)

    def fits(self, type_: Scalar) -> bool:
        return within(self.bounds, whole(type_))


@dataclass(frozen=True)
class Mask:
    """Without mask registers this is a vector of integers, all ones or zero, which is what blends and tests take."""

    text: str


def scalar_type(type_: Scalar) -> str:
    return f"i{type_.bits}" if type_.is_integer else type_.format.llvm  # `mulhi` doubles an integer's width


def stored_type(type_: Scalar) -> str:
    return "i8" if type_ == BOOL else scalar_type(type_)


def literal(value: Number, type_: Scalar) -> str:
    if type_.is_half:
        return literal(halves.to_bits(value, type_), type_.word)
    if type_.is_float:
        return "0x" + struct.pack(">d", value).hex().upper()
    if type_ == BOOL:
        return "true" if value else "false"
    half = 1 << type_.bits - 1
    return str((int(value) + half) % (2 * half) - half)


def constant(value: Number, type_: Scalar) -> Value:
    return Value(type_, literal(value, type_), 0, (int(value), int(value)) if type_.is_integer else None)


class Vectors:
    """Writes instructions on `width` lanes. A mask of None has them all."""

    def __init__(self, out: Writer, target: Target, width: int, mask_bits: int, gathers: bool = True) -> None:
        self.gathers = gathers  # else scattered lanes load one by one, where all are active
        self.out = out
        self.target = target
        self.width = width
        self.bools = self.of("i1")
        self._mask_bits = 1 if target.has_mask_registers else mask_bits
        self.mask_type = self.of(f"i{self._mask_bits}")
        self._masks: dict[str, Mask] = {}  # that vectors of bools were made from

    def of(self, element: str) -> str:
        return f"<{self.width} x {element}>"

    def type_of(self, type_: Scalar) -> str:
        return self.of(scalar_type(type_))

    def constants(self, element: str, values: Iterable[object]) -> str:
        return f"<{', '.join(f'{element} {value}' for value in values)}>"

    def splat(self, element: str, text: str) -> str:
        if not text.startswith("%"):
            return f"splat ({element} {text})"
        type_ = self.of(element)
        first = self.out.value(f"insertelement {type_} poison, {element} {text}, i32 0")
        return self.out.value(f"shufflevector {type_} {first}, {type_} poison, {self.of('i32')} zeroinitializer")

    def shuffle(self, type_: str, first: str, second: str, picks: Iterable[int]) -> str:
        order = list(picks)
        chosen = f"<{len(order)} x i32> {self.constants('i32', order)}"
        # LLVM 22 drops a product of fewer than 16 bytes if one factor is a shuffled quotient. So these stay in place.
        if type_.endswith(" x i8>") and len(order) < 16:
            first = self._fenced(type_, first) if first.startswith("%") else first
            shuffled = self.out.value(f"shufflevector {type_} {first}, {type_} {second}, {chosen}")
            return self._fenced(f"<{len(order)} x i8>", shuffled)
        return self.out.value(f"shufflevector {type_} {first}, {type_} {second}, {chosen}")

    def _fenced(self, type_: str, text: str) -> str:
        """The same vector of integers, where LLVM cannot see how it was made."""
        count, bits = map(int, type_[1:-1].split(" x i"))
        if count * bits % 32:
            return text
        floats = f"<{count * bits // 32} x float>"
        fenced = self.out.intrinsic("arithmetic.fence", floats, self.out.value(f"bitcast {type_} {text} to {floats}"))
        return self.out.value(f"bitcast {floats} {fenced} to {type_}")

    def joined(self, element: str, size: int, pieces: list[str], count: int) -> str:
        """The first `count` lanes of vectors of `size` lanes, end to end. Their number is a power of two."""
        while len(pieces) > 1:
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            pieces = [self.shuffle(f"<{size} x {element}>", a, b, range(2 * size)) for a, b in pairs]
            size *= 2
        return self.shuffle(f"<{size} x {element}>", pieces[0], "poison", range(count))

    def interleaved(self, type_: str, rows: list[str]) -> list[str]:
        """As many vectors, with the first lane of each row, then the second, and so on. The rows are a power of two."""
        # Each round rotates the bits of an element's number by one.
        half, width = len(rows) // 2, self.width
        picks = [[start + lane // 2 + lane % 2 * width for lane in range(width)] for start in (0, width // 2)]
        for _ in range(half.bit_length()):
            rows = [self.shuffle(type_, rows[row], rows[row + half], own) for row in range(half) for own in picks]
        return rows

    def deinterleaved(self, type_: str, rows: list[str]) -> list[str]:
        """The inverse of `interleaved`."""
        picks = [range(start, 2 * self.width, 2) for start in (0, 1)]
        for _ in range(len(rows).bit_length() - 1):
            rows = [self.shuffle(type_, a, b, own) for own in picks for a, b in zip(rows[::2], rows[1::2], strict=True)]
        return rows

    def vector(self, value: Value) -> str:
        if value.stride is None:
            return value.text
        element = scalar_type(value.type)
        base = self.splat(element, value.text)
        if value.stride == 0:
            return base
        steps = self.constants(element, (literal(lane * value.stride, value.type) for lane in range(self.width)))
        return self.out.value(f"add {self.of(element)} {base}, {steps}")

    def low_half(self, value: Value, type_: Scalar = I32) -> Value:
        """A 64-bit integer modulo 2^32."""
        known = value.known if value.fits(type_) else None
        if value.stride is None:
            return Value(type_, self.out.value(f"trunc {self.of('i64')} {value.text} to {self.of('i32')}"), None, known)
        if value.text.startswith("%"):
            return Value(type_, self.out.value(f"trunc i64 {value.text} to i32"), value.stride, known)
        return Value(type_, literal(wrap(int(value.text), type_), type_), value.stride, known)

    def lane(self, value: Value, number: str) -> Value:
        text = self.out.value(f"extractelement {self.type_of(value.type)} {self.vector(value)}, i32 {number}")
        return Value(value.type, text)

    def mask(self, bools: str) -> Mask:
        if self._mask_bits == 1:
            return Mask(bools)
        if bools in self._masks:
            return self._masks[bools]
        mask = Mask(self.out.value(f"sext {self.bools} {bools} to {self.mask_type}"))
        return self.kept(mask) if bools.startswith("%") else mask

    def logic(self, op: str, *bools: str) -> str:
        """`and`, `or`, `xor` or `not`, done on masks."""
        a, b = *(self.mask(each).text for each in bools), *[f"splat (i{self._mask_bits} -1)"] * (op == "not")
        return self.active(Mask(self.out.value(f"{'xor' if op == 'not' else op} {self.mask_type} {a}, {b}")))

    def kept(self, mask: Mask | None) -> Mask:
        """LLVM would combine masks, and carry them to other blocks, as bools, which are costly to pack and unpack."""
        if mask is None:
            return Mask(f"splat (i{self._mask_bits} -1)")
        return mask if self._mask_bits == 1 else Mask(self._fenced(self.mask_type, mask.text))

    def active(self, mask: Mask | None) -> str:
        """As a vector of bools."""
        if mask is None:
            return "splat (i1 true)"
        if self._mask_bits == 1:
            return mask.text
        bools = self.out.value(f"icmp slt {self.mask_type} {mask.text}, zeroinitializer")
        self._masks[bools] = mask
        return bools

    def restrict(self, mask: Mask | None, bools: str) -> Mask:
        other = self.mask(bools)
        return other if mask is None else Mask(self.out.value(f"and {self.mask_type} {mask.text}, {other.text}"))

    def without(self, mask: Mask | None, other: Mask) -> Mask:
        rest = self.out.value(f"xor {self.mask_type} {other.text}, splat (i{self._mask_bits} -1)")
        return Mask(rest if mask is None else self.out.value(f"and {self.mask_type} {mask.text}, {rest}"))

    def bits(self, mask: Mask | None) -> str:
        """As an i64 with a bit for each lane."""
        packed = self.out.value(f"bitcast {self.bools} {self.active(mask)} to i{self.width}")
        return packed if self.width == 64 else self.out.value(f"zext i{self.width} {packed} to i64")

    def any(self, mask: Mask) -> str:
        return self._over_lanes("or", mask)

    def all(self, mask: Mask) -> str:
        return self._over_lanes("and", mask)

    def _over_lanes(self, op: str, mask: Mask) -> str:
        text, count, element = mask.text, self.width, f"i{self._mask_bits}"
        while count * self._mask_bits > 8 * self.target.vector_bytes:
            type_, count = f"<{count} x {element}>", count // 2
            low, high = (self.shuffle(type_, text, "poison", range(at, at + count)) for at in (0, count))
            text = self.out.value(f"{op} <{count} x {element}> {low}, {high}")
        bools = f"<{count} x i1>"
        if self._mask_bits > 1:
            text = self.out.value(f"icmp slt <{count} x {element}> {text}, zeroinitializer")
        return self.out.call("i1", f"llvm.vector.reduce.{op}.{suffix(bools)}", (bools, text))

    def blend(self, mask: Mask | None, type_: str, new: str, old: str) -> str:
        if mask is None:
            return new
        return self.out.value(f"select {self.bools} {self.active(mask)}, {type_} {new}, {type_} {old}")
