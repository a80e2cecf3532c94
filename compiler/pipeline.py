"""The order of the passes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from krn.compiler import arguments, ir
from krn.compiler.checks.barriers import keep_barriers
from krn.compiler.checks.faults import insert_checks, trust
from krn.compiler.checks.full import FullSites, instrument, outranking_sites
from krn.compiler.lowering.services import words
from krn.compiler.nest.interiors import with_interiors
from krn.compiler.passes.addressing import address
from krn.compiler.passes.combiners import prepare_combiners
from krn.compiler.passes.exact_folds import recognise_exact_folds
from krn.compiler.passes.fold_kinds import classify_folds
from krn.compiler.passes.ghost_access import with_ghosts
from krn.compiler.passes.late_fills import delay_fills
from krn.compiler.passes.local_layout import dynamic_local_bytes, place_dynamic_locals
from krn.compiler.passes.parting import with_parts
from krn.compiler.passes.positions import narrow_positions
from krn.compiler.passes.promote import freeze_variables, promote_arrays
from krn.compiler.passes.simplify import simplify
from krn.compiler.passes.trips import expand_trips
from krn.compiler.passes.unroll import unroll
from krn.compiler.passes.updates import lower_updates, store_injective_updates
from krn.compiler.reductions.methods import Methods, lower_reductions
from krn.compiler.signature import Signature, Variant
from krn.dsl.layout import size_of
from krn.dsl.types import U64

Pass = Callable[[ir.Kernel], ir.Kernel]

# The analysis sees the result, and all variants share it. Whatever decides a float's bits happens here.
_PREPARATION: list[Pass] = [
    simplify,
    unroll,
    promote_arrays,
    freeze_variables,
    simplify,
    unroll,  # the loops whose bounds were an unrolled loop's counter
    promote_arrays,
    freeze_variables,
    simplify,
    store_injective_updates,
    recognise_exact_folds,
    classify_folds,
]


def _run(passes: list[Pass], kernel: ir.Kernel) -> ir.Kernel:
    return reduce(lambda result, step: step(result), passes, kernel)


def prepare(kernel: ir.Kernel) -> ir.Kernel:
    return _run(_PREPARATION, prepare_combiners(kernel, prepare))


def specialize(
    kernel: ir.Kernel, signature: Signature, sites: FullSites, methods: Methods, variant: Variant
) -> tuple[ir.Kernel, arguments.Arguments]:
    """From a prepared kernel to one for a back end."""
    passes: list[Pass | None] = [
        partial(lower_updates, apart=variant.apart),
        partial(trust, checked=variant.checked),
        simplify,
        partial(instrument, sites=sites, tracked=variant.tracked) if variant.full else None,
        keep_barriers,
        partial(with_parts, variant=variant) if variant.parts or variant.circular else None,
        partial(with_ghosts, variant=variant),
        partial(insert_checks, outranking=outranking_sites(sites, variant.tracked)),
        partial(address, signature=signature, variant=variant),
        place_dynamic_locals,
        expand_trips,
        simplify,
        narrow_positions,
        partial(lower_reductions, methods=methods, variant=variant),
        None if variant.full else delay_fills,
    ]
    kernel = replace(kernel, aliased=variant.aliased, small=variant.small, fast_math=variant.fast_math)
    kernel = _run([step for step in passes if step], replace(kernel, stages=tuple(methods.stages)))
    return _with_arguments(kernel, signature, variant)


def specialize_pipeline(
    kernel: ir.Kernel, signature: Signature, variant: Variant
) -> tuple[ir.Kernel, arguments.Arguments]:
    """For a kernel with a `pipeline`, which has no checks, updates or reductions."""
    passes: list[Pass] = [
        partial(insert_checks, outranking=()),
        partial(address, signature=signature, variant=variant),
        expand_trips,
        simplify,
        with_interiors,
    ]
    kernel = _run(passes, replace(kernel, small=variant.small, fast_math=variant.fast_math))
    return _with_arguments(kernel, signature, variant)


def _with_arguments(kernel: ir.Kernel, signature: Signature, variant: Variant) -> tuple[ir.Kernel, arguments.Arguments]:
    if variant.gated:
        kernel = replace(kernel, buffers=(*kernel.buffers[:-1], words(arguments.GATE, U64, 1), kernel.buffers[-1]))
    buffers = {memory.name: memory for memory in kernel.buffers}
    histories = ((accessor.name, buffers.get(arguments.history(accessor.name))) for accessor in signature.accessors)
    history_bytes = tuple((name, size_of(history.element)) for name, history in histories if history)
    return kernel, arguments.Arguments(kernel.block, tuple(buffers), dynamic_local_bytes(kernel), history_bytes)
