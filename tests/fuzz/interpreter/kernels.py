"""Runs all work-items of a launch."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from operator import floordiv, sub

from fuzz import values
from fuzz.interpreter.memory import Memory, Stack, View
from fuzz.interpreter.state import MAX_TRIPS, Launch
from fuzz.interpreter.statements import Item
from krn.dsl import tree


def evaluate(expression, variables):
    """A dimension or a domain's bound."""
    return Item(Launch(None, variables), ()).value(expression)


def work_items(ranges, variables):
    if not ranges:
        return [()]
    first, *rest = ranges
    positions = range(evaluate(first.begin, variables), evaluate(first.end, variables))
    return [(at, *inner) for at in positions for inner in work_items(rest, variables | {first.variable: at})]


def run(kernel, arguments, only=None, max_trips=MAX_TRIPS):
    """`arguments` has an array for each accessor, a capacity for each stack, and each value and shape symbol.

    `only` is a set of work-items, in whole groups.
    """
    launch = Launch(kernel, {}, max_trips=max_trips)
    for name in (*kernel.parameters, *kernel.symbols):
        given = arguments[name.name]
        if isinstance(name, tree.Variable):
            launch.bindings[name] = values.from_numpy(given)
        elif name.mode == "push":
            launch.bindings[name] = Stack(given, Memory(name.name, (given,), {}))
        else:
            launch.bindings[name] = View(Memory.of(name.name, given), given.shape, name)
    return run_bound(launch, only)


def run_bound(launch, only=None):
    kernel = launch.kernel
    launch.items = work_items(kernel.domain, launch.bindings)
    items = [item for item in launch.items if only is None or item in only]
    if kernel.group is None:
        for position in items:
            Item(launch, position).run()
    else:
        numbers = (tuple(map(floordiv, map(sub, item, launch.items[0]), kernel.group)) for item in items)
        for group_id in sorted(set(numbers)):
            Group(launch, group_id).run()
    for accessor in (own for own in kernel.parameters if getattr(own, "reduction", None)):
        cells, narrowed = launch.bindings[accessor].memory.cells, Item(launch, ()).narrowed
        cells.update({index: narrowed(total, accessor.element) for index, total in cells.items()})
    return launch


class Group:
    """Its work-items are threads, so that they can wait for one another."""

    def __init__(self, launch, group_id):
        self.launch, self.id = launch, group_id
        self.local_ids = list(itertools.product(*map(range, launch.kernel.group)))
        self.barrier = threading.Barrier(len(self.local_ids))
        self.local_arrays, self.offers = {}, {}

    def run(self):
        with ThreadPoolExecutor(len(self.local_ids)) as pool:
            errors = [future.exception() for future in [pool.submit(self._run_item, at) for at in self.local_ids]]
        self.launch.local_arrays += self.local_arrays.values()
        for error in errors:
            if error and not isinstance(error, threading.BrokenBarrierError):
                raise error

    def _run_item(self, local_id):
        axes = zip(self.launch.items[0], self.id, self.launch.kernel.group, local_id, strict=True)
        try:
            Item(self.launch, tuple(first + g * size + k for first, g, size, k in axes), self, local_id).run()
        except BaseException:
            self.barrier.abort()
            raise
