"""Holds the compiler's analysis to what the interpreter did."""

from itertools import product, zip_longest
from operator import mul

import numpy as np

from fuzz import interpreter
from fuzz.findings import require
from krn.compiler.formula import evaluate, operands_of
from krn.compiler.passes.updates import updates_in
from krn.compiler.signature import SMALL


def _holds(formula, known):
    """Evaluates as compiled code does, which must stay within an i64."""
    if not isinstance(formula, tuple):
        return known[formula] if isinstance(formula, str) else formula
    operands = operands_of(formula)
    if formula[0] in ("and", "or"):
        return int((all if formula[0] == "and" else any)(_holds(operand, known) for operand in operands))
    if formula[0] == "select":
        return _holds(operands[1 if _holds(operands[0], known) else 2], known)
    value = evaluate((*formula[: -len(operands)], *(_holds(operand, known) for operand in operands)), {})
    require(-(1 << 63) <= value < 1 << 63, "formula overflows", formula)
    return value


def _is_small(instance, known):
    return all(abs(known[name]) <= SMALL for name in instance.signature.shaping)


def _check_sites(instance, checked, launch):
    sites = instance.signature.sites
    unproved = {(sites[number].kind, sites[number].span) for number in checked}
    for item, faults in launch.faults.items():
        detail = f"work-item {item} has {faults[0]}"
        require(any((fault.kind, fault.span) in unproved for fault in faults), "unsound proof", detail)


def check_proofs(instance, known, launch):
    """No check that the interpreter failed was proved to hold."""
    _check_sites(instance, instance.unproved(known), launch)


def check_conditions(instance, known, launch, answers):
    """For a launch with work. `answers` keeps what its kernel's earlier launches got."""
    unproved, apart = instance.unproved(known), instance.apart(known)
    if not launch.has_race():
        updated = list(updates_in(instance._kernel.body))
        for memory in (launch.buffers.get(updated[number].name) for number in apart):
            for at, touches in memory.touches.items() if memory else ():
                updating = {touch.item for touch in touches if touch.kind not in ("read", "write")}
                require(len(updating) < 2, "updates are not apart", f"{memory.name}{list(at)}")
    if not _is_small(instance, known):
        return
    conditions = instance.conditions()
    checked = conditions.checked.union(*(sites for formula, sites in conditions.proofs if not _holds(formula, known)))
    kept_apart = {number for formula, number in conditions.apart if _holds(formula, known)}
    require(unproved <= checked and apart >= kept_apart, "formulas claim more than the launch", conditions)
    if _holds(conditions.all_proofs, known):
        _check_sites(instance, conditions.checked, launch)
    if _holds(conditions.complete, known):
        require((unproved, apart) == (checked, kept_apart), "formulas are not complete", conditions)
    key = checked, frozenset(kept_apart), *(known[name] for name in conditions.pinned)
    require(answers.setdefault(key, (unproved, apart)) == (unproved, apart), "too little is pinned", conditions)


def check_overwritten(instance, known, launch):
    if launch.faults or not _is_small(instance, known):
        return
    for formula, name in instance.conditions().overwritten:
        if formula == 1 or (launch.items and _holds(formula, known)):
            memory = launch.buffers[name]
            for at in memory.cells:
                first = {touch.item: touch.kind for touch in reversed(memory.touches.get(at, ()))}
                require(set(first.values()) == {"write"}, "not overwritten", f"{name}{list(at)}, under {formula}")


def check_own_elements(instance, known, launch, first, second):
    may_share = instance.own_elements(known, first, second)
    if _is_small(instance, known) and _holds(instance.own_elements_condition(first, second), known):
        require(may_share, "formula claims more than own_elements")
    one, other = launch.buffers[first], launch.buffers[second]
    for at in one.cells if may_share and one.shape == other.shape else ():
        touches = [*one.touches.get(at, ()), *other.touches.get(at, ())]
        is_shared = len({touch.item for touch in touches}) > 1 and any(touch.kind != "read" for touch in touches)
        require(not is_shared, "element is shared", f"{first} and {second} at {at}")


def random_part(signature, known, launch, random, overhang=0):
    """A box, and the work-items in it. With an overhang, it may pass the domain and cut groups."""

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
    sizes = signature.group if signature.group and not overhang else [1] * len(whole)
    part = tuple(map(cut, [(begin - overhang, end + overhang) for begin, end in whole], sizes))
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


def check_footprints(instance, known, given, launch, part, items, ranges=None):
    footprints = instance.footprints_over(known, ranges, part) if ranges else instance.footprints(known, part)
    # A kernel loads a window's bounds at its start, and the interpreter only where it needs them.
    window_inputs = {name for accessor in instance.signature.accessors for name in accessor.window_inputs}
    is_resized = not set(ranges or ()).isdisjoint(instance.signature.symbols)
    for name, memory in launch.buffers.items():
        touches = [(at, t.kind) for at, all_ in memory.touches.items() for t in all_ if t.item in items]
        read = {at for at, kind in touches if kind not in ("write", "atomic", "reduce")}
        written = {at for at, kind in touches if kind != "read"}
        require(name in footprints or not touches, "footprint missing", name)
        if not (footprint := footprints.get(name)):
            continue
        detail = f"{name} of shape {memory.shape}, part {part}, ranges {ranges}: {footprint}"
        boxes = (*footprint.reads, *footprint.writes, *footprint.covered)
        require(is_resized or _elements(boxes) <= set(memory.cells), "footprint leaves its buffer", detail)
        if left_out := read - _elements(footprint.reads):
            matter = _matter(name, left_out, _elements(footprint.covered), launch.kernel, given, items)
            require(not matter, "read outside footprint", detail)
        require(written <= _elements(footprint.writes), "write outside footprint", detail)
        if not launch.faults:
            require(_elements(footprint.covered) <= written, "covered but not written", detail)
            certain = _elements(box for _, box in footprint.certain_reads)
            require(certain <= read or name in window_inputs, "certain but not read", detail)
