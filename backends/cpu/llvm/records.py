"""Moves adjacent scalars of each lane at once, and turns them in registers. That beats a gather or scatter for each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from krn.backends.cpu.llvm.accesses import Accesses, Address
from krn.backends.cpu.llvm.neighbours import Run, find_runs
from krn.backends.cpu.llvm.state import State
from krn.backends.cpu.llvm.vectors import Mask, Value
from krn.backends.cpu.llvm.writer import suffix
from krn.backends.cpu.target import CACHE_LINE
from krn.compiler import ir

_PIECE_BYTES = 32


class Records:
    """For one block. Scalars travel as integers, since a record's fields may differ in type."""

    def __init__(self, state: State, block: Sequence[ir.Statement]) -> None:
        self._state, self._lanes, self._out = state, state.lanes, state.out
        runs = find_runs(block, state.storage.kernel.aliased) if state.lanes.width > 1 else ()
        self._runs = {position: run for run in runs for position in run}
        self._addresses: dict[Run, Address | None] = {}  # of a run's lowest scalar; None if its accesses stay apart
        self._bits: dict[int, str] = {}  # by position: loaded before its turn, or still to be stored

    def takes(self, position: int, access: ir.Load | ir.Store) -> bool:
        """Whether this has dealt with the access."""
        state, lanes, run = self._state, self._lanes, self._runs.get(position)
        if run is not None and run not in self._addresses:
            self._addresses[run] = self._address(access, run.index(position), len(run))
        if run is None or (address := self._addresses[run]) is None:
            return False
        integers = lanes.of(f"i{address.type.bits}")
        if isinstance(access, ir.Load):
            if position == min(run):
                self._load(run, address, self._mask(access))
            text = self._out.value(f"bitcast {integers} {self._bits[position]} to {lanes.type_of(access.var.type)}")
            state.define(access.var, Value(access.var.type, text, None))
            return True
        value = state.evaluate(access.value)
        self._bits[position] = self._out.value(
            f"bitcast {lanes.type_of(value.type)} {lanes.vector(value)} to {integers}"
        )
        if position == max(run):
            self._by_mask(address, self._mask(access), partial(self._store, run, address))
        return True

    def _address(self, access: ir.Load | ir.Store, offset: int, length: int) -> Address | None:
        address = self._state.storage.address(access.place, self._lanes, self._state.evaluate)
        is_pair = length == 2 and address.size > 1
        is_plain = self._mask(access) is None
        if is_pair and not self._lanes.target.has_mask_registers:  # a masked one would go lane by lane
            is_plain = True
        is_solid = address.stride == length and is_plain and (is_pair or isinstance(access, ir.Store))
        if (address.is_near and not is_solid) or (address.size == 1 and length < 3):
            return None
        return replace(address, base=Accesses(self._lanes).moved(address, -offset))

    def _mask(self, access: ir.Load | ir.Store) -> Mask | None:
        state, when = self._state, access.place.when
        return (
            state.mask
            if when == ir.TRUE
            else self._lanes.restrict(state.mask, self._lanes.vector(state.evaluate(when)))
        )

    def _pieces(self, run: Run, address: Address) -> Iterator[tuple[int, Run]]:
        """Each has a power of two of scalars, and comes with its offset. The last may overlap the one before."""
        most = min(self._lanes.width, min(_PIECE_BYTES, self._lanes.target.vector_bytes) // address.size)
        done = 0
        while done < len(run):
            length = min(most, 1 << len(run).bit_length() - 1, max(2, 1 << (len(run) - done - 1).bit_length()))
            start = min(done, len(run) - length)
            yield start, run[start : start + length]
            done = start + length

    def _pointers(self, address: Address, mask: Mask | None, idle: str) -> Callable[[int], str]:
        """Gives a lane's pointer. Idle lanes point at `idle`, so that none needs a branch."""
        accesses = Accesses(self._lanes)
        if mask is None and (stride := address.stride) is not None:
            return lambda lane: accesses.moved(address, lane * stride)
        if mask is None and address.pitch:
            offsets = [own.removeprefix("i64 ") for own in accesses.offsets_of_lanes(address)]
            return lambda lane: accesses.moved(address, offsets[lane])
        return self._each_of(self._all_pointers(address, mask, idle))

    def _all_pointers(self, address: Address, mask: Mask | None, idle: str) -> str:
        lanes = self._lanes
        spare = self._out.value(f"getelementptr i8, ptr {idle}, {lanes.of('i64')} zeroinitializer")
        return lanes.blend(mask, lanes.of("ptr"), Accesses(lanes).pointers(address), spare)

    def _each_of(self, pointers: str) -> Callable[[int], str]:
        out, type_ = self._out, self._lanes.of("ptr")
        out.do(f"store {type_} {pointers}, ptr {(slot := out.slot(type_))}")
        # Volatile, since a load is cheaper than taking a lane from a register.
        return lambda lane: out.value(
            f"load volatile ptr, ptr {out.value(f'getelementptr ptr, ptr {slot}, i64 {lane}')}"
        )

    def _load(self, run: Run, address: Address, mask: Mask | None) -> None:
        lanes, out, element = self._lanes, self._out, f"i{address.type.bits}"
        zeros = f"@zeros{len(run)}"
        out.declarations[zeros] = f"{zeros} = private constant [{len(run)} x i64] zeroinitializer"
        if address.size == 1:
            self._load_bytes(run, address, mask, zeros)
            return
        slots = [out.slot(lanes.of(element)) for _ in run]

        def keep(values: list[str]) -> None:
            for slot, value in zip(slots, values, strict=True):
                out.do(f"store {lanes.of(element)} {value}, ptr {slot}")

        self._by_mask(address, mask, lambda own: keep(self._loaded(run, address, own, zeros)))
        self._bits.update(zip(run, [out.value(f"load {lanes.of(element)}, ptr {slot}") for slot in slots], strict=True))

    def _by_mask(self, address: Address, mask: Mask | None, move: Callable[[Mask | None], None]) -> None:
        """Evenly spaced lanes that are all active need no pointers of their own."""
        if mask is None or (address.stride is None and not address.pitch):
            move(mask)
            return
        out, some, done = self._out, self._out.name("some"), self._out.name("moved")
        out.go_on_if(self._lanes.all(mask), some)
        move(None)
        out.jump(done)
        out.start(some)
        move(mask)
        out.enter(done)

    def _loaded(self, run: Run, address: Address, mask: Mask | None, zeros: str) -> list[str]:
        lanes, out, element = self._lanes, self._out, f"i{address.type.bits}"
        if address.is_near and mask is None:  # the lanes' pairs lie end to end
            starts = (Accesses(lanes).moved(address, number * lanes.width) for number in range(len(run)))
            rows = [out.value(f"load {lanes.of(element)}, ptr {at}, align {address.size}") for at in starts]
            return lanes.deinterleaved(lanes.of(element), rows)
        pointer, bits = self._pointers(address, mask, zeros), dict[int, str]()
        for start, piece in self._pieces(run, address):
            places = (
                out.value(f"getelementptr {element}, ptr {pointer(lane)}, i64 {start}") for lane in range(lanes.width)
            )
            loaded = [out.value(f"load <{len(piece)} x {element}>, ptr {at}, align {address.size}") for at in places]
            share = lanes.width // len(piece)
            rows = [
                lanes.joined(element, len(piece), loaded[at : at + share], lanes.width)
                for at in range(0, lanes.width, share)
            ]
            bits.update(zip(piece, lanes.deinterleaved(lanes.of(element), rows), strict=True))
        return [bits[position] for position in run]

    def _load_bytes(self, run: Run, address: Address, mask: Mask | None, zeros: str) -> None:
        """A word for each lane. That of a pixel of three takes in a fourth byte, which is then dropped.

        It comes from an aligned word that holds one of the three, so it cannot lie in another page.
        """
        lanes, out = self._lanes, self._out
        words, wide, pointers = lanes.of("i32"), lanes.of("i64"), lanes.of("ptr")
        first = self._all_pointers(address, mask, zeros)
        back = "zeroinitializer"  # bytes before the first
        if len(run) == 3:
            low = out.value(f"trunc {wide} {out.value(f'ptrtoint {pointers} {first} to {wide}')} to {words}")
            is_second = out.value(f"icmp eq {words} {out.value(f'and {words} {low}, splat (i32 3)')}, splat (i32 1)")
            back = out.value(f"zext {lanes.bools} {is_second} to {words}")
        for start in (min(at, max(0, len(run) - 4)) for at in range(0, len(run), 4)):
            offsets = out.value(f"sub {words} splat (i32 {start}), {back}")
            text = self._words_at(out.value(f"getelementptr i8, {pointers} {first}, {words} {offsets}"))
            text = out.value(f"lshr {words} {text}, {out.value(f'shl {words} {back}, splat (i32 3)')}")
            for number, position in enumerate(run[start : start + 4]):
                byte = out.value(f"lshr {words} {text}, splat (i32 {8 * number})")
                self._bits[position] = out.value(f"trunc {words} {byte} to {lanes.of('i8')}")

    def _words_at(self, pointers: str) -> str:
        lanes, out = self._lanes, self._out
        words, type_, text = lanes.of("i32"), lanes.of("ptr"), "poison"
        if lanes.gathers:
            function, everywhere = (
                f"llvm.masked.gather.{suffix(words)}.{suffix(type_)}",
                (lanes.bools, lanes.active(None)),
            )
            return out.call(words, function, (type_, pointers), ("i32", "1"), everywhere, (words, text))
        pointer = self._each_of(pointers)
        for lane in range(lanes.width):
            word = out.value(f"load i32, ptr {pointer(lane)}, align 1")
            text = out.value(f"insertelement {words} {text}, i32 {word}, i32 {lane}")
        return text

    def _store(self, run: Run, address: Address, mask: Mask | None) -> None:
        lanes, out, element = self._lanes, self._out, f"i{address.type.bits}"
        if address.is_near and mask is None:
            self._store_solid([self._bits[position] for position in run], address)
            return
        pointer = self._pointers(address, mask, out.slot(f"[{len(run)} x i64]"))
        for start, piece in self._pieces(run, address):
            rows = lanes.interleaved(lanes.of(element), [self._bits[position] for position in piece])
            for lane in range(lanes.width):
                row, first = divmod(lane * len(piece), lanes.width)
                text = lanes.shuffle(lanes.of(element), rows[row], "poison", range(first, first + len(piece)))
                at = out.value(f"getelementptr {element}, ptr {pointer(lane)}, i64 {start}")
                out.do(f"store <{len(piece)} x {element}> {text}, ptr {at}, align {address.size}")

    def _store_solid(self, fields: list[str], address: Address) -> None:
        """Where the lanes' records lie end to end."""
        lanes, element, count = self._lanes, f"i{address.type.bits}", len(fields) * self._lanes.width
        joined = lanes.joined(element, lanes.width, fields + ["poison"] * (len(fields) % 2), count)
        picks = (place % len(fields) * lanes.width + place // len(fields) for place in range(count))
        text = lanes.shuffle(f"<{count} x {element}>", joined, "poison", picks)
        if address.streams and count * address.size % CACHE_LINE == 0:
            Accesses(lanes).store_lines(address, f"<{count} x {element}>", text)
        else:
            self._out.do(f"store <{count} x {element}> {text}, ptr {address.base}, align {address.size}")
