"""Runs a typed kernel one work-item at a time, as the language defines it. It uses nothing of the compiler."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from operator import floordiv, sub

from fuzz import scalars, values
from fuzz.memory import Memory, Stack, View
from fuzz.places import Cell, Inside, Nowhere, Slot
from krn.dsl import tree
from krn.dsl.types import Array, Complex, Struct, stored_as

_MAX_TRIPS = 100_000  # of one work-item's loops
_UPDATES = {op: op for op in ("add", "mul", "and", "or", "xor")} | {"sub": "add"}  # the indivisible ones, by kind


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
    max_trips: int = _MAX_TRIPS
    local_arrays: list = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def buffers(self):
        return {key.name: view.memory for key, view in self.bindings.items() if isinstance(view, View)}

    @property
    def stacks(self):
        return {key.name: stack for key, stack in self.bindings.items() if isinstance(stack, Stack)}

    def has_race(self):
        return any(memory.has_race() for memory in [*self.buffers.values(), *self.local_arrays])


def evaluate(expression, variables):
    """A dimension or a domain's bound."""
    return Item(Launch(None, variables), ()).value(expression)


def work_items(ranges, variables):
    if not ranges:
        return [()]
    first, *rest = ranges
    positions = range(evaluate(first.begin, variables), evaluate(first.end, variables))
    return [(at, *inner) for at in positions for inner in work_items(rest, variables | {first.variable: at})]


def run(kernel, arguments, only=None, max_trips=_MAX_TRIPS):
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
        cells = launch.bindings[accessor].memory.cells
        cells.update({index: _narrowed(total, accessor.element) for index, total in cells.items()})
    return launch


def _narrowed(value, type_):
    """A result in f32 as the half that it is meant to be."""
    element = values.element_of(type_)
    return value if scalars.wide(element) == element else values.each(partial(scalars.rounded, type_=element), value)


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


