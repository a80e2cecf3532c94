"""Turns a plan into ordinary kernels, and into the statements of a program that launch them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.exits import with_exits
from krn.compiler.gradients.kernels.model import Stage, is_private, storage
from krn.compiler.gradients.kernels.plans import Measure, Plan, Step, Strips
from krn.compiler.gradients.kernels.primal import Primal
from krn.compiler.lowering.lowered import Code, Lowered
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.passes.updates import can_reduce
from krn.compiler.program.trees import name_of, operation, unused_name
from krn.compiler.traverse import (
    MemoryAccess,
    accesses_in,
    defined_in,
    expressions_of,
    has_barrier,
    subexpressions,
    walk,
)
from krn.dsl import tree
from krn.dsl.arithmetic import element_identity
from krn.dsl.mistakes import mistake
from krn.dsl.source import Span
from krn.dsl.types import BOOL, I64, Complex, Mode, Scalar

_OPERATORS = frozenset({"add", "sub", "mul", "div", "mod", "and", "or", "xor", "shl", "shr"})


def raised(expr: ir.Expr, values: Mapping[str | ir.Var, tree.Expr], span: Span) -> tree.Expr:
    """A dimension or a bound, as a typed tree. A variable's value is under itself, or else under its name."""
    if isinstance(expr, ir.Const):
        return tree.Constant(span, expr.type, expr.value)
    if isinstance(expr, ir.Var):
        value = values.get(expr) or values[expr.name]
        return value if value.type == expr.type else tree.Cast(span, expr.type, value)
    first, *rest = (raised(arg, values, span) for arg in expr.args)
    if expr.name in ("and", "or") and expr.type == BOOL:
        return tree.Logical(span, BOOL, "and" if expr.name == "and" else "or", (first, *rest))
    if expr.name in _OPERATORS:
        return tree.Chain(span, expr.type, first, (tree.Link(span, expr.type, expr.name, *rest),))
    if expr.name == "select":
        return tree.Conditional(span, expr.type, first, *rest)
    return (
        tree.Cast(span, expr.type, first)
        if expr.name == "cast"
        else tree.Builtin(span, expr.type, expr.name, (first, *rest))
    )


def _declared(memory: ir.Memory, mode: Mode, values: Mapping[str | ir.Var, tree.Expr], span: Span) -> tree.Accessor:
    dims = tuple(raised(extent, values, span) for extent in memory.extents)
    return tree.Accessor(span, memory.name, mode, memory.element, dims, (None,) * len(dims))


@dataclass(frozen=True)
class Steps:
    """One derivative of a kernel."""

    needs: frozenset[str]  # the accessors whose old contents it loads
    changes: frozenset[str]  # the parameters whose derivatives it stores to
    kernels: tuple[tree.Kernel, ...]  # one for each stage
    _kernel: tree.Kernel
    _plan: Plan
    _derivatives: Mapping[str, str]  # the parameter that each belongs to
    _launch_at: int | None

    def block(self, launch: tree.Launch, derivatives: Mapping[str, tree.Region | tree.Expr]) -> tree.Block:
        """`launch` is one of the kernel, with all symbols given. The temporaries are new ones at each call."""
        names = (own.name for own in (*self._kernel.parameters, *self._kernel.symbols))
        given = {name: own for name, own in zip(names, (*launch.arguments, *launch.symbols), strict=True) if own}
        given |= {name: derivatives[own] for name, own in self._derivatives.items() if own in derivatives}
        writer, steps, at = (
            _Statements(launch.span, given, iter(self.kernels), self._plan),
            self._plan.steps,
            self._launch_at,
        )
        return writer.of(steps) if at is None else (*writer.of(steps[:at]), launch, *writer.of(steps[at:]))


