"""The kernels, buffers and names of a program that is being written, and what its statements read and write."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from krn.compiler.formula import Formula, names_in, substituted
from krn.compiler.gradients.rules import Rules
from krn.compiler.gradients.stages import Stage
from krn.compiler.program import host
from krn.compiler.program.instance import ProgramInstance
from krn.compiler.program.placement import Instances
from krn.compiler.program.regions import Region
from krn.compiler.program.trees import unused_name
from krn.compiler.signature import ValueParameter
from krn.dsl import tree
from krn.dsl.types import ElementType

Dims = tuple[Formula, ...]


def formulas_of(node: host.Statement) -> tuple[Formula, ...]:
    """Its own, without those of the statements inside it."""
    match node:
        case host.Set():
            return (node.value,)
        case host.Guard():
            return node.condition, *node.values, *(name for _, name in node.loops)
        case host.Allocate():
            return node.dims
        case host.If():
            return (node.condition,)
        case host.For():
            return node.begin, node.end, node.step
        case host.Launch():
            ends = (end for own in node.operands for end in ends_of(own.subscripts))
            return *(value for _, value in node.scalars), *ends, *(name for _, name in node.loops)
    return ()


def ends_of(subscripts: Iterable[host.Subscript]) -> Iterator[Formula]:
    return (end for own in subscripts for end in (own.begin, own.end) if end is not None)


def renamed(block: host.Block, names: Mapping[str, str], formulas: Mapping[str, Formula] | None = None) -> host.Block:
    """With other `names` for buffers and variables, and `formulas` in the place of some that it only reads."""
    changes: dict[str, Formula] = {**names, **(formulas or {})}

    def new(name: str) -> str:
        return names.get(name, name)

    def of(formula: Formula) -> Formula:
        return substituted(formula, changes)

    def operand(own: host.Operand) -> host.Operand:
        ends = (host.Subscript(of(each.begin), None if each.end is None else of(each.end)) for each in own.subscripts)
        return replace(own, buffer=new(own.buffer), subscripts=tuple(ends))

    def statement(node: host.Statement) -> host.Statement:
        node = host.map_blocks(node, lambda inner: tuple(map(statement, inner)))
        if isinstance(node, host.Guard | host.Launch):
            node = replace(node, loops=tuple((label, new(name)) for label, name in node.loops))
        match node:
            case host.Set():
                return host.Set(new(node.name), of(node.value))
            case host.Fetch():
                return host.Fetch(new(node.name), new(node.cell))
            case host.Guard():
                return replace(node, condition=of(node.condition), values=tuple(map(of, node.values)))
            case host.Allocate():
                return host.Allocate(new(node.buffer), tuple(map(of, node.dims)))
            case host.Fill() | host.Free():
                return replace(node, buffer=new(node.buffer))
            case host.Swap():
                return replace(node, first=new(node.first), second=new(node.second))
            case host.Launch():
                scalars = tuple((name, of(value)) for name, value in node.scalars)
                return replace(node, scalars=scalars, operands=tuple(map(operand, node.operands)))
            case host.If():
                return replace(node, condition=of(node.condition))
            case host.For():
                return host.For(new(node.name), of(node.begin), of(node.end), of(node.step), node.body)
        return node

    return tuple(map(statement, block))


def variables_set(block: host.Block) -> list[str]:
    return [own.name for own in host.walk(block) if isinstance(own, host.Set | host.Fetch | host.For)]


class Draft:
    """Its blocks have no `Free`, and do not allocate cells. Buffers and variables share one space of names."""

    def __init__(self, primal: ProgramInstance, rules: Rules, instance_of: Instances, reserved: Iterable[str]) -> None:
        program = primal.program
        self.instance_of, self.span = instance_of, program.signature.span
        self._rules = rules
        self.stages: list[Stage] = []  # by `host.Launch.kernel`
        self._numbers: dict[tree.Kernel, int] = {}
        self.elements: dict[str, ElementType] = {own.name: own.element for own in program.signature.accessors}
        self.dims: dict[str, Dims] = {own.name: own.dims for own in program.signature.accessors}
        values = (own for own in program.signature.parameters if isinstance(own, ValueParameter))
        self.values = {own.name: own.type for own in values}
        self.labels: dict[str, str] = {}
        self.cells: set[str] = set()
        self.constants: list[host.Constant] = []
        self.taken = {*(own.name for own in program.signature.parameters), *program.signature.symbols, *reserved}
        self.made: dict[object, tree.Kernel] = {}  # the passes' own kernels, by what they were made from
        self.body = self.adopted(primal, {}, {}, program.body, is_primal=True)
        self.waits = any(isinstance(own, host.Fetch) for own in host.walk(self.body))

    def fresh(self, name: str) -> str:
        self.taken.add(name := unused_name(name, self.taken))
        return name

    def buffer(self, label: str, element: ElementType, dims: Dims, is_cell: bool = False, name: str = "") -> str:
        name = name or self.fresh(label)
        self.elements[name], self.dims[name], self.labels[name] = element, dims, label
        self.cells |= {name} if is_cell else set()
        return name

    def derivative_of(self, buffer: str, known: dict[str, str]) -> str:
        """The buffer of its tangent or cotangent. A new one is added to `known`."""
        if buffer not in known:
            known[buffer] = self.like(buffer, f"d_{self.label(buffer)}")
        return known[buffer]

    def like(self, other: str, label: str) -> str:
        return self.buffer(label, self.elements[other], self.dims[other], other in self.cells)

    def label(self, name: str) -> str:
        return self.labels.get(name, name)

    def number(self, kernel: tree.Kernel, is_primal: bool = False) -> int:
        if kernel not in self._numbers:
            self._numbers[kernel] = len(self.stages)
            self.stages.append(Stage(kernel, self.instance_of, is_primal, self._rules.get(kernel)))
        return self._numbers[kernel]

    def adopted(
        self,
        instance: ProgramInstance,
        scalars: Mapping[str, Formula],
        accessors: Mapping[str, str],
        block: host.Block,
        is_primal: bool = False,
    ) -> host.Block:
        """Its body or its checks, with these in the place of its parameters, and with new names for all else."""
        program = instance.program
        body, temporaries = block, {own.name: own for own in program.temporaries}
        own_names = (*temporaries, *(own.name for own in program.constants), *variables_set(body))
        names = {name: self.fresh(name) for name in dict.fromkeys(own_names)}
        self.constants += [replace(own, name=names[own.name]) for own in program.constants]
        originals = {new: old for old, new in names.items()}

        def kept(block: host.Block) -> Iterator[host.Statement]:
            for node in block:
                if isinstance(node, host.Allocate):
                    own = temporaries[originals[node.buffer]]
                    self.buffer(own.label, own.element, node.dims, own.is_cell, node.buffer)
                    yield from [node] * (not own.is_cell)
                elif isinstance(node, host.Launch):
                    yield replace(node, kernel=self.number(instance.kernels[node.kernel].tree, is_primal))
                elif not isinstance(node, host.Free):
                    yield host.map_blocks(node, lambda inner: tuple(kept(inner)))

        return tuple(kept(renamed(body, {**names, **accessors}, scalars)))

    def allocation(self, buffer: str) -> host.Block:
        return () if buffer in self.cells else (host.Allocate(buffer, self.dims[buffer]),)

    def region(self, operand: host.Operand) -> Region:
        """A reshaped one has its buffer's dimensions here."""
        dims = self.dims[operand.buffer]
        whole = Region(operand.buffer, dims, dims)
        return whole.sliced(operand.subscripts) if operand.subscripts else whole

    def shape_of(self, launch: host.Launch, operand: host.Operand) -> Dims:
        """As its kernel takes it."""
        accessors = self.stages[launch.kernel].instance.signature.accessors
        dims = next(own.dims for own in accessors if own.name == operand.accessor)
        return tuple(substituted(dim, dict(launch.scalars)) for dim in dims)

    def changed(self, launch: host.Launch) -> list[host.Operand]:
        modes = self.stages[launch.kernel].modes
        return [own for own in launch.operands if modes[own.accessor] != "read"]

    def arguments(self, launch: host.Launch) -> list[host.Operand]:
        """Its operands, and in their form the values that it passes by name."""
        parameters = self.stages[launch.kernel].parameters
        values = ((name, value) for name, value in launch.scalars if name in parameters and isinstance(value, str))
        return [*launch.operands, *(host.Operand(name, value) for name, value in values)]

    def writes(self, block: host.Block) -> set[str]:
        """The buffers and variables that it may change."""
        found = set(variables_set(block))
        for node in host.walk(block):
            if isinstance(node, host.Launch):
                found.update(own.buffer for own in self.changed(node))
            elif isinstance(node, host.Allocate | host.Fill):
                found.add(node.buffer)
            elif isinstance(node, host.Swap):
                found |= {node.first, node.second}
        return found


def names_read(operand: host.Operand) -> frozenset[str]:
    return names_in(operand.buffer, *ends_of(operand.subscripts))
