"""Kernels with pipelines, written by hand, for the tests of a back end's lowering.

`EXAMPLES[name](depth, tile)` gives an `Example`, and `run` launches it. Each has NumPy's answer to the bit.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from krn.backends.device import whole_region
from krn.compiler import arguments, build, ir, pipeline
from krn.compiler.borders import bordered_index
from krn.compiler.lowering.kernel import lower
from krn.compiler.nest.pipelines import Carry, Pipeline, Stage, field, hull, margins_of
from krn.compiler.outline import Outline
from krn.compiler.signature import Signature, Sizes, Variant
from krn.compiler.writer import Writer
from krn.dsl.loading import source_from_text
from krn.dsl.module import check_source
from krn.dsl.types import F32, I64


@dataclass
class Example:
    kernel: ir.Kernel  # as a back end gets it
    signature: Signature
    expected: Callable  # from the arrays by name and the number of turns, to the outputs by name


class _Builder:
    def __init__(self, parameters, axes, rule):
        names = "DHW"[-axes:]
        domain = ", ".join(f"{name} in 0..{size}" for name, size in zip("kij"[-axes:], names, strict=True))
        header = parameters.replace("[]", f"[{', '.join(names)}]")
        module = check_source(source_from_text(f"kernel fused({header}) over ({domain}) {{}}"), Path())
        self.kernel, self.signature = lower(module.kernel("fused", {}, {}))
        self.rule, self.axes, self.turn = rule, self.kernel.axes, ir.Var("turn", I64)
        self.buffers = {memory.name: memory for memory in self.kernel.buffers}
        self.position = tuple(axis.var for axis in self.axes)

    def field(self, name):
        return field(name, F32, len(self.axes))

    def stage(self, target, value, when=None):
        """`value` is given a function that loads a field, or a buffer by its name, at some offsets."""
        out, reads, is_sink = Writer(), {}, not isinstance(target, ir.Memory)
        wraps = self.rule == "wrap"
        own = [bordered_index(out, "wrap", a.var, a.end)[0] if wraps and not is_sink else a.var for a in self.axes]

        def at(source, *offsets):
            if isinstance(source, ir.Place):
                return out.load("x", F32, source)
            is_field, indices, exists = not isinstance(source, str), [], ir.TRUE
            offsets = offsets or (0,) * len(own)
            for axis, index, offset in zip(self.axes, own, offsets, strict=True):
                index = build.add(axis.var if is_field else index, offset)
                if offset and not (wraps and is_field):
                    index, inside = bordered_index(out, self.rule, index, axis.end)
                    exists = build.op("and", exists, inside)
                indices.append(index)
            if is_field:
                reach = tuple((-abs(offset), abs(offset)) for offset in offsets)
                reads[source] = hull((reach, reads.get(source, reach)), len(own))
            return out.load(
                "x", F32, ir.Place(source if is_field else self.buffers[source], tuple(indices), (), exists)
            )

        self.out, self.own = out, own
        result = value(at)
        place = ir.Place(self.buffers[target], self.position) if isinstance(target, str) else target
        out.emit(ir.Store(place if is_sink else ir.Place(target, self.position), result))
        box = when or tuple(None if wraps and not is_sink else (axis.begin, axis.end) for axis in self.axes)
        name = place.memory.name if is_sink else target.name
        return Stage(name, box, out.draft.block, tuple(reads.items()), () if is_sink else (target,))

    def example(self, stages, carries, expected, depth, tile):
        """Each carry is a field, its next, and the buffers that it comes from and goes to."""
        before = tuple(self.stage(own, lambda at, name=name: at(name)) for own, _, name, _ in carries)
        after = tuple(self.stage(name, lambda at, own=own: at(own)) for own, _, _, name in carries)
        margins, count = margins_of(stages, len(self.axes)), len(self.axes)
        reach = hull([margins[own] for own, *_ in carries if own in margins] or margins.values(), count)
        stored = 4 * sum(len(stage.writes) for stage in stages)
        outline = Outline(
            bool(carries), reach, len(stages), stored, 4 * len(carries), 0, 8 * len(stages), 8, depth, tile, 4
        )
        turns = next((var for var in self.kernel.scalars if var.name == "turns"), build.ONE)
        carried = tuple(Carry(own, following) for own, following, *_ in carries)
        made = Pipeline((self.rule == "wrap",) * count, before, stages, after, carried, self.turn, turns, outline)
        kernel, _ = pipeline.specialize_pipeline(
            replace(self.kernel, pipeline=made), self.signature, Variant(small=True)
        )
        return Example(kernel, self.signature, expected)


def _steps(axes):
    return [tuple(step * (axis == moved) for axis in range(axes)) for moved in range(axes) for step in (-1, 1)]


def _around(at, source, axes):
    first, *others = (at(source, *offsets) for offsets in _steps(axes))
    for other in others:
        first = build.add(first, other)
    return first


def _shifted(array, rule, *offsets):
    padded = np.pad(array, 1, {"clamp": "edge", "mirror": "reflect", "zero": "constant", "wrap": "wrap"}[rule])
    return padded[
        tuple(slice(1 + offset, 1 + offset + size) for offset, size in zip(offsets, array.shape, strict=True))
    ]


def _sum_around(array, rule):
    first, *others = (_shifted(array, rule, *offsets) for offsets in _steps(array.ndim))
    return sum(others, first)


def jacobi(depth=0, tile=0, rule="clamp", axes=2):
    made = _Builder("u: read f32[], u_out: write f32[], turns: i64", axes, rule)
    u, new = made.field("u"), made.field("new")
    stage = made.stage(new, lambda at: build.mul(_around(at, u, axes), 0.25))

    def expected(arrays, turns):
        u = arrays["u"]
        for _ in range(turns):
            u = _sum_around(u, rule) * np.float32(0.25)
        return {"u_out": u}

    return made.example((stage,), [(u, new, "u", "u_out")], expected, depth, tile)


def wave(depth=0, tile=0, rule="zero"):
    """With a coefficient, a source `w[turn]` at (2, 3), and a probe at (1, 2). `w` and `trace` have 64 elements."""
    parameters = "u: read f32[], old: read f32[], c: read f32[], w: read f32[64], trace: write f32[64], "
    made = _Builder(parameters + "u_out: write f32[], old_out: write f32[], turns: i64", 2, rule)
    u, old, new = made.field("u"), made.field("old"), made.field("new")

    def step(at):
        value = build.add(build.sub(at(u), at(old)), build.mul(at("c"), _around(at, u, 2)))
        value = made.out.let("value", value, mutable=True)
        with made.out.when(build.op("eq", made.own[0], 2)), made.out.when(build.op("eq", made.own[1], 3)):
            made.out.emit(ir.Assign(value, build.add(value, at(ir.Place(made.buffers["w"], (made.turn,))))))
        return value

    point = tuple((build.const(at), build.const(at + 1)) for at in (1, 2))
    stages = made.stage(new, step), made.stage(ir.Place(made.buffers["trace"], (made.turn,)), lambda at: at(new), point)

    def expected(arrays, turns):
        u, old, trace = arrays["u"], arrays["old"], arrays["trace"].copy()
        for turn in range(turns):
            u, old = (u - old) + arrays["c"] * _sum_around(u, rule), u
            u[2, 3] += arrays["w"][turn]
            trace[turn] = u[1, 2]
        return {"u_out": u, "old_out": old, "trace": trace}

    return made.example(stages, [(u, new, "u", "u_out"), (old, u, "old", "old_out")], expected, depth, tile)


def chain(depth=0, tile=0, rule="clamp"):
    """Horizontal diffusion: a Laplacian, two fluxes, and their divergence."""
    made = _Builder("u: read f32[], c: read f32[], out: write f32[]", 2, rule)
    lap, down, right = map(made.field, ("lap", "down", "right"))

    def last(at):
        flow = build.add(build.sub(at(down), at(down, -1, 0)), build.sub(at(right), at(right, 0, -1)))
        return build.sub(at("u"), build.mul(at("c"), flow))

    stages = (
        made.stage(lap, lambda at: build.sub(_around(at, "u", 2), at("u"))),
        made.stage(down, lambda at: build.sub(at(lap, 1, 0), at(lap))),
        made.stage(right, lambda at: build.sub(at(lap, 0, 1), at(lap))),
        made.stage("out", last),
    )

    def expected(arrays, _):
        lap = _sum_around(arrays["u"], rule) - arrays["u"]
        down, right = _shifted(lap, rule, 1, 0) - lap, _shifted(lap, rule, 0, 1) - lap
        flow = (down - _shifted(down, rule, -1, 0)) + (right - _shifted(right, rule, 0, -1))
        return {"out": arrays["u"] - arrays["c"] * flow}

    return made.example(stages, [], expected, depth, tile)


EXAMPLES = {"jacobi": jacobi, "wave": wave, "chain": chain}


def launcher(device, example, shape, turns=1, part=None):
    """Gives the random inputs, a function that launches, and one that fetches an array by its name."""
    kernel, random = example.kernel, np.random.default_rng(0)
    part = part or [(0, size) for size in shape]
    shapes = {own.name: own.dims if own.dims == (64,) else shape for own in example.signature.accessors}
    arrays = {name: random.random(dims, np.float32) - np.float32(0.5) for name, dims in shapes.items()}
    values = dict(zip("DHW"[-len(shape) :], shape, strict=True)) | {arguments.LAUNCH_ID: 1, "turns": turns}
    for axis, (begin, end) in enumerate(part):
        values |= {arguments.part_begin(axis): begin, arguments.part_end(axis): end}
    block = b"".join(struct.pack("<q", values[name]) for name, _ in kernel.block.fields)
    given = {memory.name: arrays.get(memory.name, np.zeros(1024, np.int64)) for memory in kernel.buffers}
    regions = {name: whole_region(device.allocate(own.nbytes), own.nbytes) for name, own in given.items()}
    for name, region in regions.items():
        device.upload(region, given[name])
    sizes = Sizes(part=tuple(1 << (end - begin - 1).bit_length() for begin, end in part))
    launch = device.load(device.compile(kernel, device.schedule(kernel, sizes).steps)).launcher(0)

    def fetch(name):
        device.download(regions[name], data := np.empty_like(arrays[name]))
        return data

    return arrays, lambda: launch(block, [region.allocation.handle for region in regions.values()], None), fetch


def run(device, example, shape, turns=1):
    """The outputs, and what they should be."""
    arrays, launch, fetch = launcher(device, example, shape, turns)
    launch()
    expected = example.expected(arrays, turns)
    return {name: fetch(name) for name in expected}, expected
