"""Places, views and expressions: a method for each kind of node."""

from dataclasses import replace
from functools import partial, reduce

from fuzz import values
from fuzz.interpreter import scalars
from fuzz.interpreter.memory import View
from fuzz.interpreter.places import Cell, Inside, Nowhere, Slot
from fuzz.interpreter.state import ItemState
from krn.dsl import tree
from krn.dsl.types import Complex, stored_as


class Expressions(ItemState):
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
            return values.complex_of(parts["re"], parts["im"])
        order = [name for name, _ in node.type.fields] if hasattr(node.type, "fields") else sorted(parts)
        return tuple(parts[key] for key in order)

    def Cast(self, node):
        return values.each(partial(self.arithmetic.cast, target=values.element_of(node.type)), self.value(node.operand))

    def operate(self, op, type_, span, *operands):
        type_ = stored_as(values.element_of(type_))

        def one(*numbers):
            if op in ("div", "mod", "round_up") and getattr(type_, "is_integer", False) and numbers[1] == 0:
                self.fault("division-by-zero", span)
            return self.arithmetic.apply(op, type_, *numbers)

        return values.each(one, *operands)

    def narrowed(self, value, type_):
        """A result in f32 as the half that it is meant to be."""
        element = values.element_of(type_)
        if scalars.wide(element) == element:
            return value
        return values.each(partial(self.arithmetic.cast, target=element), value)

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
            return values.each(
                partial(self.arithmetic.bitcast, source=source, target=values.element_of(node.type)), *operands
            )
        return self.narrowed(self.builtin(node, scalars.wide(source), operands), node.type)

    def builtin(self, node, source, operands):
        def do(op, *given):
            return self.operate(op, source, node.span, *given)

        if node.name == "rounded":
            return operands[0]
        if node.name == "stop_gradient":
            return values.each(self.arithmetic.stop_gradient, operands[0])
        if node.name == "spread":
            return reduce(lambda item, length: (item,) * length, reversed(node.type.shape), operands[0])
        if node.name == "select":
            return values.selected(*operands)
        if node.name.startswith("fold "):
            return reduce(partial(do, node.name.split()[1]), values.flat(operands[0]))
        if node.name == "whole_power":
            return values.each(partial(self.arithmetic.whole_power, type_=source, exponent=operands[1]), operands[0])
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
            return self.narrowed(reduce(partial(self.operate, node.op, wide, node.span), terms, start), node.type)

    def search(self, node):
        (range_,), best, at = node.ranges, None, None
        beats = partial(self.arithmetic.apply, "lt" if node.op == "argmin" else "gt", node.value.type)
        for term in self.terms(node):
            if term == term and (best is None or beats(term, best)):
                best, at = term, self.variables[range_.variable]
        return self.value(range_.end) if best is None else at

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
                    place.store(self.arithmetic.apply(node.op, node.type, old, *operands), node.type)
        return old

    def Collective(self, node):
        self.group.offers[self.local_id] = self.value(node.operand)
        self.Barrier(node)
        members = [at for at in self.group.local_ids if node.op != "scan" or at <= self.local_id]
        op = "add" if node.op == "scan" else node.op
        result = reduce(
            partial(self.arithmetic.apply, op, scalars.wide(node.type)), [self.group.offers[at] for at in members]
        )
        self.Barrier(node)
        return self.narrowed(result, node.type)

    def Push(self, node):
        stack, value = self.variables[node.stack], self.value(node.value)
        with self.launch.lock:
            at = stack.take(1)
        if at is not None:
            stack.memory.cells[at,] = value
        return at is not None
