"""The code that a launch on dense buffers would take, found without memory."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from krn.compiler.boxes import extents, whole
from krn.compiler.formula import Values, evaluate
from krn.compiler.program.launches import clip_names
from krn.compiler.signature import Box, Sizes, Variant
from krn.runtime.compiled.launch_shape import LaunchShape
from krn.runtime.launching.arrangement import Arrangement
from krn.runtime.launching.runs import variant_of
from krn.runtime.launching.setting import Setting
from krn.runtime.launching.slots import SliceNames, Slot, address_in
from krn.runtime.ranks.world import SOLO


def on_own_buffers(launch_shape: LaunchShape, setting: Setting) -> Arrangement:
    """Each accessor has one that no other has."""
    accessors = enumerate(launch_shape.signature.accessors)
    slots = tuple(Slot("stack" if own.mode == "push" else "store", number) for number, own in accessors)
    return Arrangement(launch_shape.specialization, setting, SOLO, slots)


def preview(
    arrangement: Arrangement,
    values: Values,
    stepping: Mapping[str, int] = {},
    part: Box | None = None,
    blocks: Mapping[int, Box | None] = {},
    private: Collection[int] = (),
) -> tuple[Variant, Sizes]:
    """On ranks: one rank's `part`, its `blocks` by the accessors' numbers, and which of them are `private` copies."""
    launch_shape, signature, addresses = arrangement.specialization.launch_shape(values), arrangement.signature, {}
    for number, (accessor, slot) in enumerate(zip(signature.accessors, arrangement.slots, strict=True)):
        block = None
        if number in blocks:
            sliced = tuple(values[own] for own in SliceNames.of(accessor.name, slot.pattern or ()).shape)
            everything = whole(sliced or launch_shape.shapes[accessor.name])
            if (box := blocks[number] or ((0, 0),) * len(everything)) != everything:
                block = tuple(begin for begin, _ in box), extents(box)
        addresses[accessor.name] = address_in(accessor, slot, block)
    has_folds = not arrangement.aliased or signature.folds_survive_aliasing
    copied = (signature.accessors[number] for number in private)
    wide = frozenset(own.name for own in copied if own.binning or (own.cuts and has_folds))
    form = arrangement.form(addresses, is_clipped=part is not None, partial=wide)
    form = form if evaluate(form.in_range, values) else form.beyond_range()
    values = dict(values)
    for axis, bounds in enumerate(part or ()):
        values.update(zip(clip_names(axis), bounds, strict=True))
    pinned = form.conditions.pinned
    pins = bool(pinned) and stepping.keys().isdisjoint(pinned) and not evaluate(form.conditions.complete, values)
    return variant_of(arrangement.specialization, form, values, pins), form.sizes(values, stepping)
