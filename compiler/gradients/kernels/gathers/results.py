"""What a launch leaves in memory, and the places that it can leave it in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.gathers.facts import Facts, chosen
from krn.compiler.gradients.kernels.gathers.graph import Graph, Index, Node, Source, UnsuitedError, as_tree, nodes_in
from krn.compiler.gradients.kernels.model import MAX_AXES
from krn.compiler.gradients.kernels.plans import Plan
from krn.compiler.gradients.kernels.slopes import Derivative, plus
from krn.compiler.lowering.values import scalar_at
from krn.dsl.types import Scalar


@dataclass(frozen=True, eq=False)
class Result:
    """Each point of the axes sets an element, or adds to it. Or its value has `update`s of the place."""

    axes: tuple[Index, ...]
    place: Node  # a load of it
    value: ir.Expr
    kind: Literal["set", "add", "update"]
    when: ir.Expr = ir.TRUE
    is_repair: bool = False  # it shares a launch only with its like

    @property
    def name(self) -> str:
        return name_of(self.place)

    @cached_property
    def loads(self) -> list[Node]:
        loads = (own for own in nodes_in((self.value, self.when, *self.place.args)) if own.name == "load")
        return [own for own in loads if self.kind != "update" or name_of(own) != self.name]


def name_of(load: Node) -> str:
    return str(load.data.memory.name)


def element(graph: Graph, memory: ir.Memory, indices: Sequence[ir.Expr], path: Sequence[str | None] = ()) -> Node:
    """Exactly at those indices, with no border."""
    type_ = scalar_at(memory.element, tuple(step or build.ZERO for step in path))
    return graph.make("load", indices, type_, Source(memory, (None,) * len(memory.extents), tuple(path)))


def element_like(graph: Graph, load: Node, memory: ir.Memory) -> Node:
    """In another memory of that shape, under the same border."""
    type_ = element(graph, memory, load.args, load.data.path).type
    return graph.make("load", load.args, type_, load.data._replace(memory=memory))


def length(graph: Graph, begin: ir.Expr, end: ir.Expr) -> ir.Expr:
    """As a temporary's dimension."""
    return as_tree(graph.trust(chosen(Facts(graph), "max", [graph.op("sub", end, begin), build.ZERO])))


def temporary(graph: Graph, plan: Plan, name: str, variables: Sequence[Index], type_: Scalar) -> Node:
    """The element for those variables of a new one over their boxes. Raises `UnsuitedError`."""
    if len(variables) > MAX_AXES:
        raise UnsuitedError
    memory = plan.temporary(name, type_, [length(graph, *var.edges) for var in variables])
    return element(graph, memory, [graph.op("sub", var, var.edges[0]) for var in variables])


def axes_for(graph: Graph, variables: Sequence[Index]) -> dict[Index, Index]:
    """Launches over equal boxes have the same axes. Raises `UnsuitedError`."""
    if len(variables) > MAX_AXES:
        raise UnsuitedError
    axes = list[Index]()
    for var in variables:
        axes.append(graph.variable(var.name, var.edges, axes, "axis"))
    return dict(zip(variables, axes, strict=True))


def setting(graph: Graph, variables: Sequence[Index], place: Node, value: ir.Expr, when: ir.Expr = ir.TRUE) -> Result:
    """For each point of their boxes."""
    axes = axes_for(graph, variables)
    moved = graph.make("load", [graph.substitute(own, axes) for own in place.args], place.type, place.data)
    return Result(tuple(axes.values()), moved, graph.substitute(value, axes), "set", graph.substitute(when, axes))


def total(graph: Graph, values: Sequence[ir.Expr]) -> ir.Expr:
    found = None
    for own in (own for own in values if own != build.const(0, own.type)):
        found = Derivative(graph.node(plus(found, Derivative(own)).value))
    return found.value if found else values[0]
