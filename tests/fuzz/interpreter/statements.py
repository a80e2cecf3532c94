"""Statements: a method for each kind of node, which returns the `Jump` that ends it, if any."""

from dataclasses import replace

from fuzz import values
from fuzz.interpreter import scalars
from fuzz.interpreter.expressions import Expressions
from fuzz.interpreter.memory import Memory, View
from krn.dsl import tree
from krn.dsl.types import Array, Complex, Struct

_UPDATES = {op: op for op in ("add", "mul", "and", "or", "xor")} | {"sub": "add"}  # the indivisible ones, by kind


class Item(Expressions):
    def run(self):
        kernel = self.launch.kernel
        self.variables.update(zip([axis.variable for axis in kernel.domain], self.position, strict=True))
        self.block(kernel.body)
        if self.faults:
            self.launch.faults[self.position] = self.faults

    def block(self, statements):
        return next(filter(None, map(self.value, statements)), None)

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
