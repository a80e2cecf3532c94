"""Lowers statements, and inlines calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from krn.compiler import build, ir
from krn.compiler.lowering import complexes, operators, services, values
from krn.compiler.lowering.expressions import ExpressionLowering, Located, place_of
from krn.compiler.lowering.lowered import Lowered, splice
from krn.compiler.lowering.values import Path, Ref, Registers, Stored
from krn.compiler.lowering.views import View
from krn.compiler.signature import Site
from krn.compiler.traverse import accesses_in
from krn.dsl import tree
from krn.dsl.types import Array, Struct, Type

_MAX_NESTED_ARMS = 8  # a longer `else if` chain is laid out flat


@dataclass(frozen=True)
class _Targets:
    """Where jumps lead."""

    returned: ir.Label
    result: Ref | None = None
    broken: ir.Label | None = None
    continued: ir.Label | None = None
    is_discarded: bool = False  # the result


class StatementLowering(ExpressionLowering):
    def __init__(self, launch_id: ir.Var) -> None:
        super().__init__()
        self.launch_id = launch_id
        self.targets = _Targets(ir.Label("done"))
        self.locals: dict[tree.Accessor, ir.Memory] = {}
        self.reductions: dict[ir.Memory, tree.Reduction] = {}
        self.totals: dict[ir.Memory, Registers] = {}  # of the reductions with a user's function
        self.prints: list[tuple[str | Type, ...]] = []

    def block(self, block: tree.Block) -> None:
        for statement in block:
            self.out.emit(ir.Line(statement.span))
            self.statement(statement)

    def nested(self, block: tree.Block) -> ir.Block:
        with self.out.into() as draft:
            self.block(block)
        return draft.block

    def scoped(self, block: tree.Block, label: ir.Label, targets: _Targets) -> None:
        outer, self.targets = self.targets, targets
        self.out.emit(ir.Scope(label, self.nested(block)))
        self.targets = outer

    def statement(self, node: tree.Statement | Lowered) -> None:
        out = self.out
        match node:
            case tree.Let():
                self.bind(node.variable, self.value(node.value) if node.value else None)
            case tree.LetView():
                view, own = self.view(node.view), node.accessor
                self.views[own] = view.passed_as(own)
            case tree.Local():
                self.local(node.accessor)
            case tree.Assign():
                self.assign(node)
            case tree.Contribute():
                self.contribute(node)
            case tree.If():
                self.branch(node.arms, node.otherwise)
            case tree.For() | tree.While():
                self.loop(node)
            case tree.Jump():
                self.jump(node)
            case tree.Invoke():
                self.call(node.function, node.arguments)
            case tree.Discard():
                self.result(node.value, is_discarded=True)
            case tree.Assert():
                out.require(Site("assert", node.span, message=node.message), self.scalar(node.condition))
            case tree.Print():
                items = [self.value(item) for item in node.items if not isinstance(item, str)]
                services.print_line(
                    out, (self.launch_id, build.item_number(self.axes), build.const(len(self.prints))), items
                )
                self.prints.append(tuple(item if isinstance(item, str) else item.type for item in node.items))
            case tree.Barrier():
                out.emit(ir.Barrier(node.span))
            case Lowered():
                splice(self, node)

    def result(self, node: tree.Expr, is_discarded: bool) -> Ref:
        """A `push` must fit if its result is discarded, be it by the caller of a function that returns it."""
        if isinstance(node, tree.Call):
            returned = self.call(node.function, node.arguments, is_discarded)
            assert returned
            return returned
        value = self.value(node)
        if is_discarded and isinstance(node, tree.Push):
            self.stacks[self.views[node.stack].memory].require_room(self.out, value.read(), node.span)
        return value

    def bind(self, variable: tree.Variable, value: Ref | None) -> None:
        name, type_ = variable.name, variable.type
        if variable.mutable or value is None:
            bound = values.variable(self.out, name, type_, value.read if value else values.zero_of(type_))
        else:
            bound = values.named(self.out, name, value)
        self.variables[variable] = bound

    def local(self, accessor: tree.Accessor) -> None:
        extents = tuple(self.closed(dim) for dim in accessor.dims if dim)
        memory = ir.Memory(accessor.name, ir.Space.LOCAL, accessor.element, extents, build.dense_strides(extents))
        self.views[accessor] = View(accessor.name, self.locals.setdefault(accessor, memory), extents)

    def assign(self, node: tree.Assign) -> None:
        located = self.locate(node.target)
        if node.op:
            self.compound(node, node.op, located("read"))
        elif node.reread is not None and isinstance(node.value, tree.Builtin):
            operands = list(map(self.value, node.value.operands))
            new = operators.builtin(self.out, node.value.name, operands, node.value.type, node.value.span)
            self.update(located("write"), new, node.value.name, operands[1 - node.reread].broadcast)
        elif node.reread is not None and isinstance(node.value, tree.Call):
            self.update_by_function(node, node.value, located)
        else:
            value = self.value(node.value)
            values.assign(self.out, located("write"), value)

    def compound(self, node: tree.Assign, op: str, target: Ref) -> None:
        old = self.copy(target)
        with self.out.into(self.out.gap()) as evaluation:
            term = self.value(node.value)
        new = operators.combined(self.out, op, old, term, node.target.type, node.span)
        memory = _shared_memory(target)
        # The old value is read first, so a store that the term makes to the same element must be overwritten.
        stores = (each for each in accesses_in(evaluation.block) if type(each) is ir.Store)
        if op not in (*ir.UPDATE_OPERATORS, "sub") or not memory or any(each.place.memory is memory for each in stores):
            values.assign(self.out, target, new)
        elif op == "mul" and complexes.holds(target.type):
            self.update_struct(target, memory, old, new)
        elif op == "sub":
            self.update(target, new, "add", lambda path: build.op("neg", term.broadcast(path)))
        else:
            self.update(target, new, op, term.broadcast)

    def update(self, target: Ref, new: Ref, op: str, term: Callable[[Path], ir.Expr]) -> None:
        values.each_scalar(
            self.out,
            target.type,
            lambda path: self.out.emit(ir.Update(place_of(target, path, "write"), new.read(path), op, term(path))),
        )

    def update_by_function(self, node: tree.Assign, call: tree.Call, located: Located) -> None:
        """The old value is loaded last, so that only the function is repeated if another update comes between."""
        arguments = [argument for argument in call.arguments if isinstance(argument, tree.Expr)]
        passed = [self.locate(e)("read") if at == node.reread else self.value(e) for at, e in enumerate(arguments)]
        assert node.reread is not None
        target = located("write")
        old = passed[node.reread] = self.copy(passed[node.reread])
        new, memory = self.inline(call.function, passed), _shared_memory(target)
        assert new and memory
        if memory.space == ir.Space.BUFFER and not isinstance(target.type, Struct | Array):
            self.update(target, new, f"fn {call.function.name}", old.read)
        else:
            self.update_struct(target, memory, old, new)

    def update_struct(self, target: Ref, memory: ir.Memory, old: Ref, new: Ref) -> None:
        if memory.space == ir.Space.BUFFER and not memory.extents and not target.path:
            self.update(target, new, ir.STRUCT_FUNCTION, old.read)
        else:
            values.assign(self.out, target, new)

    def contribute(self, node: tree.Contribute) -> None:
        out, root = self.out, node.target
        while isinstance(root, tree.Field | tree.Index):
            root = root.base
        assert isinstance(root, tree.Element)
        memory = self.views[root.accessor].memory
        op = self.reductions[memory].op
        if memory in self.totals:
            self.accumulate(memory, self.value(node.value))
            return
        assert isinstance(op, str)
        if not memory.extents:
            value, field = self.value(node.value), (node.target.name,) if isinstance(node.target, tree.Field) else ()
            for path in values.scalar_paths(value.type):
                out.emit(ir.Reduce(op, ir.Place(memory, (), (*field, *path)), build.widened(value.read(path))))
            return
        located = self.locate(node.target)
        value = operators.reusable(out, self.value(node.value), node.target.type)
        target = located("write")
        values.each_scalar(
            out,
            target.type,
            lambda path: out.emit(ir.Reduce(op, place_of(target, path, "write"), build.widened(value.broadcast(path)))),
        )

    def accumulate(self, memory: ir.Memory, value: Ref) -> None:
        totals, op = self.totals[memory], self.reductions[memory].op
        assert not isinstance(op, str)
        new = self.inline(op, [totals.current(memory.name, memory.element), value])
        assert new
        scalars: dict[Path, ir.Expr] = {path: new.read(path) for path in totals.variables}
        for path, scalar in scalars.items():
            totals.write(path, scalar, ir.TRUE)

    def branch(self, arms: Sequence[tuple[tree.Expr, tree.Block]], otherwise: tree.Block) -> None:
        out = self.out
        if len(arms) > _MAX_NESTED_ARMS:
            chosen = ir.Label("chosen")
            with out.into() as chain:
                for condition, body in arms:
                    out.emit(ir.If(self.scalar(condition), (*self.nested(body), ir.Exit(chosen))))
                self.block(otherwise)
            out.emit(ir.Scope(chosen, chain.block))
        elif arms:
            holds, then = self.scalar(arms[0][0]), self.nested(arms[0][1])
            with out.into() as rest:
                self.branch(arms[1:], otherwise)
            out.emit(ir.If(holds, then, rest.block))
        else:
            self.block(otherwise)

    def loop(self, node: tree.For | tree.While) -> None:
        out, broken, continued = self.out, ir.Label("loop_end"), ir.Label("next")
        targets = replace(self.targets, broken=broken, continued=continued)
        with out.into() as whole:
            if isinstance(node, tree.For):
                with self.stepping(self.steps(node.range)):
                    self.scoped(node.body, continued, targets)
            else:
                with out.into() as body:
                    out.emit(ir.If(build.negate(self.scalar(node.condition)), (ir.Exit(broken),)))
                    self.scoped(node.body, continued, targets)
                out.emit(ir.Loop(body.block))
        # The label goes around the loop alone, so that a back end can tell its exits for `break`s.
        *before, repeated = whole.block
        out.emit(*before, ir.Scope(broken, (repeated,)))

    def jump(self, node: tree.Jump) -> None:
        targets = self.targets
        if node.value:
            assert targets.result
            values.assign(self.out, targets.result, self.result(node.value, targets.is_discarded))
        label = {"break": targets.broken, "continue": targets.continued, "return": targets.returned}[node.kind]
        assert label
        self.out.emit(ir.Exit(label))

    def call(
        self, function: tree.Function, arguments: Sequence[tree.Expr | tree.View], is_discarded: bool = False
    ) -> Ref | None:
        passed: list[Ref | View] = []
        copied_out: list[tuple[Ref, tree.Variable]] = []
        for parameter, argument in zip(function.parameters, arguments, strict=True):
            if isinstance(argument, tree.View):
                passed.append(self.view(argument))
            elif isinstance(parameter, tree.Variable) and parameter.mutable:
                copied_out.append((self.locate(argument)("read"), parameter))
                passed.append(self.copy(copied_out[-1][0]))
            else:
                passed.append(self.value(argument))
        result = self.inline(function, passed, is_discarded)
        for target, parameter in copied_out:
            values.assign(self.out, target, self.variables[parameter])
        return result

    def inline(
        self, function: tree.Function, arguments: Sequence[Ref | View], is_discarded: bool = False
    ) -> Ref | None:
        # There is no recursion, so one table can hold the variables of every function.
        unbound = set(function.symbols)
        for parameter, argument in zip(function.parameters, arguments, strict=True):
            if isinstance(parameter, tree.Variable):
                assert isinstance(argument, Ref)
                self.bind(parameter, argument)
                continue
            assert isinstance(argument, View)
            self.views[parameter] = argument.passed_as(parameter)
            for dim, extent in zip(parameter.dims, argument.shape, strict=True):
                if isinstance(dim, tree.Name) and dim.variable in unbound:
                    unbound.remove(dim.variable)
                    self.variables[dim.variable] = values.single(self.out, extent)

        *leading, last = function.body or (None,)
        if isinstance(last, tree.Jump) and not _returns(leading):
            self.block(function.body[:-1])
            return self.result(last.value, is_discarded) if last.value else None
        result = values.variable(self.out, _short_name(function), function.result, None) if function.result else None
        returned = ir.Label(f"{_short_name(function)}_end")
        self.scoped(function.body, returned, _Targets(returned, result, is_discarded=is_discarded))
        return result and self.copy(result)


def _shared_memory(target: Ref) -> ir.Memory | None:
    """The buffer or local array that a place is in."""
    return target.holder.memory if isinstance(target.holder, Stored) else None


def _short_name(function: tree.Function) -> str:
    return function.name.rpartition(".")[2]


def _returns(block: Sequence[tree.Statement | None]) -> bool:
    for statement in block:
        match statement:
            case tree.Jump(kind="return"):
                return True
            case tree.If() if _returns(statement.otherwise) or any(_returns(body) for _, body in statement.arms):
                return True
            case tree.For() | tree.While() if _returns(statement.body):
                return True
    return False
