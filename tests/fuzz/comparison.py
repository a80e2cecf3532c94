"""Launches a kernel through the public interface, and holds the outcome to the interpreter's."""

import warnings
from copy import deepcopy

import numpy as np

import krn
from fuzz import values
from fuzz.findings import require
from krn.dsl import tree
from krn.dsl.layout import dtype_of
from support.views import as_view, is_alone

_HARMLESS_UNCHECKED = {"division-by-zero", "assert", "stack-full"}


def levels_for(launch):
    """The check levels at which the language defines this launch."""
    if launch.has_race() or launch.read_unwritten:
        return ("full",)
    return ("bounds", "full", "off") if launch.fault_kinds <= _HARMLESS_UNCHECKED else ("bounds", "full")


def launched(kernel, typed, arguments, in_buffers, views=None, comm=None):
    """The fault or None, and each accessor's contents afterwards. `views` is a `Random` that chooses slicings."""
    given = deepcopy(arguments)
    accessors = [each for each in typed.parameters if isinstance(each, tree.Accessor)]
    for accessor in accessors:
        if accessor.mode == "push":
            given[accessor.name] = krn.Stack(dtype_of(accessor.element), given[accessor.name], comm=comm)
        elif views:
            given[accessor.name] = as_view(views, given[accessor.name], comm)
        elif in_buffers:
            given[accessor.name] = krn.buffer(given[accessor.name], comm=comm)
    fault = None
    try:
        with warnings.catch_warnings(action="ignore", category=krn.UnsplitWarning):
            kernel(**given)
        comm.settle() if comm else krn.sync()
    except krn.KernelFault as error:
        fault = error
    outputs = {each.name: given[each.name] for each in accessors}
    contents = {name: each if isinstance(each, np.ndarray) else each.numpy() for name, each in outputs.items()}
    for name, each in outputs.items():
        require(not views or isinstance(each, krn.Stack) or is_alone(each), "store outside a view", name)
    return fault, contents


def check_fault(fault, launch, level):
    if launch.has_race() or launch.read_unwritten:
        require(fault, "race or unwritten read missed")
    elif level == "off" or not launch.faults:
        require(not fault, f"false fault [{fault and fault.kind}]", fault)
    else:
        item = min(launch.faults)
        detail = f"expected {launch.faults[item][:3]} at {item}, one of {len(launch.faults)}; got {fault}"
        require(fault, "fault missed", detail)
        if not (launch.kernel.group and launch.looped_after_fault):
            same = any(_reports(fault, expected) for expected in launch.faults[item])
            require(same and (fault.item, fault.count) == (item, len(launch.faults)), "wrong fault", detail)


def _reports(fault, expected):
    if (fault.kind, fault.line, fault.column) != (expected.kind, expected.span.line, expected.span.column):
        return False
    return expected.index is None or (fault.index, fault.shape) == (expected.index, expected.shape)


def check_outputs(outputs, launch):
    """Compared as text, which tells -0.0 from 0.0 and takes all NaNs for one."""
    for name, memory in launch.buffers.items():
        if not name.startswith("loose"):
            for index, expected in memory.cells.items():
                found = values.from_numpy(outputs[name][index])
                # The sign of a complex product's zero part depends on the order.
                same = found == expected if name.startswith("small_product") else repr(found) == repr(expected)
                require(same, "wrong value", f"{name}{list(index)} is {found}, not {expected}")
    for name, stack in launch.stacks.items():
        found, expected = (
            sorted(map(repr, each)) for each in (values.from_numpy(outputs[name]), stack.memory.cells.values())
        )
        require(found == expected, "wrong stack", f"{name} holds {found[:8]}, not {expected[:8]}")


def check_same_bits(outputs, others):
    for name in filter(lambda name: name.startswith("loose"), outputs):
        same = np.array_equal(outputs[name], others[name], equal_nan=True)
        require(same, "check levels differ", f"{name}: {outputs[name]} and {others[name]}")
