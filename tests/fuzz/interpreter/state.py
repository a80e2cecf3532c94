"""What a launch and each of its work-items know as they run."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

from fuzz.interpreter import scalars
from fuzz.interpreter.memory import Stack, View
from krn.dsl import tree

MAX_TRIPS = 100_000  # of one work-item's loops


class TooLongError(Exception):
    pass


@dataclass(frozen=True)
class Fault:
    kind: str
    span: object
    index: tuple | None
    shape: tuple | None


@dataclass
class Launch:
    kernel: tree.Kernel
    bindings: dict  # for each parameter and symbol
    items: list = field(default_factory=list)  # all of the domain, in row-major order
    faults: dict = field(default_factory=dict)  # by work-item: those that may be reported as its first
    fault_kinds: set = field(default_factory=set)
    looped_after_fault: bool = False  # A back end may leave such a loop early, and so compute something else.
    read_unwritten: bool = False
    max_trips: int = MAX_TRIPS
    arithmetic: object = scalars  # or `Duals`
    local_arrays: list = field(default_factory=list)
    lock: threading.RLock = field(default_factory=threading.RLock)

    @property
    def buffers(self):
        return {key.name: view.memory for key, view in self.bindings.items() if isinstance(view, View)}

    @property
    def stacks(self):
        return {key.name: stack for key, stack in self.bindings.items() if isinstance(stack, Stack)}

    def has_race(self):
        return any(memory.has_race() for memory in [*self.buffers.values(), *self.local_arrays])


class ItemState:
    def __init__(self, launch, position, group=None, local_id=()):
        self.launch, self.position, self.group, self.local_id = launch, position, group, local_id
        self.arithmetic = launch.arithmetic
        self.group_id = group.id if group else None
        self.variables = dict(launch.bindings)  # Without recursion, one table serves all calls.
        self.barriers = self.trips = self.unordered = 0
        self.faults, self.first_is_known = [], False
        self.result = self.refused = None  # `refused` is the `push` that gave the result, if that did not fit

    def fault(self, kind, span, index=None, shape=None):
        self.launch.fault_kinds.add(kind)
        if not self.first_is_known:
            self.faults.append(Fault(kind, span, index, shape))
            self.first_is_known = not self.unordered

    @contextmanager
    def any_order(self):
        """The language leaves open which of the faults in here comes first."""
        self.unordered += 1
        yield
        self.unordered -= 1
        self.first_is_known |= bool(self.faults) and not self.unordered

    def window(self, accessor):
        return [axis and (self.value(axis[0]), self.value(axis[1])) for axis in accessor.window or ()]

    def trip(self):
        self.trips += 1
        self.launch.looped_after_fault |= bool(self.faults)
        if self.trips > self.launch.max_trips:
            raise TooLongError

    def value(self, node):
        return getattr(self, type(node).__name__)(node)
