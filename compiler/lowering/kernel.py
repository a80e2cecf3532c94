"""Lowers a kernel's header, and describes it for the runtime."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace

from krn.compiler import arguments, build, ir, records
from krn.compiler.formula import Formula, names_in
from krn.compiler.lowering import domains, services, values
from krn.compiler.lowering.statements import StatementLowering
from krn.compiler.lowering.values import Expressions, Path, Ref, Registers, Stored
from krn.compiler.lowering.views import View, rules_of
from krn.compiler.signature import AccessorParameter, AxisBounds, Signature, ValueParameter, Variant
from krn.compiler.traverse import accesses_in
from krn.dsl import tree
from krn.dsl.types import BOOL, I64, U64, Array, Scalar, Struct, stored_as

WINDOW = ".window"


def lower(kernel: tree.Kernel, *, touches_windows: bool = False) -> tuple[ir.Kernel, Signature]:
    """With dense accessors. The signature's `shaping` is left to the analysis.

    For an inspector, a work-item first `touches_windows`: it stores to each element of those that come from data, in a
    memory whose name ends in `WINDOW`.
    """
    return KernelLowering(kernel).lower(touches_windows)


def formula_of(expr: ir.Expr) -> Formula:
    """For an expression of a kernel's scalars."""
    if isinstance(expr, ir.Const):
        return int(expr.value)
    if isinstance(expr, ir.Var):
        return expr.name
    operands = map(formula_of, expr.args)
    if expr.name == "select":
        return ("select", *operands)
    if expr.name in ("cast", "bitcast"):
        return ("typed", "cast", expr.type.name, *operands) if expr.type.is_integer else ("ne", *operands, 0)
    return ("typed", expr.name, expr.args[0].type.name, *operands)


