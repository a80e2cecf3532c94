"""Marks the loads that a thread serves from its registers, each with the constant offsets that it may have."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from math import inf

from krn.backends.cfamily.lowering.pipelines.streams import in_buffer
from krn.compiler import build, ir
from krn.compiler.linear import Definitions, Linear, expression, linear
from krn.compiler.nest.pipelines import Bounds, Field, Pipeline, Stage
from krn.compiler.outline import Reach
from krn.compiler.traverse import accesses_in, place_expressions, rewrite, variables_in, walk

_MAX_OFFSET = 8  # a load that is further from the position belongs to another stream
_MAX_MIDDLE_OFFSET = 4  # a block has few points on the middle one of three axes
_Range = tuple[float, float]


@dataclass(frozen=True, eq=False, kw_only=True)
class Stream(Field):
    """A buffer's elements as a field, so that each is loaded once, and ahead of its use."""

    source: ir.Place  # at the position that the kernel's axes give


@dataclass(frozen=True)
class Fetch(ir.Load):
    """A load of a field. Where it takes effect, it lies within `reach` of the position."""

    reach: Reach
    extents: tuple[
        tuple[int, ir.Expr], ...
    ] = ()  # if its mask is a zero border: the axes that it tests, and their ends


@dataclass(frozen=True)
class SafeLoad(ir.Load):
    """Its mask keeps it inside its buffer at any position, with tests that all turns share."""


class Tests:
    """Splits a body's conditions into tests that must all hold, through its named values."""

    def __init__(self, body: ir.Block) -> None:
        lets = (each for each in walk(body) if isinstance(each, ir.Let) and not each.var.mutable)
        self._named: dict[ir.Expr, ir.Expr] = {let.var: let.value for let in lets}

    def of(self, condition: ir.Expr) -> Iterator[ir.Expr]:
        for test in build.conjuncts(condition):
            yield from self.of(self._named[test]) if test in self._named else (test,)


