"""Writes a function that binds calls like one that has been made, of any shapes and values, and hands them to its site.

It reads from the arguments all that the binder would check. Whatever differs from what it knows is a `MISS`.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from krn.compiler import arguments
from krn.compiler.formula import LENGTH, Formula, solutions
from krn.compiler.program.guards import shape_guards
from krn.compiler.signature import SMALL, AccessorParameter
from krn.dsl.layout import dtype_of, format_code, layout_of, pack, size_of
from krn.dsl.types import F32, I64, Id, Scalar, Type, is_half
from krn.runtime.arrays.host import host_empty
from krn.runtime.arrays.values import MismatchError, to_value
from krn.runtime.binding.binder import Call
from krn.runtime.containers.buffer import Buffer
from krn.runtime.devices import host, is_cuda
from krn.runtime.launching.agreement import UNKNOWN, Comparison, is_compared
from krn.runtime.launching.calls import AnySite
from krn.runtime.launching.outputs import initial_bytes, new_array, new_buffer
from krn.runtime.launching.readers import MEMORY, Argument, Readers, peek
from krn.runtime.launching.script import Script, as_tuple
from krn.runtime.launching.sites import Site
from krn.runtime.launching.slots import Integers
from krn.runtime.launching.streams import WATCHED, arrays_on, keeper
from krn.runtime.ranks.world import SOLO

LIBRARIES = "torch", "cupy"  # a fast path on CUDA holds only until one of these is imported
_EXACT_IN_F64 = 1 << 53


def _packed(type_: Type, given: Any) -> bytes:
    return pack(to_value(given, type_), type_)


def fast_path(site: AnySite, call: Call, given: Mapping[str, Argument], keywords: int) -> Callable[..., Any]:
    """It takes a call's positional arguments and its keywords. `given` has this call's, with so many keywords last."""
    return _Writer(site, call, given).write(keywords)


class _Writer:
    """`a0` is the first argument, and `x0` the first accessor's operand."""

    def __init__(self, site: AnySite, call: Call, given: Mapping[str, Argument]) -> None:
        self.site, self.call, self.given = site, call, given
        self.arrangement = arrangement = site.arrangement
        self.setting, self.accessors = arrangement.setting, arrangement.signature.accessors
        self.script = Script(arrangement.names.all)
        self.readers = Readers(self.script, arrangement, call)
        self.variables = {name: f"a{number}" for number, name in enumerate(given)}
        self.omitted = [own for own in self.accessors if own.name not in given or given[own.name].kind == "omitted"]
        self.device = self.script.name(self.setting.device)

    def write(self, keywords: int) -> Callable[..., Any]:
        script = self.script
        self._unpack(keywords)
        self._read_values()
        self._read_operands()
        script.add(f"integers = {as_tuple(map(script.variable, self.arrangement.names.all))}")
        self._compare_operands()
        self._refuse_captures()
        checksums = self._checksums()
        results = list(map(self._allocate, self.omitted))
        self._note_writes()
        self._order(self.setting.waits_for, is_before=True)
        operands = [f"x{number}" for number in range(len(self.accessors))]
        if isinstance(self.site, Site) and self.site.is_direct:
            self.site.write_direct(script, operands, "None")
        else:
            script.add(f"{script.name(self.site.launch)}(values, integers, {as_tuple(operands)}{checksums})")
        self._order(self.setting.holds_up, is_before=False)
        self._keep_arrays()
        is_at_once = self.arrangement.communicator is SOLO and self.setting.device is host()
        if not is_at_once and any(isinstance(operand, np.ndarray) for operand in self.call.operands.values()):
            script.add(f"{self.device}.wait()", f"{script.name(self.arrangement.communicator)}.settle()")
        script.add(f"return {as_tuple(results) if len(results) > 1 else results[0] if results else None}")
        return script.function("positional", "keywords")

    def _unpack(self, keywords: int) -> None:
        script, names = self.script, list(self.given)
        count = len(names) - keywords
        script.miss_if(f"len(positional) != {count}", f"len(keywords) != {keywords}" if keywords else "keywords")
        script.add(f"{as_tuple(self.variables[name] for name in names[:count])} = positional")
        for name in names[count:]:
            script.add(f"{self.variables[name]} = keywords.get({script.name(self.given[name].keyword)}, MISS)")
        script.miss_if(
            *(f"type({self.variables[name]}) is not {script.name(own.type)}" for name, own in self.given.items())
        )
        for name, own in self.given.items():
            if own.kind == "fixed":
                a = self.variables[name]
                script.miss_if(f"{f'repr({a})' if own.is_float else a} != {script.name(own.fixed)}")

    def _read_values(self) -> None:
        script, block = self.script, self.arrangement.specialization.value_block
        codes, items, end = "=", [], 0
        for (name, type_), offset in zip(block.fields, layout_of(block).offsets, strict=True):
            argument, a = self.given.get(name), self.variables.get(name, "")
            # `struct` takes a number to f32 by way of f64, and so rounds twice what f64 does not hold.
            is_plain = argument and argument.kind == "number" and argument.type is not np.longdouble
            if argument is None:  # its default
                codes += f"{offset - end}x{size_of(type_)}s"
                items.append(script.name(pack(self.call.values[name], type_)))
            elif isinstance(type_, Scalar | Id) and is_plain and not is_half(type_):
                codes += f"{offset - end}x{format_code(type_)}"
                if type_ == F32 and issubclass(argument.type, int | np.integer):
                    rounded = f"{script.name(to_value)}({a}, {script.name(F32)})"
                    a = f"{a} if {-_EXACT_IN_F64} <= {a} <= {_EXACT_IN_F64} else {rounded}"
                items.append(a)
            else:
                codes += f"{offset - end}x{size_of(type_)}s"
                items.append(f"{script.name(partial(_packed, type_))}({a})")
            end = offset + size_of(type_)
        packer = script.name(struct.Struct(f"{codes}{size_of(block) - end}x").pack)
        script.miss_on((struct.error, OverflowError, MismatchError), f"values = {packer}({', '.join(items)})")
        for name in self.arrangement.specialization.scalars:
            if name in self.given:
                a = self.variables[name]
                script.add(f"{script.variable(name)} = {a if self.given[name].type is int else f'int({a})'}")
                if name in self.arrangement.signature.symbols:
                    script.miss_if(f"not {I64.lowest} <= {script.variable(name)} <= {I64.highest}")
            elif name in self.call.values:
                script.add(f"{script.variable(name)} = {self.call.launch_shape.values[name]}")

    def _read_operands(self) -> None:
        """Each symbol comes from the axis where the binder takes it, and then all dimensions are compared."""
        script, later, filled = self.script, list[tuple[str, Formula]](), dict[Formula, None]()
        known, lengths = {*self.given, *self.call.values}, list[tuple[str, Formula]]()
        for number, accessor in enumerate(self.accessors):
            if accessor in self.omitted:
                continue
            shape = self.readers.read(number, self.variables[accessor.name], self.given[accessor.name])
            dims = (arguments.capacity(accessor.name),) if accessor.mode == "push" else accessor.dims
            lengths += [(f"{shape}[{axis}]", dim) for axis, dim in enumerate(dims)]
            if self.arrangement.slots[number].kind == "pointer":
                filled |= dict.fromkeys(dims)
            if all(not isinstance(dim, str) or dim in known for dim in dims):
                later.append((shape, ("tuple", *dims)))
                continue
            targets = []
            for axis, dim in enumerate(dims):
                if isinstance(dim, str) and dim not in known:
                    known.add(dim)
                    script.ranges[dim] = (0, I64.highest)
                    targets.append(script.variable(dim))
                else:
                    targets.append(f"d{number}_{axis}")
                    later.append((targets[-1], dim))
            script.miss_on((ValueError,), f"{as_tuple(targets)} = {shape}")
        for symbol, length, solution in solutions(lengths, known, self.arrangement.signature.symbols):
            script.miss_on((IndexError,), f"{script.variable(LENGTH)} = {length}")
            script.add(f"{script.variable(symbol)} = {script.formula(solution)}")
        script.miss_if(*(f"{got} != {script.formula(wanted)}" for got, wanted in later))
        # An empty array may have no memory at all, and a kernel may load ahead.
        script.miss_if(*(f"not {script.formula(dim)}" for dim in filled if not isinstance(dim, int)))
        for accessor in self.omitted:
            guards = shape_guards(accessor.name, accessor.dims, accessor.span)
            script.miss_if(*(f"not {own}" for guard in guards if (own := script.formula(guard.condition)) != "1"))

    def _compare_operands(self) -> None:
        """What was one buffer or array must be so again, and the others must lie apart if one is written."""
        script, slots, aliases = self.script, self.arrangement.slots, self.call.aliases
        given = [(number, own) for number, own in enumerate(self.accessors) if own not in self.omitted]
        arrays = [number for number, own in given if self.given[own.name].is_array]
        for (one, first), (other, second) in combinations(given, 2):
            is_alias = aliases.get(first.name, first.name) == aliases.get(second.name, second.name)
            is_read = first.mode == second.mode == "read"
            if one in arrays and other in arrays and (is_alias or not is_read):
                script.miss_if(self.readers.differ(one, other) if is_alias else self.readers.overlap(one, other))
            elif slots[one].kind == slots[other].kind != "pointer":
                is_shared = slots[one].first == slots[other].first
                script.miss_if(f"x{one} {'is not' if is_shared else 'is'} x{other}")
                if is_shared and not is_read and (slots[one].pattern or slots[other].pattern):
                    here, there = (self.readers.slicing(number) for number in (one, other))
                    script.miss_if(f"{here} != {there}" if is_alias else f"{here}.meets({there})")
            if is_alias and not is_read:
                script.miss_if(f"not {self._keeps_to_own_elements(first.name, second.name)}")
        if arrays:  # one of them may be a buffer's own memory
            script.miss_if(*(f"x{number}.exported" for number, _ in given if slots[number].kind == "store"))

    def _keeps_to_own_elements(self, first: str, second: str) -> str:
        script, arrangement = self.script, self.arrangement

        def ask(integers: Integers) -> bool:
            launch_shape = arrangement.launch_shape(integers)
            return launch_shape.is_empty or launch_shape.own_elements(first, second)

        condition = arrangement.specialization.ask("own_elements_condition", first, second)
        in_range = [f"{-SMALL} <= {script.variable(name)} <= {SMALL}" for name in arrangement.specialization.scalars]
        return f"({' and '.join([*in_range, script.formula(condition)])} or {script.name(ask)}(integers))"

    def _checksums(self) -> str:
        if self.arrangement.communicator.size == 1:
            return ""
        items = []
        for accessor in self.accessors:
            kind = "omitted" if accessor in self.omitted else self.given[accessor.name].kind
            if kind in ("omitted", "buffer", "stack") or not is_compared(
                self.call.launch_shape, accessor, self.setting.check
            ):
                items.append("0")
            elif kind in ("numpy", "collection"):
                comparison = self.script.name(Comparison(self.arrangement, accessor).of)
                items.append(f"{comparison}(integers, {self.variables[accessor.name]})")
            else:
                items.append(str(UNKNOWN))
        self.script.add(f"checksums = {as_tuple(items)}")
        return ", checksums"

    def _allocate(self, accessor: AccessorParameter) -> str:
        """Returns what the caller gets."""
        script, name, number = self.script, self.script.name, self.accessors.index(accessor)
        made = f"{as_tuple(map(script.formula, accessor.dims))}, {name(dtype := dtype_of(accessor.element))}"
        pattern = name(initial_bytes(accessor))
        if isinstance(self.call.operands[accessor.name], Buffer):
            owner = f"{name(self.arrangement.communicator)}, {name(accessor.name)}"
            script.add(f"o{number} = {name(new_buffer)}({made}, {pattern}, {owner})", f"x{number} = o{number}.store")
            return f"o{number}"
        array = f"{name(new_array)}({made}, {pattern})"
        if accessor.mode == "write" and not dtype.names:
            is_overwritten = f"{name(accessor.name)} in {name(self.site.overwritten)}(integers)"
            array = f"{name(host_empty)}({made}) if {is_overwritten} else {array}"
        script.add(f"o{number} = {array}", f"x{number}, _ = {name(peek)}({name(MEMORY)}, id(o{number}))")
        if accessor.dims:
            script.miss_if(f"not o{number}.size")
        return f"o{number}" if accessor.dims else f"o{number}[()]"

    def _refuse_captures(self) -> None:
        setting = self.setting
        streams = filter(None, (setting.stream, *setting.waits_for))
        self.script.miss_if(*(f"{self.device}.is_captured({self.script.name(stream)})" for stream in streams))
        if is_cuda(setting.device) and setting.stream is None:
            self.script.miss_if(*self._library_captures(setting.device))

    def _library_captures(self, device: Any) -> Iterator[str]:
        """Quick conditions for `ongoing_capture`. The readers have compared the stream of each argument's library."""
        name, kinds = self.script.name, {own.kind for own in self.given.values()}
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        streams = []
        if torch and "tensor" not in kinds and torch.cuda.is_available():
            streams.append(f"{name(torch._C._cuda_getCurrentRawStream)}({device.ordinal})")
        if cupy and "cupy" not in kinds:
            streams.append(f"{name(cupy.cuda.get_current_stream)}({device.ordinal}).ptr")
        yield from (f"(stream := {stream}) and {self.device}.is_captured(stream)" for stream in streams)
        yield from (f"{own!r} in {name(sys.modules)}" for own in LIBRARIES if own not in sys.modules)

    def _note_writes(self) -> None:
        written = (own.name for own in self.accessors if own.mode != "read" and own not in self.omitted)
        for name in written:
            if self.given[name].kind == "tensor":
                note = self.script.name(sys.modules["torch"].autograd.graph.increment_version)
                self.script.add(f"{note}({self.variables[name]})")

    def _order(self, others: tuple[int, ...], is_before: bool) -> None:
        own = self.setting.stream or 0
        for other in others:
            first, then = map(self.script.name, (other, own) if is_before else (own, other))
            self.script.add(f"{self.device}.order({first}, {then})")

    def _keep_arrays(self) -> None:
        script, setting = self.script, self.setting
        for name, array in arrays_on(setting.device, self.call).items() if is_cuda(setting.device) else ():
            a, keep = self.variables[name], script.name(keeper(array, setting))
            if self.given[name].kind == "cupy":
                watched = f"{script.name(WATCHED.get)}(id({a}), ())"
                script.add(f"if {script.name(setting.stream)} not in {watched}: {keep}({a})")
            else:
                script.add(f"{keep}({a})")
