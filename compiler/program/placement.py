"""Decides where each of a program's variables lives.

| Place | Which |
|---|---|
| The host | Integers and bools that follow from such values alone |
| Fetched to the host | A `let` from data, on which control flow or a size depends |
| Passed by value | Other parameters and constants, under any of their names |
| The device | The rest. It has a cell if several kernels use it. |
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from krn.compiler.instance import Instance
from krn.compiler.program import trees
from krn.compiler.program.integers import is_formula, is_whole
from krn.dsl import tree
from krn.dsl.checker.untyped import element_of
from krn.dsl.traverse import walk
from krn.dsl.types import Complex, Scalar

Instances = Callable[[tree.Kernel], Instance]


class Placement:
    def __init__(self, block: tree.Block, instance_of: Instances) -> None:
        self._instance_of = instance_of
        self.device: set[tree.Variable] = set()
        self.needed: set[tree.Variable] = set()  # the immutable variables that the host must know
        self.structure: set[tree.Statement] = set()
        simple = list(self._simple_statements(block))
        for statement in reversed(simple):
            if isinstance(statement, tree.Let) and statement.variable in self.needed and is_formula(statement.value):  # type: ignore[arg-type]
                self._need(statement.value)
        size = -1
        while size < (size := len(self.device)):
            for statement in simple:
                if not self.is_on_host(statement):
                    names = trees.defined_in(statement) | trees.changed_in(statement)
                    self.device |= {own for own in names if isinstance(own, tree.Variable)} - self.needed

    def _simple_statements(self, block: tree.Block) -> Iterator[tree.Statement]:
        for statement in block:
            if not trees.is_structure(statement):
                yield statement
                continue
            self.structure.add(statement)
            self._need(self.sizes_of(statement))
            for inner in trees.blocks_of(statement):
                yield from self._simple_statements(inner)

    def _need(self, root: object) -> None:
        self.needed.update(variable for variable in trees.variables_in(root) if not variable.mutable)

    def sizes_of(self, node: tree.Statement) -> object:
        """The parts of a statement whose variables the host must know."""
        match node:
            case tree.If():
                return [condition for condition, _ in node.arms]
            case tree.For():
                return node.range.begin, node.range.end, node.range.step
            case tree.While():
                return node.condition
            case tree.Buffer():
                return node.accessor.dims
            case tree.Alias():
                return node.accessor.dims, node.region
            case tree.Over():
                sizing = set(trees.variables_in(list(_sizes_in(node))))
                return [own for own in trees.free_names(node) if own in sizing and is_whole(own.type)]
            case tree.Launch(_, tree.Kernel() as kernel, arguments, symbols):
                sizing_names, pairs = self._sizing(kernel), zip(kernel.parameters, arguments, strict=True)
                return symbols, [
                    given for own, given in pairs if isinstance(given, tree.Region) or own.name in sizing_names
                ]
        return ()

    def _sizing(self, kernel: tree.Kernel) -> frozenset[str]:
        """A float `reduce` keeps its bits only while its indices do not come from data."""
        signature = self._instance_of(kernel).signature
        accessors = [own for own in kernel.parameters if isinstance(own, tree.Accessor)]
        arrays = [own for own in walk(kernel.body) if isinstance(own, tree.Local)]
        header = [(own.dims, own.window) for own in accessors], kernel.domain, arrays
        in_header = {own.name for own in trees.variables_in(header) if is_whole(own.type)}
        rounds = any(own.mode == "reduce" and own.dims and _is_float(own.element) for own in signature.accessors)
        return (signature.shaping if rounds else signature.sizing) | in_header

    def knows(self, node: tree.Expr | None) -> bool:
        return node is None or (is_formula(node) and self.device.isdisjoint(trees.variables_in(node)))

    def is_on_host(self, node: tree.Statement) -> bool:
        """Of a statement that is no structure."""
        if isinstance(node, tree.Let) and not node.variable.mutable and not is_whole(node.variable.type):
            value = node.value
            return isinstance(value, tree.Constant) or (
                isinstance(value, tree.Name) and value.variable not in self.device
            )
        return all(map(self._computes_on_host, trees.statements_in((node,))))

    def _computes_on_host(self, node: tree.Statement) -> bool:
        match node:
            case tree.Let(_, variable, value):
                return is_whole(variable.type) and variable not in self.device and self.knows(value)
            case tree.Assign(_, tree.Name() as target, value):
                return self.knows(target) and self.knows(value)
            case tree.If():
                return all(self.knows(condition) for condition, _ in node.arms)
            case tree.For(_, range_):
                return all(map(self.knows, (range_.begin, range_.end, range_.step)))
            case tree.While() | tree.Assert():
                return self.knows(node.condition)
        return isinstance(node, tree.Jump)


def _is_float(type_: object) -> bool:
    return isinstance(type_, Complex) or (isinstance(type_, Scalar) and type_.is_float)


def _sizes_in(node: tree.Over) -> Iterator[object]:
    """What `Placement._sizing` would find in its kernel."""
    axes = {axis.variable for axis in node.domain}
    for part in walk(node):
        if isinstance(part, tree.Range | tree.Local):
            yield part
        elif isinstance(part, tree.Contribute) or (isinstance(part, tree.Assign) and part.op):
            target = part.target
            if isinstance(target, tree.Element) and _is_float(element_of(target.type)):
                yield () if axes <= set(trees.variables_in(target)) else target
