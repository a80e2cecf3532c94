"""One call of a program: its variant, and the fixed part of its argument block."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from krn.backends.device import Device, Launcher
from krn.compiler import arguments
from krn.compiler.boxes import Shape, extents, whole
from krn.compiler.formula import evaluate
from krn.compiler.signature import SMALL, Addressing, Box, Sizes, Variant
from krn.dsl.layout import size_of
from krn.runtime.arrays.host import dense_strides
from krn.runtime.compiled.geometry import Geometry

pack_ticket = struct.Struct("Q").pack


class Address(NamedTuple):
    """How an accessor's indices map to its pointer."""

    addressing: Addressing
    elements: int  # from the pointer to the end of the memory
    origin: Shape = ()
    strides: Shape = ()
    extents: Shape = ()


def dense_address(shape: Shape) -> Address:
    return Address("dense", prod(shape))


def empty_address(shape: Shape) -> Address:
    """Of a buffer of which the rank holds nothing."""
    zeros = (0,) * len(shape)
    return Address("part", 0, zeros, zeros, zeros)


def block_address(shape: Shape, box: Box, origin: Shape) -> Address:
    if box == whole(shape):
        return dense_address(shape)
    return Address("part", prod(extents(box)), origin, dense_strides(extents(box)), extents(box))


@dataclass(frozen=True, eq=False)
class Run:
    """The argument block is the ticket, then `fixed`, then the values, then `padding`."""

    launcher: Launcher
    fixed: bytes
    padding: bytes
    arguments: arguments.Arguments
    is_replayable: bool


def prepare(geometry: Geometry, device: Device, checks: Variant, addresses: Mapping[str, Address], part: Box) -> Run:
    """`checks` is the variant less what follows from the addresses."""
    key = (device, checks, tuple(addresses.items()), part)
    run: Run = geometry.runs.get(key) or geometry.runs.add(key, _prepare(geometry, device, checks, addresses, part))
    return run


def _prepare(geometry: Geometry, device: Device, checks: Variant, addresses: Mapping[str, Address], part: Box) -> Run:
    variant = replace(
        checks,
        addressing=tuple(
            sorted((name, own.addressing) for name, own in addresses.items() if own.addressing != "dense")
        ),
        apart=geometry.apart,
        split=geometry.split_axes(part),
        small=geometry.small and all(own.elements <= SMALL for own in addresses.values()),
    )
    compiled = geometry.specialization.compiled(
        device, variant, Sizes.of(geometry.signature, geometry.values, geometry.domain, part)
    )
    numbers = dict(geometry.values)
    for axis, (begin, end) in enumerate(part):
        numbers |= {arguments.part_begin(axis): begin, arguments.part_end(axis): end}
    for name, address in addresses.items():
        numbers[arguments.capacity(name)] = address.elements
        numbers |= {arguments.origin(name, axis): origin for axis, origin in enumerate(address.origin)}
        numbers |= {arguments.extent(name, axis): extent for axis, extent in enumerate(address.extents)}
        numbers |= {arguments.stride(name, axis): stride for axis, stride in enumerate(address.strides)}
    block, values = compiled.arguments.block, geometry.specialization.value_block
    names = [name for name, _ in block.fields[1 : len(block.fields) - len(values.fields)]]
    fixed = struct.pack(f"{len(names)}q", *(numbers[name] for name in names))
    padding = bytes(size_of(block) - len(pack_ticket(0)) - len(fixed) - size_of(values))
    local_bytes = evaluate(compiled.arguments.dynamic_local_bytes, geometry.values)
    launcher = compiled.program.launcher(local_bytes)
    return Run(launcher, fixed, padding, compiled.arguments, compiled.program.is_replayable)
