"""Chooses how each float sum is added up. That fixes its bits, so it follows from the source alone."""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import ir
from krn.compiler.binning import binning_of
from krn.compiler.reductions.accumulators import has_few_elements, hold_in_registers
from krn.compiler.reductions.sites import reductions_in
from krn.compiler.signature import AccessorParameter, Signature, ValueParameter, Variant
from krn.compiler.traverse import replace_memories
from krn.dsl.types import I64


def with_methods(kernel: ir.Kernel, signature: Signature) -> Signature:
    """For a prepared kernel."""
    memories = {memory.name: memory for memory in reductions_in(kernel.body)}

    def chosen(parameter: ValueParameter | AccessorParameter) -> ValueParameter | AccessorParameter:
        if isinstance(parameter, ValueParameter) or parameter.reduce_op != "add" or parameter.name not in memories:
            return parameter
        memory = memories[parameter.name]
        type_ = reductions_in(kernel.body)[memory][0].value.type
        if type_.is_float and has_few_elements(kernel, memory):
            return replace(parameter, binning=binning_of(type_, "registers"))
        return parameter

    return replace(signature, parameters=tuple(map(chosen, signature.parameters)))


def lower_reductions(kernel: ir.Kernel, signature: Signature, variant: Variant) -> ir.Kernel:
    binnings = {accessor.name: accessor.binning for accessor in signature.accessors if accessor.binning}
    kernel = hold_in_registers(kernel, binnings)
    wide = {
        memory: replace(memory, element=binnings[memory.name].element)
        for memory in kernel.buffers
        if memory.name in variant.partial
    }

    def in_words(accumulator: ir.Accumulator) -> ir.Accumulator:
        if (place := accumulator.places[0]).memory not in wide:
            return accumulator
        paths = (("words", ir.Const(at, I64)) for at in range(len(accumulator.totals)))
        return replace(accumulator, places=tuple(replace(place, path=path) for path in paths))

    return replace_memories(replace(kernel, accumulators=tuple(map(in_words, kernel.accumulators))), wide)