class KernelLowering(StatementLowering):
    def __init__(self, kernel: tree.Kernel) -> None:
        super().__init__(ir.Var(arguments.LAUNCH_ID, U64))
        self.kernel = kernel
        self.accessors = [parameter for parameter in kernel.parameters if isinstance(parameter, tree.Accessor)]
        self.scalars = [self.launch_id]
        self.sizes: list[ir.Var] = []
        self.bounds: list[AxisBounds] = []
        self.window_inputs: dict[tree.Accessor, tuple[str, ...]] = {}

    def lower(self, touches_windows: bool) -> tuple[ir.Kernel, Signature]:
        kernel = self.kernel
        for symbol in kernel.symbols:
            self.variables[symbol] = values.single(self.out, self.size(symbol.name))
        for parameter in kernel.parameters:
            if isinstance(parameter, tree.Variable):
                self.variables[parameter] = self.value_parameter(parameter)
        guard = self.domain()
        for accessor in self.accessors:
            self.accessor(accessor)
        with nullcontext() if guard == ir.TRUE else self.out.when(guard):
            for accessor in self.accessors:
                self.window(accessor)
                if touches_windows and self.window_inputs.get(accessor):
                    self.touch_window(self.views[accessor])
            self.scoped(kernel.body, self.targets.returned, self.targets)

        accumulators = tuple(self.accumulator(a) for a in self.accessors if self.views[a].memory in self.totals)
        signature = self.signature()
        buffers = [self.views[accessor].memory for accessor in self.accessors]
        buffers += [stack.counters for stack in self.stacks.values()]
        buffers += [services.PRINT_LOG] * bool(self.prints)
        lowered = ir.Kernel(
            name=kernel.name,
            span=kernel.span,
            block=arguments.block_of(signature, Variant()),
            scalars=tuple(self.scalars),
            buffers=tuple(buffers),
            axes=self.axes,
            group=kernel.group,
            body=self.out.draft.block,
            sizes=tuple(self.sizes),
            locals=tuple(self.locals.values()),
            accumulators=accumulators,
        )
        return lowered, signature

    def field(self, name: str, type_: Scalar = I64) -> ir.Var:
        self.scalars.append(ir.Var(name, type_))
        return self.scalars[-1]

    def size(self, name: str) -> ir.Var:
        self.sizes.append(self.field(name))
        return self.sizes[-1]

    def value_parameter(self, parameter: tree.Variable) -> Ref:
        type_ = parameter.type
        if not isinstance(type_, Struct | Array):
            return values.single(self.out, self.field(parameter.name, stored_as(type_)))
        element, shape = (type_.element, type_.shape) if isinstance(type_, Array) else (type_, ())
        extents = tuple(map(build.const, shape))
        memory = ir.Memory(parameter.name, ir.Space.ARGUMENT, element, extents, build.dense_strides(extents), False)
        return Ref(Stored(self.out, memory, ()), type_)

    def domain(self) -> ir.Expr:
        """Sets the axes of the box around the work-items, and gives the condition for being one."""
        self.axes, positions, guards = (), [], []
        for number, written in enumerate(self.kernel.domain):
            name, begin, end = written.variable.name, self.closed(written.begin), self.closed(written.end)
            var, fit = ir.Var(name, I64), domains.fit(self.axes, begin, end)
            part = self.field(arguments.part_begin(number)), self.field(arguments.part_end(number))
            in_group = ir.Var(f"{name}_local", I64), ir.Var(f"{name}_group", I64)
            self.axes += (ir.Axis(var, fit.begin, fit.end, *part, *in_group),)
            positions.append(position := build.add(fit.shift, var))
            guards.append(fit.guard(position))
            self.variables[written.variable] = Ref(Expressions(self.out, name, I64, {(): position}), I64)
            limits = (formula_of(build.sub(bound, fit.shift)) for bound in (begin, end))
            text = f"{name} in {written.begin.span.text}..{written.end.span.text}"
            self.bounds.append(AxisBounds(name, next(limits), next(limits), tuple(map(formula_of, fit.slopes)), text))
        for written, position in zip(self.kernel.domain, positions, strict=True):
            self.variables[written.variable] = values.single(self.out, self.out.named(written.variable.name, position))
        return build.all_of(guards)

    def accessor(self, accessor: tree.Accessor) -> None:
        name, element = accessor.name, accessor.element
        extents = tuple(self.closed(dim) if dim else self.size(arguments.capacity(name)) for dim in accessor.dims)
        strides = build.dense_strides(extents)
        borders = rules_of(accessor.borders)
        memory = ir.Memory(name, ir.Space.BUFFER, element, extents, strides, accessor.mode != "read", borders=borders)
        self.views[accessor] = View(name, memory, extents, borders=accessor.borders)
        if accessor.mode == "push":
            counters = services.words(arguments.counters(name), I64, records.STACK_WORDS)
            self.stacks[memory] = services.Stack(memory, counters)
        if accessor.reduction:
            self.reductions[memory] = accessor.reduction
            if not isinstance(accessor.reduction.op, str):
                self.totals[memory] = self.registers(name, accessor, mutable=True)

    def registers(self, name: str, accessor: tree.Accessor, mutable: bool) -> Registers:
        variables: dict[Path, ir.Var] = {
            path: ir.Var(values.part_name(name, path), values.scalar_at(accessor.element, path), mutable)
            for path in values.scalar_paths(accessor.element)
        }
        return Registers(self.out, variables)

    def window(self, accessor: tree.Accessor) -> None:
        if not accessor.window:
            return
        with self.out.into(self.out.gap()) as draft:
            window = tuple(bounds and (self.shared(bounds[0]), self.shared(bounds[1])) for bounds in accessor.window)
        self.views[accessor] = replace(self.views[accessor], window=window)
        if accessor.reduction and accessor.borders:  # its footprint is of indices that the border has already mapped
            return
        loaded = (access.place.memory for access in accesses_in(draft.block))
        self.window_inputs[accessor] = tuple({m.name: None for m in loaded if m.space == ir.Space.BUFFER})

    def touch_window(self, view: View) -> None:
        """Where a window reaches past an edge that has a border, it stands for all of that axis."""
        indices = [ir.Var("at", I64) for _ in view.extents]
        memory = replace(view.memory, name=view.memory.name + WINDOW, element=BOOL, borders=())
        body: ir.Statement = ir.Store(ir.Place(memory, tuple(indices)), ir.TRUE)
        for index, extent, bounds in reversed(list(zip(indices, view.extents, view.window or (), strict=True))):
            begin, end = bounds or (build.ZERO, extent)
            if view.borders:
                is_past = build.op("or", build.op("lt", begin, 0), build.op("gt", end, extent))
                is_all = build.op("and", is_past, build.op("lt", begin, end))
                begin, end = build.select(is_all, 0, begin), build.select(is_all, extent, end)
            body = ir.For(index, build.op("max", begin, 0), build.op("min", end, extent), (body,))
        self.out.emit(body)

    def accumulator(self, accessor: tree.Accessor) -> ir.Accumulator:
        memory = self.views[accessor].memory
        reduction, totals = self.reductions[memory], self.totals[memory].variables
        others = self.registers(f"{accessor.name}_other", accessor, mutable=False)
        with self.out.into() as merge:
            self.accumulate(memory, others.current("other", accessor.element))
        identity = zip(values.scalars_of(reduction.identity), totals.values(), strict=True)
        return ir.Accumulator(
            places=tuple(ir.Place(memory, (), path) for path in totals),
            totals=tuple(totals.values()),
            identity=tuple(build.const(number, total.type) for number, total in identity),
            others=tuple(others.variables.values()),
            merge=merge.block,
            op=None,
        )

    def signature(self) -> Signature:
        kernel = self.kernel
        used = frozenset[str]().union(*(names_in(own.begin) | names_in(own.end) for own in self.bounds))
        return Signature(
            name=kernel.name,
            span=kernel.span,
            parameters=tuple(
                ValueParameter(each.name, each.type) if isinstance(each, tree.Variable) else self.described(each)
                for each in kernel.parameters
            ),
            symbols=tuple(symbol.name for symbol in kernel.symbols),
            domain=tuple((formula_of(axis.begin), formula_of(axis.end)) for axis in self.axes),
            group=kernel.group,
            local_arrays=tuple((each.name, tuple(map(formula_of, each.extents))) for each in self.locals.values()),
            sites=tuple(self.out.sites),
            prints=tuple(self.prints),
            shaping=frozenset(),
            bounds=tuple(self.bounds) if any(own.name in used for own in self.bounds) else (),
        )

    def described(self, accessor: tree.Accessor) -> AccessorParameter:
        reduction = accessor.reduction
        return AccessorParameter(
            name=accessor.name,
            mode=accessor.mode,
            element=accessor.element,
            dims=tuple(map(formula_of, self.views[accessor].extents)),
            borders=() if reduction else rules_of(accessor.borders),  # see `reductions.borders`
            reduce_op=(reduction.op if isinstance(reduction.op, str) else "function") if reduction else None,
            identity=reduction.identity if reduction else None,
            window_inputs=self.window_inputs.get(accessor, ()),
            span=accessor.span,
        )
