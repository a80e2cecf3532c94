"""Joins the loads, or the stores, of adjacent elements into aligned accesses of up to 16 bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from krn.backends.cfamily.entry import PAIR, TileArray, Wide
from krn.backends.cfamily.lowering.addresses import Address
from krn.compiler import build, ir
from krn.compiler.linear import Linear, expression
from krn.compiler.traverse import variables_in
from krn.dsl.layout import size_of
from krn.dsl.types import SCALARS, Scalar

VECTOR_BYTES = 16
ADJACENT_HALVES = VECTOR_BYTES // 2


@dataclass(eq=False)
class Access:
    """A load or a store that some of a thread's work-items make."""

    place: ir.Place
    address: Address
    value: ir.Expr  # a load's variable
    masks: dict[ir.Expr, None]  # it takes place if any of these holds

    @property
    def offset(self) -> int:
        return self.address.column.constant


@dataclass
class Vectors:
    multiples: Mapping[ir.Var, int]  # variables that are known to be multiples of a number
    outer: Collection[ir.Var]  # those that `conditions` may use
    any_of: Callable[[Collection[ir.Expr]], ir.Expr]
    conditions: dict[ir.Expr, None] = field(default_factory=dict)  # for the wide accesses to be aligned
    only: Collection[ir.Memory] | None = None  # if not all buffers, as where a temporary may lie in local memory
    joined: int = 0
    scattered: int = 0  # accesses that move with one of `multiples`, and cannot be joined

    def _lanes(self, access: Access) -> tuple[int, list[ir.Expr]]:
        """The longest vector in this access's line, and what must be a multiple of that."""
        place, terms = access.place, access.address.column.terms
        steps = [self.multiples[term] * abs(factor) for term, factor in terms.items() if term in self.multiples]  # type: ignore[index]
        is_joined = place.memory.space == ir.Space.BUFFER and (self.only is None or place.memory in self.only)
        if not steps or not (is_joined or isinstance(place.memory, TileArray)):
            return 1, []
        lanes = min(VECTOR_BYTES // size_of(access.value.type), *(step & -step for step in steps))
        if isinstance(place.memory, TileArray):
            return lanes, []
        rest = {term: factor for term, factor in terms.items() if term not in self.multiples and factor % lanes}
        if place.path or place.when != ir.TRUE or not all(var in self.outer for var in variables_in(*rest)):
            self.scattered += 1
            return 1, []
        return lanes, [expression(Linear(rest)), *(stride for _, stride in access.address.rows)]

    def _pieces(self, line: Sequence[Access], gaps: bool) -> list[tuple[int, int, list[Access]]]:
        """The start, the length and the members of each vector that covers some of a line."""
        lanes, multiples = self._lanes(line[0])
        vectors = defaultdict(list)
        for access in line:
            vectors[access.offset // lanes].append(access)
        pieces = []
        for members in vectors.values():
            offsets = {access.offset for access in members}
            length = 1 << (min(offsets) ^ max(offsets)).bit_length()
            if length > 1 and (gaps or len(offsets) == length):
                pieces.append((min(offsets) // length * length, length, members))
                self.conditions |= {build.op("eq", build.op("and", each, lanes - 1), 0): None for each in multiples}
            else:
                pieces += [(access.offset, 1, [access]) for access in members]
        return pieces

    def _alone(self, access: Access) -> ir.Place:
        return replace(access.place, when=build.op("and", self.any_of(access.masks), access.place.when))

    def loads(self, line: Sequence[Access]) -> dict[Access, ir.Block]:
        """What takes the place of each load. A vector comes where its first member was."""
        # Rows hold whole vectors, so there a vector with one element of the buffer lies all inside it.
        in_rows = bool(line[0].address.rows) or isinstance(line[0].place.memory, TileArray)
        result: dict[Access, ir.Block] = {}
        for start, length, members in self._pieces(line, gaps=in_rows and not line[0].place.memory.writable):
            if length == 1 or not (in_rows or len({self.any_of(each.masks) for each in members}) == 1):
                result |= {each: (ir.Load(_variable(each), self._alone(each)),) for each in members}
                continue
            self.joined += 1
            when = self.any_of({mask: None for each in members for mask in each.masks})
            places, type_ = _wide_places(members[0], start, length, when), members[0].value.type
            words = [ir.Var("word", _word(type_, length)) for _ in places]
            lanes = (ir.Let(_variable(each), _extracted(words, each.offset - start, type_)) for each in members)
            result[members[0]] = (*map(ir.Load, words, places), *lanes)
        return result

    def stores(self, line: Sequence[Access]) -> ir.Block:
        """For stores to different elements."""
        result: list[ir.Statement] = []
        for start, length, members in self._pieces(line, gaps=False):
            single = tuple(ir.Store(self._alone(each), each.value) for each in members)
            if length == 1:
                result += single
                continue
            self.joined += 1
            places = _wide_places(members[0], start, length, ir.TRUE)
            values = [each.value for each in sorted(members, key=lambda each: each.offset)]
            whole = build.all_of(dict.fromkeys(c for each in members for c in build.conjuncts(self.any_of(each.masks))))
            is_all_or_none = len({self.any_of(each.masks) for each in members}) == 1
            result.append(self.chosen(whole, tuple(map(ir.Store, places, _packed(values))), single, is_all_or_none))
        return tuple(result)

    def chosen(self, whole: ir.Expr, wide: ir.Block, single: ir.Block, is_all_or_none: bool) -> ir.If:
        """Between a wide store and its single ones. `whole` says that all its elements are to be stored."""
        return ir.If(whole, wide, () if is_all_or_none else single)


def adjacent_places(first: ir.Place, type_: Scalar, count: int) -> list[ir.Place]:
    """Of the elements from `first` on, which is aligned for all of them."""
    base, places = first.memory, list[ir.Place]()
    lanes = min(count, VECTOR_BYTES // size_of(type_)) if type_.bits >= 32 else 1
    for start in range(0, count, lanes):
        indices = (*first.indices[:-1], build.add(first.indices[-1], start))
        wide = Wide(base.name, base.space, type_, base.extents, base.strides, base.writable, base=base, lanes=lanes)
        for lane in range(min(lanes, count - start)):
            places.append(ir.Place(wide, indices, (build.const(lane),)) if lanes > 1 else ir.Place(base, indices))
    return places


def adjacent_loads(first: ir.Place, variables: Sequence[ir.Var]) -> ir.Block:
    return tuple(map(ir.Load, variables, adjacent_places(first, variables[0].type, len(variables))))


def _variable(load: Access) -> ir.Var:
    assert isinstance(load.value, ir.Var)
    return load.value


def _word(type_: Scalar, length: int) -> Scalar:
    """Short types travel in words."""
    return type_ if type_.bits >= 32 else SCALARS[f"u{min(32, type_.bits * length)}"]


def _wide_places(member: Access, start: int, length: int, when: ir.Expr) -> list[ir.Place]:
    base, word = member.place.memory, _word(member.value.type, length)
    lanes = length * member.value.type.bits // word.bits
    wide = Wide(base.name, base.space, word, base.extents, base.strides, base.writable, base=base, lanes=lanes)
    indices, unit = list(member.place.indices), max(at for at, stride in enumerate(base.strides) if stride == build.ONE)
    indices[unit] = build.add(indices[unit], start - member.offset)
    return [ir.Place(wide, tuple(indices), (build.const(lane),), when) for lane in range(lanes)]


def _extracted(words: Sequence[ir.Var], lane: int, type_: Scalar) -> ir.Expr:
    if type_.bits >= 32:
        return words[lane]
    number, shift = divmod(lane * type_.bits, words[0].type.bits)
    bits = build.cast(build.op("shr", words[number], shift), type_.word)
    return build.bitcast(bits, type_) if type_.is_float else build.cast(bits, type_)


def _packed(values: Sequence[ir.Expr]) -> Sequence[ir.Expr]:
    type_ = values[0].type
    if type_.bits >= 32:
        return values
    word = _word(type_, len(values))
    rounded = [own.args[0] for own in values if type_.is_half and isinstance(own, ir.Op) and own.name == "cast"]
    if len(rounded) == len(values):
        return [ir.Op(f"{PAIR} {type_}", pair, word) for pair in zip(rounded[::2], rounded[1::2], strict=True)]
    words: list[ir.Expr] = [build.const(0, word)] * (len(values) * type_.bits // word.bits)
    for lane, value in enumerate(values):
        number, shift = divmod(lane * type_.bits, word.bits)
        bits = build.cast(build.bitcast(value, type_.word) if type_.is_float else build.cast(value, type_.word), word)
        words[number] = build.op("or", words[number], build.op("shl", bits, shift))
    return words
