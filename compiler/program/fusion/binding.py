"""A launch's prepared IR in the program's own names, so that the code of several launches can stand side by side."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from krn.compiler import build, ir
from krn.compiler.checks.faults import trust
from krn.compiler.formula import Formula, substituted
from krn.compiler.instance import Instance
from krn.compiler.lowering.kernel import formula_of
from krn.compiler.nest.model import Refused
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.program import host
from krn.compiler.program.facts import Facts, joined
from krn.compiler.program.trees import unused_name
from krn.compiler.signature import SMALL, AccessorParameter, Signature, ValueParameter
from krn.compiler.traverse import (
    MemoryAccess,
    accesses_in,
    clone,
    expressions_of,
    rewrite,
    subexpressions,
    substitute,
    walk,
)
from krn.dsl.types import I64, Border, ElementType, Type, Value, stored_as

Bounds = tuple[ir.Expr, ir.Expr]


@dataclass(frozen=True)
class View:
    """A buffer of the program, or a slice of one, as a kernel takes it."""

    buffer: str
    subscripts: tuple[host.Subscript, ...]
    element: ElementType
    extents: tuple[ir.Expr, ...]
    borders: tuple[Border, ...] = ()  # empty if no axis has one
    reduction: tuple[str, Value | None] | None = None  # the operator and its identity


class Names:
    """One variable for each value that the host passes, and one memory for each view.

    They stand for what their formulas and buffers hold at the launch, so code must not move past a `Set` or a `Swap`
    of those. One buffer may have several views.
    """

    def __init__(self, symbols: Collection[str]) -> None:
        self.symbols = symbols  # the program's, which are never negative
        self.values: dict[ir.Var | ir.Memory, tuple[Formula, Type]] = {}  # a struct or a fixed array is a memory
        self.views: dict[ir.Memory, View] = {}
        self._scalars: dict[tuple[Formula, Type], ir.Var] = {}
        self._aggregates: dict[Formula, ir.Memory] = {}
        self._memories: dict[View, ir.Memory] = {}
        self._taken: set[str] = set()

    def _fresh(self, name: str) -> str:
        self._taken.add(name := unused_name(name, self._taken))
        return name

    def scalar(self, formula: Formula, type_: Type = I64, hint: str = "n") -> ir.Expr:
        """The host computes the formula."""
        if isinstance(formula, int):
            return build.const(formula, stored_as(type_))  # type: ignore[arg-type]
        if (formula, type_) not in self._scalars:
            var = ir.Var(self._fresh(formula if isinstance(formula, str) else hint), stored_as(type_))  # type: ignore[arg-type]
            self._scalars[formula, type_], self.values[var] = var, (formula, type_)
        return self._scalars[formula, type_]

    def index(self, formula: Formula, hint: str = "n") -> ir.Expr:
        """An i64 as a sum, which shows how it relates to others. The host computes the terms, which must be small."""
        form = Facts({}).form(formula, may_wrap=True)
        terms = sorted(form.terms.items(), key=lambda term: repr(term[0]))
        total = build.total(build.mul(self.scalar(term, I64, hint), factor) for term, factor in terms)
        return build.add(total, form.constant) if form.constant >= 0 else build.sub(total, -form.constant)

    def aggregate(self, formula: Formula, type_: Type, like: ir.Memory) -> ir.Memory:
        if formula not in self._aggregates:
            self._aggregates[formula] = memory = replace(like, name=self._fresh(like.name))
            self.values[memory] = formula, type_
        return self._aggregates[formula]

    def memory(self, view: View) -> ir.Memory:
        if view not in self._memories:
            name, strides = self._fresh(view.buffer), build.dense_strides(view.extents)
            memory = ir.Memory(name, ir.Space.BUFFER, view.element, view.extents, strides, borders=view.borders)
            self._memories[view], self.views[memory] = memory, view
        return self._memories[view]

    def formula(self, expr: ir.Expr) -> Formula:
        """The host's, for an integer expression of these variables."""
        given = {var.name: formula for var, (formula, _) in self.values.items()}
        return substituted(formula_of(expr), given)


@dataclass(frozen=True)
class BoundLaunch:
    """It has no checks. Its variables and labels are its own, and its loads still have their views' borders."""

    launch: host.Launch
    axes: tuple[ir.Var, ...]
    domain: tuple[Bounds, ...]
    body: ir.Block
    holds: Formula  # the host's: its domain is not empty, its integers are within ±2^30, and it cannot fault

    @cached_property
    def reads(self) -> tuple[ir.Memory, ...]:
        return buffers_in(self.body, ir.Load)

    @cached_property
    def writes(self) -> tuple[ir.Memory, ...]:
        """By stores and by reductions."""
        return buffers_in(self.body, ir.Store, ir.Reduce)


def buffers_in(block: ir.Block, *kinds: type) -> tuple[ir.Memory, ...]:
    """That some kinds of statement touch, in the order of the text."""
    memories = (own.place.memory for own in accesses_in(block) if isinstance(own, kinds))
    return tuple(dict.fromkeys(own for own in memories if own.space == ir.Space.BUFFER))


