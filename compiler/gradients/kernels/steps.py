"""Turns a plan into ordinary kernels, and into the statements of a program that launch them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.exits import with_exits
from krn.compiler.gradients.kernels.model import Stage, is_private, storage
from krn.compiler.gradients.kernels.plans import Measure, Plan
from krn.compiler.gradients.kernels.primal import Primal
from krn.compiler.lowering.lowered import Code, Lowered
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.passes.updates import can_reduce
from krn.compiler.program.trees import name_of, unused_name
from krn.compiler.traverse import (
    MemoryAccess,
    accesses_in,
    defined_by,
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
    _kernel: tree.Kernel
    _steps: tuple[tree.Kernel | Measure, ...]  # the kernel itself may be among them
    _derivatives: Mapping[str, str]  # the parameter that each belongs to
    _temporaries: Mapping[str, ir.Memory]

    @property
    def kernels(self) -> list[tree.Kernel]:
        return [own for own in self._steps if isinstance(own, tree.Kernel)]

    def block(self, launch: tree.Launch, derivatives: Mapping[str, tree.Region | tree.Expr]) -> tree.Block:
        """`launch` is one of the kernel, with all symbols given. The temporaries are new ones at each call."""
        span, kernel, out = launch.span, self._kernel, list[tree.Statement]()
        names = (own.name for own in (*kernel.parameters, *kernel.symbols))
        given = {name: own for name, own in zip(names, (*launch.arguments, *launch.symbols), strict=True) if own}
        given |= {name: derivatives[own] for name, own in self._derivatives.items() if own in derivatives}

        def argument(name: str) -> tree.Region | tree.Expr:
            if name not in given:
                values: dict[str | ir.Var, tree.Expr] = {
                    key: own for key, own in given.items() if isinstance(own, tree.Expr)
                }
                out.append(buffer := tree.Buffer(span, _declared(self._temporaries[name], "readwrite", values, span)))
                given[name] = tree.Region(span, buffer.accessor)
            return given[name]

        for step in self._steps:
            if step is kernel:
                out.append(launch)
            elif isinstance(step, Measure):
                cell, size = argument(step.cell.name), tree.Variable(span, step.size.name, I64)
                assert isinstance(cell, tree.Region) and isinstance(cell.base, tree.Accessor)
                out.append(tree.Let(span, size, tree.Element(span, I64, cell.base, ())))
                given[size.name] = name_of(size)
            else:
                arguments = tuple(argument(own.name) for own in step.parameters)
                symbols = (own for symbol in step.symbols if isinstance(own := given[symbol.name], tree.Expr))
                out.append(tree.Launch(span, step, arguments, tuple(symbols)))
        return tuple(out)


def finished(primal: Primal, plan: Plan, derivatives: Mapping[str, str], launch_at: int | None = None) -> Steps:
    """`launch_at` puts the launch itself before that many last steps. Raises `CompileError`."""
    live = plan.live_steps()
    sizes = [*primal.sizes, *(own.size for own in live if isinstance(own, Measure))]
    steps = [_Header(primal, own, sizes, derivatives).kernel() if isinstance(own, Stage) else own for own in live]
    accessors = [
        each
        for own in steps
        if isinstance(own, tree.Kernel)
        for each in own.parameters
        if isinstance(each, tree.Accessor)
    ]
    needs = frozenset(own.name for own in accessors if own.name in primal.memories)
    changes = frozenset(derivatives[own.name] for own in accessors if own.name in derivatives and own.mode != "read")
    if launch_at is not None:
        steps.insert(min(launch_at, len(steps)), primal.kernel)
    return Steps(needs, changes, primal.kernel, tuple(steps), derivatives, plan.temporaries)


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
        defined = set(map(defined_by, walk(self.body)))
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
        variables = {name: tree.Variable(span, name, self.types[name]) for name in names}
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