@dataclass(frozen=True)
class _Statements:
    span: Span
    given: dict[str, tree.Region | tree.Expr]
    kernels: Iterator[tree.Kernel]
    plan: Plan

    def of(self, steps: Sequence[Step]) -> tree.Block:
        span, out = self.span, list[tree.Statement]()
        for step in steps:
            if isinstance(step, Measure):
                cell = self.argument(step.cell.name, out)
                assert isinstance(cell, tree.Region) and isinstance(cell.base, tree.Accessor)
                out.append(tree.Let(span, self.variable(step.size), tree.Element(span, I64, cell.base, ())))
            elif isinstance(step, Strips):
                bounds = [raised(own, self.values(), span) for own in (step.begin, step.end, step.length)]
                first, last = self.variable(step.first), self.variable(step.last)
                body = (tree.Let(span, last, operation("add", name_of(first), bounds[2])), *self.of(step.steps))
                out.append(tree.For(span, tree.Range(first, *bounds), body))
            else:
                kernel, values = next(self.kernels), self.values()
                arguments = tuple(self.argument(own.name, out) for own in kernel.parameters)
                out.append(tree.Launch(span, kernel, arguments, tuple(values[own.name] for own in kernel.symbols)))
        return tuple(out)

    def values(self) -> dict[str | ir.Var, tree.Expr]:
        return {name: own for name, own in self.given.items() if isinstance(own, tree.Expr)}

    def variable(self, var: ir.Var) -> tree.Variable:
        self.given[var.name] = name_of(variable := tree.Variable(self.span, var.name, I64))
        return variable

    def argument(self, name: str, out: list[tree.Statement]) -> tree.Region | tree.Expr:
        """A temporary is declared where it is first used."""
        if name not in self.given:
            accessor = _declared(self.plan.temporaries[name], "readwrite", self.values(), self.span)
            out.append(tree.Buffer(self.span, accessor))
            self.given[name] = tree.Region(self.span, accessor)
        return self.given[name]


def _stages_in(steps: Sequence[Step]) -> Iterator[Stage]:
    for step in steps:
        yield from _stages_in(step.steps) if isinstance(step, Strips) else [step] if isinstance(step, Stage) else ()


def finished(primal: Primal, plan: Plan, derivatives: Mapping[str, str], launch_at: int | None = None) -> Steps:
    """`launch_at` puts the launch itself after that many steps. Raises `CompileError`."""
    plan = replace(plan, steps=list(plan.live_steps()))
    sizes = [*primal.sizes, *(own.size for own in plan.steps if isinstance(own, Measure))]
    kernels = tuple(_Header(primal, own, sizes, derivatives).kernel() for own in _stages_in(plan.steps))
    accessors = [own for kernel in kernels for own in kernel.parameters if isinstance(own, tree.Accessor)]
    needs = frozenset(own.name for own in accessors if own.name in primal.memories)
    changes = frozenset(derivatives[own.name] for own in accessors if own.name in derivatives and own.mode != "read")
    return Steps(needs, changes, kernels, primal.kernel, plan, derivatives, launch_at)


