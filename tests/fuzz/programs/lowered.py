"""Runs a program's host IR, with its kernels in the reference interpreter. Nothing is compiled, so it is quick."""

from functools import cache

from fuzz import interpreter, values
from fuzz.findings import require
from fuzz.interpreter.memory import Memory, View
from fuzz.interpreter.programs import RefusedError, indices, reshaped, sliced
from krn.compiler.formula import evaluate
from krn.compiler.instance import Instance
from krn.compiler.program import host
from krn.compiler.program.instance import ProgramInstance
from krn.dsl import tree


class Lowered:
    def __init__(self, program):
        trees = {}

        def instance_of(kernel):
            trees[instance := Instance(kernel)] = kernel
            return instance

        instance = ProgramInstance(program, cache(instance_of))
        self.program, self.kernels = instance.program, [trees[own] for own in instance.kernels]

    def run(self, given):
        """As `run_source`."""
        self.memories = {name: own for name, own in given.items() if isinstance(own, Memory)}
        for name in self.program.overwritten:
            given[name].cells.clear()
        for block in (self.program.checks, self.program.body):
            self.scalars = given | {own.name: own.value for own in self.program.constants}
            self.block(block)
        for name, cells in [(name, dict(own.cells)) for name, own in self.memories.items() if name in given]:
            given[name].cells = cells

    def block(self, block):
        return next(filter(None, (getattr(self, type(node).__name__)(node) for node in block)), None)

    def value(self, formula):
        return self.scalars[formula] if isinstance(formula, str) else evaluate(formula, self.scalars)

    def Set(self, node):
        self.scalars[node.name] = self.value(node.value)

    def Fetch(self, node):
        self.scalars[node.name] = self.memories[node.cell].cells[()]

    def Guard(self, node):
        if not self.value(node.condition):
            raise RefusedError(node.kind)

    def Allocate(self, node):
        shape = tuple(map(self.value, node.dims))
        require(min(shape, default=0) >= 0, "unguarded dimension")
        self.memories[node.buffer] = Memory(node.buffer, shape, {})

    def Free(self, node):
        del self.memories[node.buffer]

    def Fill(self, node):
        memory = self.memories[node.buffer]
        element = next(own.element for own in self.program.temporaries if own.name == node.buffer)
        memory.cells = dict.fromkeys(indices(memory.shape), values.zero(element) if node.value is None else node.value)

    def Swap(self, node):
        first, second = self.memories[node.first], self.memories[node.second]
        require(first.shape == second.shape or node.is_reshaped, "unguarded swap")
        first, second = self.reshaped(first, second.shape), self.reshaped(second, first.shape)
        self.memories |= {node.first: second, node.second: first}

    def reshaped(self, memory, shape):
        try:
            return memory if shape == memory.shape else reshaped(memory, shape)
        except RefusedError:
            return require(False, "unguarded reshape")

    def operand(self, node):
        axes = [
            self.value(own.begin) if own.end is None else range(self.value(own.begin), self.value(own.end))
            for own in node.subscripts
        ]
        memory = self.memories[node.buffer]
        try:
            return sliced(memory, axes or list(map(range, memory.shape)))
        except RefusedError:
            return require(False, "unguarded slice")

    def Launch(self, node):
        kernel = self.kernels[node.kernel]
        given = {name: self.value(own) for name, own in node.scalars} | {
            own.accessor: self.operand(own) for own in node.operands
        }
        launch = interpreter.Launch(kernel, {})
        in_other_shapes = {own.accessor for own in node.operands if own.is_reshaped}
        known = {own: given[own.name] for own in (*kernel.symbols, *kernel.parameters)}
        for own in (*kernel.symbols, *kernel.parameters):
            if own.name in in_other_shapes:
                shape = tuple(interpreter.evaluate(dim, known) for dim in own.dims)
                given[own.name] = self.reshaped(given[own.name], shape)
            value = given[own.name]
            launch.bindings[own] = View(value, value.shape, own) if isinstance(own, tree.Accessor) else value
        for own in filter(lambda own: isinstance(own, tree.Accessor), kernel.parameters):
            require(
                tuple(interpreter.evaluate(dim, launch.bindings) for dim in own.dims) == given[own.name].shape,
                "unguarded shape",
            )
        for position in interpreter.work_items(kernel.domain, launch.bindings):
            interpreter.Item(launch, position).run()
        if launch.faults:
            raise RefusedError(launch.faults[min(launch.faults)][0].kind)
        require(not launch.read_unwritten, "a launch read what nothing wrote", node.span)
        for own in filter(lambda own: isinstance(own, tree.Accessor), kernel.parameters):
            kinds = {touch.kind for touches in given[own.name].touches.values() for touch in touches}
            require(own.mode == "readwrite" or kinds <= {own.mode}, "wrong mode", own.name)

    def If(self, node):
        return self.block(node.then if self.value(node.condition) else node.otherwise)

    def For(self, node):
        for value in range(*map(self.value, (node.begin, node.end, node.step))):
            self.scalars[node.name] = value
            if (jump := self.block(node.body)) in ("break", "return"):
                return jump if jump == "return" else None
        return None

    def Loop(self, node):
        return self.For(host.For("", 0, 10_000, 1, node.body))

    def Jump(self, node):
        return node.kind