class Fetches:
    def __init__(self, kernel: ir.Kernel, pipeline: Pipeline, dense: Iterable[ir.Block]) -> None:
        """A buffer becomes a stream if one of the `dense` bodies loads it at every point."""
        self._scalars, self._position = kernel.scalars, [axis.var for axis in kernel.axes]
        self._turn = pipeline.turn
        accesses = (access for stage in pipeline.all_stages for access in accesses_in(stage.code))
        stored = {access.place.memory for access in accesses if not isinstance(access, ir.Load)}
        # A rank may hold nothing of a slice, whatever its extents are.
        whole = {memory for memory in kernel.buffers if memory.shift == build.ZERO}
        self._unchanged = set() if kernel.aliased else whole - stored
        self._streams: dict[Hashable, Stream] = {}
        for body in dense:
            definitions = Definitions(body, self._scalars)
            for load in body:
                if isinstance(load, ir.Load) and load.place.when == ir.TRUE:
                    self._add_stream(load, definitions)

    def _add_stream(self, load: ir.Load, definitions: Definitions) -> None:
        if found := self._shifted(load.place, definitions):
            memory, zeros = load.place.memory, (build.ZERO,) * len(self._position)
            source = ir.Place(memory, tuple(map(expression, found[0])), load.place.path)
            stream = Stream(memory.name, ir.Space.LOCAL, load.var.type, zeros, zeros, source=source)
            self._streams.setdefault((memory, load.place.path, found[0]), stream)

    def _is_plain(self, place: ir.Place) -> bool:
        return place.memory in self._unchanged and not variables_in(*place_expressions(place)[len(place.indices) : -1])

    def _shifted(
        self, place: ir.Place, definitions: Definitions
    ) -> tuple[tuple[Linear[ir.Expr], ...], list[int]] | None:
        """If a load moves with the position on each axis: its stream's indices, and its offsets from those."""
        if not self._is_plain(place):
            return None
        forms, offsets = [], dict[ir.Expr, int]()
        for form in map(definitions.form, place.indices):
            moving = [term for term in form.terms if not definitions.is_fixed(term)]
            if moving:
                var = moving[0]
                if len(moving) > 1 or var not in self._position or var in offsets or form.coefficient(var) != 1:
                    return None
                limit = _MAX_MIDDLE_OFFSET if var in self._position[1:-1] else _MAX_OFFSET
                offsets[var] = form.constant if abs(form.constant) <= limit else 0
                form -= offsets[var]
            forms.append(form)
        return (tuple(forms), [offsets[var] for var in self._position]) if len(offsets) == len(self._position) else None

    def marked(self, stage: Stage, body: ir.Block) -> ir.Block:
        """One of a stage's bodies, with a `Fetch` for each load of a field or a stream."""
        definitions, reads = Definitions(body, self._scalars), dict[ir.Memory, Reach](stage.reads)

        tests = Tests(body)

        def mark(load: ir.Statement) -> ir.Block:
            if not isinstance(load, ir.Load):
                return (load,)
            place = load.place
            if isinstance(place.memory, Field):
                reach = []
                for index, var, box, (low, high) in zip(
                    place.indices, self._position, stage.box, reads[place.memory], strict=True
                ):
                    least, most = _Distances(definitions, var, box).of(definitions.form(index))
                    reach.append((int(min(max(least, low), high)), int(max(min(most, high), low))))
                is_fixed = all(low == high for low, high in reach)
                return (Fetch(load.var, place, tuple(reach), _tested(place, tests, definitions) if is_fixed else ()),)
            found = self._shifted(place, definitions)
            if not found or not (stream := self._streams.get((place.memory, place.path, found[0]))):
                terms = (term for index in place.indices for term in definitions.form(index).terms)
                is_affine = all(term in (*self._position, self._turn) or definitions.is_fixed(term) for term in terms)
                safe = SafeLoad(load.var, replace(place, when=build.all_of([place.when, *in_buffer(place)])))
                return (safe if is_affine and self._is_plain(place) else load,)
            indices = tuple(map(build.add, self._position, found[1]))
            return (Fetch(load.var, ir.Place(stream, indices, when=place.when), tuple((n, n) for n in found[1])),)

        return rewrite(body, mark)


def _tested(place: ir.Place, tests: Tests, definitions: Definitions) -> tuple[tuple[int, ir.Expr], ...]:
    indices, found = [definitions.form(index) for index in place.indices], []
    for test in tests.of(place.when):
        if not (isinstance(test, ir.Op) and test.name == "inside" and definitions.form(test.args[0]) in indices):
            return ()
        found.append((indices.index(definitions.form(test.args[0])), expression(definitions.form(test.args[1]))))
    return tuple(found)


class _Distances:
    """Bounds on an index less the position, for positions in a box. They see through the arithmetic of borders."""

    def __init__(self, definitions: Definitions, position: ir.Var, box: Bounds | None) -> None:
        self._definitions, self._position = definitions, position
        self._ends = box and (definitions.form(box[0]), definitions.form(box[1]) - 1)

    def of(self, form: Linear[ir.Expr]) -> _Range:
        for term, factor in form.terms.items():
            is_choice = isinstance(term, ir.Op) and term.name in ("min", "max", "select")
            if isinstance(term, ir.Op) and is_choice and not self._definitions.is_fixed(term):
                operands = [self._definitions.form(arg) for arg in term.args[term.name == "select" :]]
                lows, highs = zip(*(self.of(form.without(term) + each * factor) for each in operands), strict=True)
                if term.name == "select":
                    return min(lows), max(highs)
                pick = min if (term.name == "min") == (factor > 0) else max
                return pick(lows), pick(highs)
        return self._of_affine(form - linear(self._position))

    def _of_affine(self, distance: Linear[ir.Expr]) -> _Range:
        slope = distance.coefficient(self._position)
        low = high = distance
        if slope and self._ends:
            low, high = (
                distance.without(self._position) + end * slope for end in self._ends[:: 1 if slope > 0 else -1]
            )
        return -inf if low.terms else low.constant, inf if high.terms else high.constant
