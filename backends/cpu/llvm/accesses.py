"""Loads and stores for the active lanes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from krn.backends.cpu.llvm.vectors import Mask, Value, Vectors, stored_type
from krn.backends.cpu.llvm.writer import suffix
from krn.backends.cpu.target import CACHE_LINE
from krn.compiler.nest.strides import NEAR
from krn.dsl.types import BOOL, Scalar

_PAGE = 4096  # or more


@dataclass(frozen=True)
class Address:
    """Lane `k` is `k * stride` scalars past `base`, or, without a stride, as many as `offsets` says."""

    type: Scalar
    base: str
    stride: int | None
    offsets: Value | None = None
    padded: bool = False  # the thread owns the memory of every lane, active or not
    streams: str | None = None  # an i1: whether whole lines should pass the cache by
    pitch: tuple[str, str] | None = None  # if the offsets are evenly spaced: the first, and the step, as i64s

    @property
    def size(self) -> int:
        return self.type.bits // 8

    @property
    def is_near(self) -> bool:
        return self.stride is not None and abs(self.stride) <= NEAR


class Accesses:
    """Some lane is active at each call. Values are given and returned in their own types: a bool is not a byte."""

    def __init__(self, lanes: Vectors) -> None:
        self.lanes = lanes
        self.out = lanes.out

    def pointers(self, address: Address) -> str:
        offsets = address.offsets
        if offsets is None:
            assert address.stride is not None
            steps = self.lanes.constants("i32", (lane * address.stride for lane in range(self.lanes.width)))
            indices = f"{self.lanes.of('i32')} {steps}"
        else:
            indices = f"{self.lanes.type_of(offsets.type)} {self.lanes.vector(offsets)}"
        return self.out.value(f"getelementptr {stored_type(address.type)}, ptr {address.base}, {indices}")

    def moved(self, address: Address, count: int | str) -> str:
        return self.out.value(f"getelementptr {stored_type(address.type)}, ptr {address.base}, i64 {count}")

    def from_stored(self, type_: Scalar, text: str, wide: bool) -> Value:
        if type_ == BOOL:
            text = self.out.value(f"icmp ne {self.lanes.of('i8') if wide else 'i8'} {text}, zeroinitializer")
        return Value(type_, text, None if wide else 0)

    def to_stored(self, value: Value, wide: bool) -> str:
        text = self.lanes.vector(value) if wide else value.text
        if value.type != BOOL:
            return text
        source, target = (self.lanes.bools, self.lanes.of("i8")) if wide else ("i1", "i8")
        return self.out.value(f"zext {source} {text} to {target}")

    def load(self, address: Address, mask: Mask | None) -> Value:
        """Idle lanes get zero, unless the address is uniform or padded."""
        element = stored_type(address.type)
        if address.stride == 0:
            text = self.out.value(f"load {element}, ptr {address.base}, align {address.size}")
            return self.from_stored(address.type, text, wide=False)
        near = address.is_near
        if (mask is None and near) or (address.padded and address.stride == 1):
            text = self.load_whole(address)
        elif mask and address.stride == 1 and not self.masks_loads(address):
            text = self.load_within_page(address, mask)
        elif mask and near and address.stride != 1:
            text = self.load_if_all_active(address, mask, self.load_whole)
        elif not near and not self.lanes.gathers:
            text = self.load_if_all_active(address, mask, self.load_each) if mask else self.load_each(address)
        else:
            text = self.load_some(address, mask)
        return self.from_stored(address.type, text, wide=True)

    def prefetch(self, address: Address, distance: int, is_early: bool = False) -> None:
        if address.stride is None or not 0 <= address.stride * address.size <= CACHE_LINE * 2:
            return
        span = self.lanes.width * address.stride * address.size
        ahead = max(distance, span) if span and distance else 0
        for offset in range(0, span or 1, CACHE_LINE):
            at = self.out.value(f"getelementptr i8, ptr {address.base}, i64 {ahead + offset}")
            self.out.call(
                "void", "llvm.prefetch.p0", ("ptr", at), ("i32", "0"), ("i32", str(3 - is_early)), ("i32", "1")
            )

    def masks_loads(self, address: Address) -> bool:
        target = self.lanes.target
        return target.has_mask_registers or (target.has("avx") and address.size >= 4)

    def load_whole(self, address: Address) -> str:
        """All from the lowest lane's scalar to the highest's, of which the lanes keep their own."""
        assert address.stride
        width, stride, element = self.lanes.width, address.stride, stored_type(address.type)
        type_ = self.lanes.of(element)
        if stride == 1:
            return self.out.value(f"load {type_}, ptr {address.base}, align {address.size}")
        lowest, span = min(0, (width - 1) * stride), (width - 1) * abs(stride) + 1
        starts = [min(at, span - width) for at in range(0, span, width)]
        pieces = [
            self.out.value(f"load {type_}, ptr {self.moved(address, lowest + start)}, align {address.size}")
            for start in starts
        ]
        while len(pieces) & len(pieces) - 1:
            pieces.append("poison")
        count = len(pieces) * width
        places = [lane * stride - lowest for lane in range(width)]
        picks = [place // width * width + place - starts[place // width] for place in places]
        return self.lanes.shuffle(
            f"<{count} x {element}>", self.lanes.joined(element, width, pieces, count), "poison", picks
        )

    def load_each(self, address: Address) -> str:
        element, text = stored_type(address.type), "poison"
        for lane, offset in enumerate(self.offsets_of_lanes(address)):
            at = self.out.value(f"getelementptr {element}, ptr {address.base}, {offset}")
            loaded = self.out.value(f"load {element}, ptr {at}, align {address.size}")
            text = self.out.value(f"insertelement {self.lanes.of(element)} {text}, {element} {loaded}, i32 {lane}")
        return text

    def offsets_of_lanes(self, address: Address) -> Iterator[str]:
        """Those in a vector go through memory, by volatile loads, or LLVM would extract them from the register."""
        if address.offsets is None:
            yield from (f"i64 {lane * (address.stride or 0)}" for lane in range(self.lanes.width))
            return
        if address.pitch:
            first, step = address.pitch
            for lane in range(self.lanes.width):
                yield f"i64 {self.out.value(f'add i64 {first}, ' + self.out.value(f'mul i64 {step}, {lane}'))}"
            return
        index = stored_type(address.offsets.type)
        spilled = Address(address.offsets.type, self.out.slot(self.lanes.of(index)), 1)
        self.store(spilled, address.offsets, None)
        for lane in range(self.lanes.width):
            yield f"{index} {self.out.value(f'load volatile {index}, ptr {self.moved(spilled, lane)}')}"

    def load_within_page(self, address: Address, mask: Mask) -> str:
        """Without masked loads. A vector that lies in the page of an active lane can be read whole.

        It is volatile, since idle lanes may lie past the end of the memory.
        """
        out, type_ = self.out, self.lanes.of(stored_type(address.type))
        offset = out.value(f"and i64 {out.value(f'ptrtoint ptr {address.base} to i64')}, {_PAGE - 1}")
        fits = out.value(f"icmp ule i64 {offset}, {_PAGE - self.lanes.width * address.size}")

        def whole(address: Address) -> str:
            loaded = out.value(f"load volatile {type_}, ptr {address.base}, align {address.size}")
            return self.lanes.blend(mask, type_, loaded, "zeroinitializer")

        return self.load_if(out.value(f"and i1 {fits}, {self.lanes.any(mask)}"), address, mask, whole)

    def load_if_all_active(self, address: Address, mask: Mask, load_all: Callable[[Address], str]) -> str:
        return self.load_if(self.lanes.all(mask), address, mask, load_all)

    def load_if(self, condition: str, address: Address, mask: Mask, load_all: Callable[[Address], str]) -> str:
        type_ = self.lanes.of(stored_type(address.type))
        slot, some, done = self.out.slot(type_), self.out.name("some"), self.out.name("loaded")
        self.out.go_on_if(condition, some)
        self.out.do(f"store {type_} {load_all(address)}, ptr {slot}")
        self.out.jump(done)
        self.out.start(some)
        self.out.do(f"store {type_} {self.load_some(address, mask)}, ptr {slot}")
        self.out.enter(done)
        return self.out.value(f"load {type_}, ptr {slot}")

    def load_some(self, address: Address, mask: Mask | None) -> str:
        type_, active = self.lanes.of(stored_type(address.type)), (self.lanes.bools, self.lanes.active(mask))
        name, where, stride = "load", ("ptr", address.base), address.stride or 0
        if spreads := stride == 2 and self.masks_loads(address):
            type_, active = type_.replace(str(self.lanes.width), str(2 * self.lanes.width), 1), self.spread(*active, 2)
        elif stride != 1:
            name, where = "gather", (self.lanes.of("ptr"), self.pointers(address))
        function = f"llvm.masked.{name}.{suffix(type_)}.{suffix(where[0])}"
        text = self.out.call(type_, function, where, ("i32", str(address.size)), active, (type_, "zeroinitializer"))
        return self.lanes.shuffle(type_, text, "poison", range(0, 2 * self.lanes.width, 2)) if spreads else text

    def store(self, address: Address, value: Value, mask: Mask | None) -> None:
        """Where lanes collide, the last one's value stays."""
        if address.stride == 0:
            text = self.to_stored(value if value.is_uniform else self.last_active(value, mask), wide=False)
            self.out.do(f"store {stored_type(address.type)} {text}, ptr {address.base}, align {address.size}")
            return
        type_, text = self.lanes.of(stored_type(address.type)), self.to_stored(value, wide=True)
        if address.stride == 1 and mask and address.padded:
            self.store_whole(address, self.lanes.blend(mask, type_, text, self.load_whole(address)), is_blended=True)
        elif mask is None:
            self.store_whole(address, text)
        elif address.stride == 1 and not self.lanes.target.has_mask_registers:
            some, done = self.out.name("some"), self.out.name("stored")
            self.out.go_on_if(self.lanes.all(mask), some)
            self.store_whole(address, text)
            self.out.jump(done)
            self.out.start(some)
            self.store_some(address, text, mask)
            self.out.enter(done)
        else:
            self.store_some(address, text, mask)

    def store_whole(self, address: Address, text: str, is_blended: bool = False) -> None:
        type_, last = self.lanes.of(stored_type(address.type)), self.lanes.width - 1
        if address.stride == 1 and address.streams and self.lanes.width * address.size >= CACHE_LINE:
            self.store_lines(address, type_, text)
        elif address.stride == 1:
            # LLVM makes a masked store of one that keeps some lanes' old values, unless it is volatile.
            keeps = self.lanes.target.has_slow_masked_stores and (is_blended or not address.padded)
            self.out.do(f"store {'volatile ' * keeps}{type_} {text}, ptr {address.base}, align {address.size}")
        elif address.stride == -1:
            reverse = self.lanes.shuffle(type_, text, "poison", range(last, -1, -1))
            self.out.do(f"store {type_} {reverse}, ptr {self.moved(address, -last)}, align {address.size}")
        elif address.pitch and not self.lanes.target.has_mask_registers:
            self.store_each(address, text)
        else:
            self.store_some(address, text, None)

    def store_each(self, address: Address, text: str) -> None:
        element = stored_type(address.type)
        for lane, offset in enumerate(self.offsets_of_lanes(address)):
            at = self.out.value(f"getelementptr {element}, ptr {address.base}, {offset}")
            value = self.out.value(f"extractelement {self.lanes.of(element)} {text}, i32 {lane}")
            self.out.do(f"store {element} {value}, ptr {at}, align {address.size}")

    def store_lines(self, address: Address, type_: str, text: str) -> None:
        """A streamed line is not read first. It is volatile so that LLVM does not merge it with the plain store."""
        out, plain, done = self.out, self.out.name("cached"), self.out.name("stored")
        offset = out.value(f"and i64 {out.value(f'ptrtoint ptr {address.base} to i64')}, {CACHE_LINE - 1}")
        out.go_on_if(out.value(f"and i1 {address.streams}, {out.value(f'icmp eq i64 {offset}, 0')}"), plain)
        out.do(f"store volatile {type_} {text}, ptr {address.base}, align {CACHE_LINE}, !nontemporal !{{i32 1}}")
        out.jump(done)
        out.start(plain)
        out.do(f"store {type_} {text}, ptr {address.base}, align {address.size}")
        out.enter(done)

    def store_some(self, address: Address, text: str, mask: Mask | None) -> None:
        type_ = self.lanes.of(stored_type(address.type))
        active = (self.lanes.bools, self.lanes.active(mask))
        name, where, stride = "store", ("ptr", address.base), address.stride or 0
        if 1 < stride <= NEAR and self.lanes.target.has_mask_registers:
            (type_, text), active = self.spread(type_, text, stride), self.spread(*active, stride)
        elif stride != 1:
            name, where = "scatter", (self.lanes.of("ptr"), self.pointers(address))
        function = f"llvm.masked.{name}.{suffix(type_)}.{suffix(where[0])}"
        self.out.call("void", function, (type_, text), where, ("i32", str(address.size)), active)

    def spread(self, type_: str, text: str, stride: int) -> tuple[str, str]:
        """The type and value of a vector that has zeros between the lanes."""
        width = self.lanes.width
        picks = [width if place % stride else place // stride for place in range(width * stride)]
        return type_.replace(str(width), str(len(picks)), 1), self.lanes.shuffle(type_, text, "zeroinitializer", picks)

    def last_active(self, value: Value, mask: Mask | None) -> Value:
        last = self.lanes.width - 1
        if mask is None:
            return self.lanes.lane(value, str(last))
        leading = self.out.call("i64", "llvm.ctlz.i64", ("i64", self.lanes.bits(mask)), ("i1", "true"))
        number = self.out.value(f"trunc i64 {self.out.value(f'sub i64 63, {leading}')} to i32")
        return self.lanes.lane(value, number)