class _Header:
    """Declares what a stage uses."""

    def __init__(self, primal: Primal, stage: Stage, sizes: list[ir.Var], derivatives: Mapping[str, str]) -> None:
        self.primal, self.stage, self.span = primal, stage, primal.kernel.span
        self.body = simplify_block(with_exits(simplify_block(stage.body)))
        self.accesses: dict[str | ir.Memory, list[MemoryAccess]] = {}
        for access in accesses_in(self.body):
            if not is_private(access.place.memory):
                self.accesses.setdefault(storage(access.place.memory), []).append(access)
        self.has_group = has_barrier(self.body) or any(isinstance(own, ir.Memory) for own in self.accesses)
        self.sizes, self.values = sizes, dict[str | ir.Var, tree.Expr]()
        self.types = {own.name: own.type for own in primal.kernel.parameters if isinstance(own, tree.Variable)}
        self.types |= {name: self.types[own] for name, own in derivatives.items() if own in self.types}

    def free_variables(self) -> tuple[list[ir.Var], list[ir.Var]]:
        """Of the body, and also of the declarations."""
        defined = defined_in(self.body)
        exprs = [expr for each in walk(self.body) for expr in expressions_of(each)]
        header = [extent for own in self.accesses.values() for extent in own[0].place.memory.extents]
        header += [bound for own in self.stage.domain for bound in (own.begin, own.end)]

        def free(roots: list[ir.Expr]) -> list[ir.Var]:
            nodes = (node for expr in roots for node in subexpressions(expr))
            return list({node: None for node in nodes if isinstance(node, ir.Var) and node not in defined})

        return free(exprs), free([*header, *exprs])

    def kernel(self) -> tree.Kernel:
        span, stage, values = self.span, self.stage, self.values
        used, everywhere = self.free_variables()
        self.refuse_atomics(used)
        symbols = [tree.Variable(span, own.name, I64) for own in self.sizes if own in everywhere]
        axes = [own.var for own in stage.domain]
        ids = (*stage.group.local_ids, *stage.group.group_ids) if stage.group else ()
        names = [own.name for own in everywhere if own not in (*self.sizes, *axes, *ids)]
        names += [
            own[0].place.memory.name for own in self.accesses.values() if own[0].place.memory.space == ir.Space.ARGUMENT
        ]
        variables = {name: tree.Variable(span, name, self.types.get(name, I64)) for name in names}
        values |= {own.name: name_of(own) for own in (*symbols, *variables.values())}
        domain = self.domain({str(own) for own in (*values, *self.accesses)})
        memories = {key: variables.get(str(key)) or self.accessor(own) for key, own in self.accesses.items()}
        accessors = [own for own in memories.values() if isinstance(own, tree.Accessor)]
        code = Code(self.body, tuple(used), tuple(memories), self.primal.spans)
        lowered = Lowered(span, code, tuple(raised(own, values, span) for own in used), tuple(memories.values()))
        body = (*(tree.Local(span, own) for own in accessors if own.mode == "local"), lowered)
        parameters = (*(own for own in accessors if own.mode != "local"), *variables.values())
        group = stage.group.sizes if stage.group and self.has_group else None
        return tree.Kernel(span, stage.name, parameters, tuple(symbols), domain, group, body)  # type: ignore[arg-type]

    def refuse_atomics(self, used: list[ir.Var]) -> None:
        for own in accesses_in(self.primal.main.body):
            if isinstance(own, ir.Atomic) and own.var in used:
                what = "an atomic" if own.place.site is not None else "a stack's operation"
                message = f"cannot differentiate through the result of {what}, which may differ each time"
                raise mistake(message, self.primal.span_of(own), "store the result, and use it in a second launch")

    def domain(self, taken: set[str]) -> tuple[tree.Range, ...]:
        span, group, values, found = self.span, self.stage.group, self.values, list[tree.Range]()
        for axis, (var, begin, end) in enumerate(self.stage.domain):
            taken.add(name := unused_name(var.name, taken))
            found.append(
                tree.Range(tree.Variable(span, name, I64), raised(begin, values, span), raised(end, values, span))
            )
            values[var] = name_of(found[-1].variable)
            if group and self.has_group:
                values[group.local_ids[axis]] = tree.Position(span, I64, "local_id", axis)
                values[group.group_ids[axis]] = tree.Position(span, I64, "group_id", axis)
            elif group:
                for ids, op in ((group.local_ids, "mod"), (group.group_ids, "div")):
                    values[ids[axis]] = raised(build.op(op, build.sub(var, begin), group.sizes[axis]), values, span)
        return tuple(found)

    def accessor(self, accesses: list[MemoryAccess]) -> tree.Accessor:
        memory, kinds = accesses[0].place.memory, {type(own) for own in accesses}
        modes: dict[type, Mode] = {ir.Load: "read", ir.Store: "write", ir.Atomic: "atomic"}
        mode = modes.get(type(accesses[0]), "readwrite") if len(kinds) == 1 else "readwrite"
        accessor = _declared(memory, "local" if memory.space == ir.Space.LOCAL else mode, self.values, self.span)
        op, *others = {own.op if isinstance(own, ir.Reduce) else "" for own in accesses}
        if op and not others and can_reduce(memory.element, op) and isinstance(memory.element, Scalar | Complex):
            accessor = replace(
                accessor, mode="reduce", reduction=tree.Reduction(op, element_identity(op, memory.element))
            )
        borders = {own.place.memory.borders for own in accesses} - {()}
        return (
            replace(accessor, borders=borders.pop())
            if len(borders) == 1 and accessor.mode in ("read", "reduce")
            else accessor
        )
