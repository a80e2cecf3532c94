"""Prefetches the rows of a pipeline's buffers that the next front will touch, a slice at a time.

Most of a front's work touches only rings. Without this, memory would be idle during that work, and the core after it.
"""

from __future__ import annotations

from functools import partial

from krn.backends.cpu.lowering.outputs import Output
from krn.backends.cpu.lowering.plan import Lanes, Opaque, index
from krn.backends.cpu.lowering.prefetching import Prefetch, leading_places
from krn.backends.cpu.lowering.rings import Wavefront
from krn.backends.cpu.target import CACHE_LINE
from krn.compiler import build, ir
from krn.compiler.nest.model import Axis
from krn.compiler.nest.pipelines import Stage
from krn.compiler.traverse import map_place, substitute, variables_in
from krn.dsl.layout import size_of

_MAX_STREAMS = 12


class NextRows:
    def __init__(self, kernel: ir.Kernel, wavefront: Wavefront, front: ir.Var, along: Axis, end: ir.Expr) -> None:
        """The tile's fields are needed up to `end`, without their margins."""
        self._pipeline = pipeline = wavefront.pipeline
        self._front, self._skew, self._along, self._row = front, wavefront.skew, along, kernel.axes[0].var
        self._outputs: list[Output] = []
        known, found = {*kernel.scalars, *(axis.var for axis in kernel.axes)}, dict[object, ir.Place]()
        for stage in (*pipeline.before, *pipeline.stages):
            for place in leading_places(stage.interior_body or stage.body, along.var, known):
                planes = tuple(at for at in place.indices if isinstance(at, ir.Const))
                if self._row in variables_in(*place.indices):
                    row = build.add(front, 1 - wavefront.lags.get(stage, 0))
                    found.setdefault((place.memory, planes), _moved(place, self._row, row))
        self._known = known
        self._inputs = list(found.values())[:_MAX_STREAMS]
        # A chain's sink has its stores to wait for.
        self._hosts = [stage for stage in pipeline.stages if not stage.is_sink]
        self._per_line = min((_per_line(place) for place in self._inputs), default=CACHE_LINE // 4)
        low, high = wavefront.halo[-1]
        self._begin, self._end, self._share = index("begin"), index("end"), index("share")
        slices = pipeline.turns if pipeline.carries else build.const(len(self._hosts) or 1)
        lines = build.pieces(build.sub(self._end, self._begin), build.mul(slices, self._per_line))
        self.setup = (
            Opaque(self._begin, build.op("max", build.add(along.tile[0], low), along.domain[0])),
            Opaque(self._end, build.op("min", build.add(end, high), along.domain[1])),
            Opaque(self._share, build.mul(lines, self._per_line)),
        )

    def add_output(self, output: Output) -> None:
        """Of a stage after the turns. Unless it is streamed, its lines are read before they are stored."""
        self._outputs.append(output)

    def for_turn(self, stage: Stage) -> ir.Block:
        """In a time loop: what goes before a segment of a stage."""
        pipeline = self._pipeline
        if not pipeline.carries or stage not in self._hosts[:1]:
            return ()
        begin = build.add(self._begin, build.mul(self._share, pipeline.turn))
        end = build.op("min", build.add(begin, self._share), self._end)

        def fetched(places: list[ir.Place]) -> Lanes:
            column = index("column")
            body = tuple(_early(_moved(place, self._along.var, column)) for place in places)
            return Lanes(column, begin, end, body, lane=index("lane"), width=self._per_line, whole=True)

        row = build.sub(self._front, build.mul(pipeline.turns, self._skew))
        outputs = (
            ir.If(build.negate(output.streams), (fetched([_moved(output.place, self._row, row)]),))
            for output in self._outputs
        )
        return fetched(self._inputs), *outputs

    def in_loop(self, stage: Stage, lane: ir.Var, width: int) -> ir.Block:
        """What goes before each vector of a stage. A turn fetches the next row of a plane that is its own."""
        if self._pipeline.carries:
            turn, body = self._pipeline.turn, stage.interior_body or stage.body
            places = leading_places(body, self._along.var, self._known | {turn})
            own = (place for place in places if {turn, self._row} <= variables_in(*place.indices))
            return tuple(_early(_moved(place, self._row, build.add(self._row, 1))) for place in own)
        if stage not in self._hosts:
            return ()
        count, passed = len(self._hosts), build.sub(build.sub(self._along.var, lane), self._begin)
        start = build.add(self._begin, build.mul(self._share, self._hosts.index(stage)))
        column = build.add(start, build.op("shr", build.mul(passed, -(-256 // count)), 8))
        return tuple(
            _early(_moved(place, self._along.var, build.add(column, offset)))
            for place in self._inputs
            for offset in range(0, -(-width // count), _per_line(place))
        )


def _per_line(place: ir.Place) -> int:
    """A power of two."""
    return max(1, CACHE_LINE >> (size_of(place.memory.element) - 1).bit_length())


def _moved(place: ir.Place, var: ir.Var, to: ir.Expr) -> ir.Place:
    return map_place(place, partial(substitute, values={var: to}))


def _early(place: ir.Place) -> Prefetch:
    return Prefetch(index("ahead"), place, 0, is_early=True)
