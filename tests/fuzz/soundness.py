"""Holds the compiler's analysis to what the interpreter did."""

from itertools import product, zip_longest
from operator import mul

import numpy as np

from fuzz import interpreter
from fuzz.findings import require
from krn.compiler.formula import evaluate


def check_proofs(instance, known, launch):
    """No check that the interpreter failed was proved to hold."""
    sites = instance.signature.sites
    unproved = {(sites[number].kind, sites[number].span) for number in instance.unproved(known)}
    for item, faults in launch.faults.items():
        detail = f"work-item {item} has {faults[0]}"
        require(any((fault.kind, fault.span) in unproved for fault in faults), "unsound proof", detail)


def random_part(signature, known, launch, random):
    """A box, and the work-items in it."""

    def cut(axis, size):
        begin, end = sorted(random.sample(range(axis[0], axis[1] + 1, size), 2))
        return (begin, end) if random.random() < 0.7 else axis

    def position(item):
        found = []
        for at, bounds in zip_longest(item, signature.bounds):
            slopes = [evaluate(slope, known) for slope in bounds.slopes] if bounds else []
            found.append(at - sum(map(mul, slopes, found)))
        return found

    whole = [(evaluate(begin, known), evaluate(end, known)) for begin, end in signature.domain]
    require(all(_inside(position(item), whole) for item in launch.items), "work-item outside the box", whole)
    part = tuple(map(cut, whole, signature.group or [1] * len(whole)))
    return part, {item for item in launch.items if _inside(position(item), part)}


def _inside(point, box):
    return all(begin <= at < end for at, (begin, end) in zip(point, box, strict=True))


def _elements(boxes):
    return {point for box in boxes for point in product(*(range(*bounds) for bounds in box))}


def _matter(name, elements, covered, kernel, given, items):
    """Whether other values there change the part's results. The compiler drops a load whose value does not."""
    changed = given[name].copy()
    for at in elements:
        changed[at] = np.ones((), changed.dtype) if changed[at] == np.zeros((), changed.dtype) else 0
    results = []
    for array in (given[name], changed):
        launch = interpreter.run(kernel, given | {name: array}, items)
        for at in elements - covered:
            del launch.buffers[name].cells[at]
        memories = [*launch.buffers.values(), *(stack.memory for stack in launch.stacks.values())]
        ordered = [memory.cells for memory in memories if not kernel.group or memory.name not in launch.stacks]
        results.append(repr((ordered, sorted(launch.faults))))
    return results[0] != results[1]


def check_footprints(instance, known, given, launch, part, items):
    footprints = instance.footprints(known, part)
    # A kernel loads a window's bounds at its start, and the interpreter only where it needs them.
    window_inputs = {name for accessor in instance.signature.accessors for name in accessor.window_inputs}
    for name, memory in launch.buffers.items():
        touches = [(at, t.kind) for at, all_ in memory.touches.items() for t in all_ if t.item in items]
        read = {at for at, kind in touches if kind not in ("write", "atomic", "reduce")}
        written = {at for at, kind in touches if kind != "read"}
        require(name in footprints or not touches, "footprint missing", name)
        if not (footprint := footprints.get(name)):
            continue
        detail = f"{name} of shape {memory.shape}, part {part}: {footprint}"
        boxes = (*footprint.reads, *footprint.writes, *footprint.covered)
        require(_elements(boxes) <= set(memory.cells), "footprint leaves its buffer", detail)
        if left_out := read - _elements(footprint.reads):
            matter = _matter(name, left_out, _elements(footprint.covered), launch.kernel, given, items)
            require(not matter, "read outside footprint", detail)
        require(written <= _elements(footprint.writes), "write outside footprint", detail)
        if not launch.faults:
            require(_elements(footprint.covered) <= written, "covered but not written", detail)
            certain = _elements(box for _, box in footprint.certain_reads)
            require(certain <= read or name in window_inputs, "certain but not read", detail)
