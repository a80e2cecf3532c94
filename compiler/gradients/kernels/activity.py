"""Activity analysis: what an input's change can reach, and what can reach an output, in any order of the statements.

It also finds what cannot be differentiated. That is an error only where it is active.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Set
from dataclasses import dataclass

from krn.compiler import ir
from krn.compiler.gradients.kernels.aliasing import Aliasing
from krn.compiler.gradients.kernels.model import Stage, has_floats, is_private
from krn.compiler.gradients.kernels.primal import Primal
from krn.compiler.gradients.kernels.slopes import flowing
from krn.compiler.lowering.values import scalar_at
from krn.compiler.traverse import MemoryAccess, expressions_of, subexpressions, walk
from krn.dsl import tree
from krn.dsl.errors import CompileError, Diagnostic

_CUT = "wrap the value in `stop_gradient` if no derivative should pass"


def _old(name: str) -> Hashable:
    return "old", name


def _new(name: str) -> Hashable:
    return "new", name


def _reached(edges: dict[Hashable, list[Hashable]], starts: Iterable[Hashable]) -> set[Hashable]:
    found, pending = set[Hashable](), list(starts)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += edges.get(node, ())
    return found


def _is_bitcast(node: ir.Expr, from_float: bool) -> bool:
    return isinstance(node, ir.Op) and node.name == "bitcast" and (node.args[0] if from_float else node).type.is_float


class Flow:
    """Of one stage. Its nodes are variables, arrays, and the old and new contents of parameters and temporaries."""

    def __init__(self, primal: Primal, stage: Stage, overwritten: Set[str]) -> None:
        """The old contents of the `overwritten` buffers do not outlast it, if it writes to them."""
        self.primal, self.stage, self.aliasing = primal, stage, Aliasing(stage.body, primal.scalars)
        self.written = self.aliasing.written
        self._sources: dict[Hashable, list[Hashable]] = {}
        self._targets: dict[Hashable, list[Hashable]] = {}
        self._obstacles: list[tuple[Hashable, ir.Statement, str, str]] = []
        nodes = (node for each in walk(stage.body) for expr in expressions_of(each) for node in subexpressions(expr))
        self._makes_floats = any(_is_bitcast(node, from_float=False) for node in nodes)
        self._stacks = {
            own.name for own in primal.kernel.parameters if isinstance(own, tree.Accessor) and own.mode == "push"
        }
        for scalar in primal.scalars:
            self._link(scalar, [_old(scalar.name)])
        for name in self.written:
            self._link(_new(name), [_old(name)] * (name not in overwritten))
            if self.aliasing.crosses_a_barrier(name) and not primal.are_apart(stage, name):
                store = next(own.access for own in self.aliasing.sites[name] if own.writes)
                self._refuse(
                    _new(name), store, f"`{name}`, which a group shares across a barrier", "use a second launch"
                )
        for statement in walk(stage.body):
            self._visit(statement)

    def _link(self, target: Hashable, sources: Iterable[Hashable]) -> None:
        for source in sources:
            self._sources.setdefault(target, []).append(source)
            self._targets.setdefault(source, []).append(target)

    def _refuse(self, node: Hashable, statement: ir.Statement, what: str, hint: str = _CUT) -> None:
        self._obstacles.append((node, statement, what, hint))

    def _operands(self, expr: ir.Expr, statement: ir.Statement) -> Iterator[Hashable]:
        if isinstance(expr, ir.Var):
            yield expr
        elif isinstance(expr, ir.Op) and _is_bitcast(expr, from_float=True):
            self._link(bits := object(), self._operands(expr.args[0], statement))
            self._refuse(bits, statement, "the bits of a float")
            yield bits
        elif isinstance(expr, ir.Op):
            for position in flowing(expr):
                yield from self._operands(expr.args[position], statement)

    def _visit(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.Let | ir.Assign | ir.Collective):
            self._link(statement.var, self._operands(statement.value, statement))
            if isinstance(statement, ir.Collective):
                self._refuse(statement.var, statement, "a group's operation", "write it as a fold, without a group")
        elif isinstance(statement, ir.Load):
            self._link(statement.var, self._loaded(statement))
        elif isinstance(statement, MemoryAccess):
            self._visit_write(statement)

    def _loaded(self, load: ir.Load) -> list[Hashable]:
        memory = load.place.memory
        if is_private(memory) or memory.space == ir.Space.LOCAL:
            return [memory]
        if not load.var.type.is_float and has_floats(memory.element) and not self._makes_floats:
            return []
        return [_new(memory.name) if self.aliasing.follows_a_write(load) else _old(memory.name)]

    def _visit_write(self, write: ir.Store | ir.Reduce | ir.Atomic) -> None:
        memory = write.place.memory
        node = _new(memory.name) if memory.space == ir.Space.BUFFER else memory
        for value in write.operands if isinstance(write, ir.Atomic) else (write.value,):
            self._link(node, self._operands(value, write))
        if isinstance(write, ir.Atomic):
            self._link(write.var, [node])
        if memory.space == ir.Space.LOCAL:
            self._refuse(node, write, "local memory", "write the kernel without a group; it is tiled for you")
        elif memory.name in self._stacks and memory.space == ir.Space.BUFFER:
            self._refuse(node, write, "a stack, whose items have no set order")
        elif not scalar_at(memory.element, write.place.path).is_float:
            return
        elif isinstance(write, ir.Atomic):
            self._refuse(node, write, "this atomic", "use `reduce`, or one operator whose results are not used")
        elif isinstance(write, ir.Update):
            self._refuse(node, write, "this update, which work-items may share", "declare it as a `reduce`")

    def is_loaded_again(self, name: str) -> bool:
        """Whether the kernel goes on from what it writes there. A later choice may then drop that."""
        loads = (own.access for own in self.aliasing.sites[name] if not own.writes)
        return name not in self.primal.memories or any(map(self.aliasing.follows_a_write, loads))

    def sources(self, name: str) -> set[str]:
        """Those whose old contents flow into one that is written."""
        return {own[1] for own in _reached(self._sources, [_new(name)]) if isinstance(own, tuple) and own[0] == "old"}

    def activity(self, inputs: Set[str], outputs: Set[str]) -> Activity:
        """Raises `CompileError`."""
        varied = _reached(self._targets, map(_old, inputs))
        active = varied & _reached(self._sources, map(_new, outputs))
        for node, statement, what, hint in self._obstacles:
            if node in active:
                message = f"cannot differentiate through {what}"
                raise CompileError([Diagnostic(message, self.primal.span_of(statement), hint)])
        return Activity(self, frozenset(inputs), frozenset(outputs), active)


@dataclass(frozen=True)
class Activity:
    flow: Flow
    inputs: frozenset[str]
    outputs: frozenset[str]
    _active: set[Hashable]

    def holds(self, own: ir.Var | ir.Memory) -> bool:
        """For a variable or a private array."""
        type_ = own.type if isinstance(own, ir.Var) else own.element
        return own in self._active and has_floats(type_)

    def reaches(self, expr: ir.Expr) -> bool:
        if isinstance(expr, ir.Op):
            return expr.type.is_float and any(self.reaches(expr.args[position]) for position in flowing(expr))
        return isinstance(expr, ir.Var) and self.holds(expr)

    def is_source(self, load: ir.Load) -> bool:
        """Whether a load from a parameter or a temporary has a derivative."""
        return self.holds(load.var) and any(own in self._active for own in self.flow._loaded(load))

    def uses(self, name: str) -> bool:
        """Whether its old contents are active."""
        return _old(name) in self._active

    @property
    def tracked(self) -> list[str]:
        """The written buffers whose derivatives change with them."""
        return [name for name in self.flow.written if name in self.outputs or _new(name) in self._active]