def with_memories(block: ir.Block, memories: Mapping[ir.Memory, ir.Memory]) -> ir.Block:
    def moved(own: ir.Statement) -> ir.Block:
        if isinstance(own, MemoryAccess) and own.place.memory in memories:
            return (replace(own, place=replace(own.place, memory=memories[own.place.memory])),)
        return (own,)

    return rewrite(block, moved)


def bind(launch: host.Launch, instance: Instance, names: Names, kept: frozenset[int] | None = None) -> BoundLaunch:
    """Raises `Refused`, with a reason that follows "it", for a launch that cannot be fused.

    With `kept`, the body has a `Require` for those sites and for any that no formula proves, and updates as `Reduce`.
    """
    kernel, signature, given = instance.prepared, instance.signature, dict(launch.scalars)
    found = instance.conditions()
    checked = frozenset() if kept is None else found.checked | kept
    if kept is not None and not signature.may_be_apart:
        kernel = replace(kernel, body=rewrite(kernel.body, _as_reduction))
    _require_plain(launch, kernel, signature)
    if unproved := found.checked - checked:
        raise Refused(f"needs a check at line {signature.sites[min(unproved)].span.line}")
    types: dict[str, Type] = {own.name: own.type for own in signature.parameters if isinstance(own, ValueParameter)}
    values: dict[ir.Var, ir.Expr] = {}
    small: list[Formula] = [given[name] for name in sorted(signature.shaping)]
    for var in (own for own in kernel.scalars if own.name in given):
        formula, type_ = given[var.name], types.get(var.name, I64)
        if var.name in signature.shaping and type_ == I64:
            values[var] = names.index(formula, var.name)
            small += Facts({}).form(formula, may_wrap=True).terms
        else:
            values[var] = names.scalar(formula, type_, var.name)
    axes = tuple(ir.Var(axis.var.name, I64) for axis in kernel.axes)
    values |= {axis.var: var for axis, var in zip(kernel.axes, axes, strict=True)}

    used = dict.fromkeys(own.place.memory for own in accesses_in(kernel.body))
    memories = {
        own: names.aggregate(given[own.name], types[own.name], own) for own in used if own.space == ir.Space.ARGUMENT
    }
    for accessor, operand, memory in zip(signature.accessors, launch.operands, kernel.buffers, strict=True):
        memories[memory] = names.memory(_view(accessor, operand, memory, values))
    body = simplify_block(with_memories(clone(trust(kernel, checked).body, values), memories))
    require_same_functions(body, kernel.body, reason="would apply a function to a constant")
    domain = tuple((substitute(axis.begin, values), substitute(axis.end, values)) for axis in kernel.axes)

    conditions = [(op, own, limit) for own in small for op, limit in (("ge", -SMALL), ("le", SMALL))]
    has_work = [substituted(("lt", *bounds), given) for bounds in signature.domain]
    left = joined("and", [formula for formula, sites in found.proofs if not sites <= checked])
    proofs = substituted(left if kept else found.all_proofs, given)
    holds = joined("and", [Facts({}).simplified(own) for own in (*conditions, *has_work, proofs)])
    if holds == 0:
        raise Refused("has no work, or may fault")
    return BoundLaunch(launch, axes, domain, body, holds)


def require_same_functions(
    body: ir.Block, *sources: ir.Block, reason: str = "a function would be applied to a constant"
) -> None:
    """A device's compiler computes `exp` and its kin of a constant itself, and may round them in another way."""

    def calls(block: ir.Block) -> set[object]:
        nodes = (node for own in walk(block) for expr in expressions_of(own) for node in subexpressions(expr))
        found = (node for node in nodes if isinstance(node, ir.Op) and node.name in ir.APPROXIMATE)
        return {(node.name, own) for node in found for own in node.args if isinstance(own, ir.Const)}

    if calls(body).difference(*map(calls, sources)):
        raise Refused(reason)


def _view(
    accessor: AccessorParameter, operand: host.Operand, memory: ir.Memory, values: Mapping[ir.Var, ir.Expr]
) -> View:
    extents = tuple(substitute(extent, values) for extent in memory.extents)
    reduction = (accessor.reduce_op, accessor.identity) if accessor.reduce_op else None
    borders = memory.borders if any(memory.borders) else ()
    return View(operand.buffer, operand.subscripts, memory.element, extents, borders, reduction)


def _as_reduction(own: ir.Statement) -> ir.Block:
    if isinstance(own, ir.Update) and own.op in ir.UPDATE_OPERATORS:
        return (ir.Reduce(own.op, own.place, own.term),)
    return (own,)


def _require_plain(launch: host.Launch, kernel: ir.Kernel, signature: Signature) -> None:
    obstacles = {
        "has work-groups": signature.group,
        "has a triangular domain": signature.bounds,
        "prints": signature.prints,
        "pushes to a stack": any(own.mode == "push" for own in signature.accessors),
        "has a window from data": any(own.window_inputs for own in signature.accessors),
        "reduces with a function": kernel.accumulators,
        "updates shared elements": any(isinstance(own, ir.Atomic | ir.Update) for own in accesses_in(kernel.body)),
        "is given a reshaped buffer": any(own.is_reshaped for own in launch.operands),
        "is given one array twice": launch.aliased,
    }
    for reason, applies in obstacles.items():
        if applies:
            raise Refused(reason)