class Item:
    """A method for each kind of node. That of a statement returns the `Jump` that ends it, if any."""

    def __init__(self, launch, position, group=None, local_id=()):
        self.launch, self.position, self.group, self.local_id = launch, position, group, local_id
        self.group_id = group.id if group else None
        self.variables = dict(launch.bindings)  # Without recursion, one table serves all calls.
        self.barriers = self.trips = self.unordered = 0
        self.faults, self.first_is_known = [], False
        self.result = self.refused = None  # `refused` is the `push` that gave the result, if that did not fit

    def run(self):
        kernel = self.launch.kernel
        self.variables.update(zip([axis.variable for axis in kernel.domain], self.position, strict=True))
        self.block(kernel.body)
        if self.faults:
            self.launch.faults[self.position] = self.faults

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

    def block(self, statements):
        return next(filter(None, map(self.value, statements)), None)

    # Places and views

    def place(self, node, kind=None):
        match node:
            case tree.Name():
                return Slot(self.variables, node.variable)
            case tree.Element():
                view = self.variables[node.accessor]
                return Cell(self, view, (*view.row, *map(self.value, node.indices)), node.span, kind)
            case tree.Field():
                return Inside(self.place(node.base, kind), (values.field_number(node.base.type, node.name),))
            case tree.Index():
                base, index = self.place(node.base, kind), tuple(map(self.value, node.indices))
                if all(0 <= at < extent for at, extent in zip(index, node.base.type.shape, strict=False)):
                    return Inside(base, index)
                base.load(node.base.type)
                self.fault("out-of-bounds", node.span)
                return Nowhere()
        return Slot([self.value(node)], 0)

    def Element(self, node):
        return self.place(node).load(node.type)

    def Index(self, node):
        with self.any_order():
            return self.place(node).load(node.type)

    Field = Element

    def Whole(self, node):
        return self.variables[node.accessor]

    def Row(self, node):
        whole = self.variables[node.accessor]
        return replace(whole, row=(*whole.row, *map(self.value, node.indices)))

    def Slice(self, node):
        base = self.value(node.base)
        leading = (*base.row, *map(self.value, node.leading))
        begin, end = self.value(node.bounds)
        inside = all(0 <= at < extent for at, extent in zip(leading, base.shape, strict=False))
        if not (inside and 0 <= begin <= end <= base.shape[-1]):
            self.fault("out-of-bounds", node.span)
            begin = end = 0
        return View(base.memory, (end - begin,), base.accessor, base.leading + leading, (base.begin or 0) + begin)

    def Alloc(self, node):
        stack, count = self.variables[node.stack], max(0, self.value(node.count))
        with self.launch.lock:
            begin = stack.take(count)
        if begin is None:
            begin = count = 0
        stack.memory.cells.update({(begin + k,): values.zero(node.stack.element) for k in range(count)})
        return View(stack.memory, (count,), node.stack, (), begin)

    # Expressions

    def Constant(self, node):
        return values.from_tree(node.value, node.type)

    def Name(self, node):
        return self.variables[node.variable]

    def Construct(self, node):
        parts = {key: self.value(part) for key, part in node.parts}
        if isinstance(node.type, Complex):
            return complex(parts["re"], parts["im"])
        order = [name for name, _ in node.type.fields] if hasattr(node.type, "fields") else sorted(parts)
        return tuple(parts[key] for key in order)

    def Cast(self, node):
        return values.each(partial(scalars.cast, target=values.element_of(node.type)), self.value(node.operand))

    def operate(self, op, type_, span, *operands):
        type_ = stored_as(values.element_of(type_))

        def one(*numbers):
            if op in ("div", "mod", "round_up") and getattr(type_, "is_integer", False) and numbers[1] == 0:
                self.fault("division-by-zero", span)
            return scalars.apply(op, type_, *numbers)

        return values.each(one, *operands)

    def Chain(self, node):
        result = self.value(node.first)
        for link in node.links:
            result = self.operate(link.op, link.type, link.span, result, self.value(link.operand))
        return result

    def Logical(self, node):
        return (all if node.op == "and" else any)(map(self.value, node.operands))

    def Conditional(self, node):
        return self.value(node.then if self.value(node.condition) else node.otherwise)

    def Builtin(self, node):
        operands, source = list(map(self.value, node.operands)), values.element_of(node.operands[0].type)
        if node.name == "bitcast":
            return values.each(partial(scalars.bitcast, source=source, target=values.element_of(node.type)), *operands)
        return _narrowed(self.builtin(node, scalars.wide(source), operands), node.type)

    def builtin(self, node, source, operands):
        def do(op, *given):
            return self.operate(op, source, node.span, *given)

        if node.name == "rounded":
            return operands[0]
        if node.name == "spread":
            return reduce(lambda item, length: (item,) * length, reversed(node.type.shape), operands[0])
        if node.name == "select":
            return values.selected(*operands)
        if node.name.startswith("fold "):
            return reduce(partial(do, node.name.split()[1]), values.flat(operands[0]))
        if node.name == "whole_power":
            return values.each(partial(scalars.whole_power, type_=source, exponent=operands[1]), operands[0])
        if node.name == "cross":
            a, b = operands
            return do("sub", do("mul", a[1:] + a[:1], b[2:] + b[:2]), do("mul", a[2:] + a[:2], b[1:] + b[:1]))
        if node.name in ("dot", "norm"):
            total = reduce(partial(do, "add"), do("mul", operands[0], operands[-1]))
            return total if node.name == "dot" else do("sqrt", total)
        return do(node.name, *operands)

    def Length(self, node):
        return self.value(node.view).lengths[node.axis]

    def Position(self, node):
        return getattr(self, node.kind)[node.axis]

    def steps(self, ranges):
        if not ranges:
            yield
            return
        first = ranges[0]
        begin, end, step = self.value(first.begin), self.value(first.end), self.value(first.step) if first.step else 1
        for self.variables[first.variable] in range(begin, end, step) if step else ():
            self.trip()
            yield from self.steps(ranges[1:])
            self.trip()

    def terms(self, node):
        return (
            self.value(node.value) for _ in self.steps(node.ranges) if not node.condition or self.value(node.condition)
        )

    def Fold(self, node):
        with self.any_order():
            if node.op in ("argmin", "argmax"):
                return self.search(node)
            terms = self.terms(node)
            if node.identity:
                return reduce(lambda *pair: self.call(node.op, pair), terms, self.value(node.identity))
            start = scalars.identity(node.op, values.element_of(node.type))
            start = values.each(lambda _: start, values.zero(node.type))
            wide = scalars.wide(values.element_of(node.type))
            return _narrowed(reduce(partial(self.operate, node.op, wide, node.span), terms, start), node.type)

    def search(self, node):
        (range_,), sign = node.ranges, 1 if node.op == "argmin" else -1
        terms = self.terms(node)
        found = [(sign * term, self.variables[range_.variable]) for term in terms if term == term]
        return min(found, key=lambda pair: pair[0])[1] if found else self.value(range_.end)

    def call(self, function, given):
        self.variables.update(zip(function.parameters, given, strict=True))
        for parameter in reversed(function.parameters):
            for axis, dim in reversed(list(enumerate(getattr(parameter, "dims", ())))):
                if isinstance(dim, tree.Name) and dim.variable in function.symbols:
                    self.variables[dim.variable] = self.variables[parameter].lengths[axis]
        self.block(function.body)
        return self.result

    def Call(self, node):
        given, copies = [], []
        for parameter, argument in zip(node.function.parameters, node.arguments, strict=True):
            if getattr(parameter, "mutable", False):
                with self.any_order():
                    copies.append((self.place(argument), parameter))
                    given.append(copies[-1][0].load(parameter.type))
            else:
                given.append(self.value(argument))
        result = self.call(node.function, given)
        for place, parameter in copies:
            place.store(self.variables[parameter], parameter.type)
        return result

    def Atomic(self, node):
        with self.any_order():
            place, operands = self.place(node.target, "atomic"), list(map(self.value, node.operands))
            with self.launch.lock:
                old = place.load(node.type)
                if node.op == "exchange" or (node.op == "cas" and old == operands[0]):
                    place.store(operands[-1], node.type)
                elif node.op not in ("load", "cas"):
                    place.store(scalars.apply(node.op, node.type, old, *operands), node.type)
        return old

    def Collective(self, node):
        self.group.offers[self.local_id] = self.value(node.operand)
        self.Barrier(node)
        members = [at for at in self.group.local_ids if node.op != "scan" or at <= self.local_id]
        op = "add" if node.op == "scan" else node.op
        result = reduce(partial(scalars.apply, op, scalars.wide(node.type)), [self.group.offers[at] for at in members])
        self.Barrier(node)
        return _narrowed(result, node.type)

    def Push(self, node):
        stack, value = self.variables[node.stack], self.value(node.value)
        with self.launch.lock:
            at = stack.take(1)
        if at is not None:
            stack.memory.cells[at,] = value
        return at is not None

    # Statements

    def Let(self, node):
        self.variables[node.variable] = self.value(node.value) if node.value else values.zero(node.variable.type)

    def LetView(self, node):
        view = self.value(node.view)
        self.variables[node.accessor] = replace(view, accessor=node.accessor) if node.accessor.borders else view

    def Local(self, node):
        shape = tuple(map(self.value, node.accessor.dims))
        memory = self.group.local_arrays.setdefault(node, Memory(node.accessor.name, shape, {}))
        self.variables[node.accessor] = View(memory, shape, node.accessor)

    def Assign(self, node):
        type_ = node.target.type
        if node.reread is not None:
            return self.update_by_call(node)
        with self.any_order():
            is_plain = node.op == "mul" and isinstance(values.element_of(type_), Complex)
            place = self.place(node.target, None if is_plain else _UPDATES.get(node.op))
            if not node.op:
                return place.store(self.value(node.value), type_)
            old, term = place.load(type_), self.value(node.value)
            with self.launch.lock:
                old = place.load(type_) if self.group else old  # another thread may have updated it
                return place.store(self.operate(node.op, type_, node.span, old, term), type_)

    Reset = Assign

    def update_by_call(self, node):
        call, type_ = node.value, node.target.type
        is_builtin = isinstance(call, tree.Builtin)
        operands = call.operands if is_builtin else call.arguments
        kind = call.name if is_builtin else None if isinstance(type_, Array | Struct) else call.function.name
        with self.any_order():
            place, old = self.place(node.target, kind), self.place(operands[node.reread], kind)
            pair = [self.value(operands[1 - node.reread])]
            with self.launch.lock:
                pair.insert(node.reread, old.load(type_))
                new = self.operate(kind, type_, call.span, *pair) if is_builtin else self.call(call.function, pair)
                place.store(new, type_)

    def Contribute(self, node):
        root, type_ = node.target, node.target.type
        while not isinstance(root, tree.Element):
            root = root.base
        op = self.variables[root.accessor].accessor.reduction.op
        with self.any_order():
            place, term = self.place(node.target, "reduce"), self.value(node.value)
            with self.launch.lock:
                pair = place.load(type_), term
                wide = scalars.wide(values.element_of(type_))  # halves are rounded when the launch ends
                new = self.operate(op, wide, node.span, *pair) if isinstance(op, str) else self.call(op, pair)
                place.store(new, type_)

    def If(self, node):
        return self.block(next((body for test, body in node.arms if self.value(test)), node.otherwise))

    def loop(self, trips, body):
        for _ in trips:
            jump = self.block(body)
            if jump and jump.kind != "continue":
                return jump if jump.kind == "return" else None
        return None

    def For(self, node):
        return self.loop(self.steps([node.range]), node.body)

    def While(self, node):
        def trips():
            while self.value(node.condition):
                self.trip()
                yield
                self.trip()

        return self.loop(trips(), node.body)

    def Jump(self, node):
        if node.value:
            self.result = self.outcome(node.value)
        return node

    def Invoke(self, node):
        self.Call(node)

    def outcome(self, node):
        value = self.value(node)
        if not isinstance(node, tree.Call):
            self.refused = node if isinstance(node, tree.Push) and not value else None
        return value

    def Discard(self, node):
        self.outcome(node.value)
        if self.refused:
            self.fault("stack-full", self.refused.span)

    def Assert(self, node):
        if not self.value(node.condition):
            self.fault("assert", node.span)

    def Print(self, node):
        for item in node.items:
            if not isinstance(item, str):
                self.value(item)

    def Barrier(self, node):
        self.barriers += 1
        self.group.barrier.wait(timeout=120)
