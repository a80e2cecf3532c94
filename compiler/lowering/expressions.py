"""Lowers expressions, from left to right."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from krn.compiler import build, ir
from krn.compiler.lowering import complexes, folds, operators, values, views
from krn.compiler.lowering.services import Stack
from krn.compiler.lowering.values import Path, Ref, Stored
from krn.compiler.lowering.views import Access, View
from krn.compiler.traverse import subexpressions, substitute
from krn.compiler.writer import Writer
from krn.dsl import tree
from krn.dsl.checker.untyped import element_of
from krn.dsl.types import BOOL, I64, Array, Complex, Struct, is_half

_COSTLY = ir.APPROXIMATE | {"sqrt", "div", "mod"}
_MAX_SPECULATED_NODES = 24
_MAX_NESTED_CHOICES = 32  # a longer chain of `?:` is laid out flat

# A place whose indices are evaluated. It is checked when it is used, since an assignment evaluates its value first.
Located = Callable[[Access], Ref]


def place_of(ref: Ref, path: Path, access: Access) -> ir.Place:
    assert isinstance(ref.holder, Stored)
    return ref.holder.place(ref.path + path, ref.when, access)


@dataclass(frozen=True)
class Steps:
    """A range, and the counter that runs through it in steps of 1, from `first` up to `last`."""

    variable: tree.Variable
    begin: ir.Expr
    end: ir.Expr
    step: ir.Expr
    counter: ir.Var
    first: ir.Expr
    last: ir.Expr

    def value_at(self, count: ir.Expr) -> ir.Expr:
        return count if self.step == build.ONE else build.add(self.begin, build.mul(count, self.step))


class ExpressionLowering(ABC):
    def __init__(self) -> None:
        self.out = Writer()
        self.variables: dict[tree.Variable, Ref] = {}
        self.views: dict[tree.Accessor, View] = {}
        self.stacks: dict[ir.Memory, Stack] = {}
        self.axes: tuple[ir.Axis, ...] = ()
        self.in_header = False

    @abstractmethod
    def call(self, function: tree.Function, arguments: Sequence[tree.Expr | tree.View]) -> Ref | None: ...

    @abstractmethod
    def inline(self, function: tree.Function, arguments: Sequence[Ref | View]) -> Ref | None: ...

    def scalar(self, node: tree.Expr) -> ir.Expr:
        return self.value(node).read()

    def shared(self, node: tree.Expr) -> ir.Expr:
        return self.out.shared(self.scalar(node))

    def closed(self, node: tree.Expr) -> ir.Expr:
        """A dimension or a domain's bound as one expression of the kernel's scalars. The host evaluates it too."""
        self.in_header, sites = True, len(self.out.sites)
        with self.out.into() as draft:
            result = self.scalar(node)
        self.in_header = False
        del self.out.sites[sites:]
        definitions: dict[ir.Var, ir.Expr] = {}
        for statement in draft.block:
            if isinstance(statement, ir.Let):
                definitions[statement.var] = substitute(statement.value, definitions)
        return substitute(result, definitions)

    def value(self, node: tree.Expr) -> Ref:
        """The result never changes."""
        out = self.out
        match node:
            case tree.Constant():
                return self.constant(node)
            case tree.Name() if not node.variable.mutable:
                return self.variables[node.variable]
            case tree.Name() | tree.Element() | tree.Index() | tree.Field():
                return self.copy(self.locate(node)("read"))
            case tree.Construct():
                return self.construct(node)
            case tree.Cast() if complexes.holds(node.type):
                return complexes.cast(out, self.value(node.operand), node.type)
            case tree.Collective() if isinstance(node.type, Complex):
                operand = self.value(node.operand)
                return values.computed(out, "t", node.type, lambda path: self.collective(node, operand.read(path)))
            case tree.Cast():
                operand = self.value(node.operand)
                if is_half(half := element_of(node.type)):
                    return operators.converted(out, operand, half)
                return values.computed(
                    out, "t", node.type, lambda path: build.cast(operand.read(path), values.scalar_at(node.type, path))
                )
            case tree.Chain():
                result = self.value(node.first)
                for link in node.links:
                    result = operators.combined(out, link.op, result, self.value(link.operand), link.type, link.span)
                return result
            case tree.Conditional():
                return self.conditional(node)
            case tree.Builtin():
                return operators.builtin(out, node.name, list(map(self.value, node.operands)), node.type, node.span)
            case tree.Fold():
                return folds.fold(self, node)
            case tree.Call():
                returned = self.call(node.function, node.arguments)
                assert returned
                return returned
            case tree.Logical() | tree.Length() | tree.Position() | tree.Atomic() | tree.Collective() | tree.Push():
                return values.single(out, self.always_scalar(node))

    def constant(self, node: tree.Constant) -> Ref:
        result = values.constant(self.out, "table", node.type, node.value)
        for path in values.scalar_paths(node.type) if node.is_product else ():
            product = result.read(path)
            assert isinstance(product, ir.Const)
            operators.note_constant_product(self.out, product)
        return result

    def always_scalar(
        self, node: tree.Logical | tree.Length | tree.Position | tree.Atomic | tree.Collective | tree.Push
    ) -> ir.Expr:
        match node:
            case tree.Logical():
                return self.logical(node)
            case tree.Length():
                return self.view(node.view).shape[node.axis]
            case tree.Position(kind=kind, axis=axis):
                return self.axes[axis].local_id if kind == "local_id" else self.axes[axis].group_id
            case tree.Atomic():
                target, operands = self.locate(node.target), list(map(self.scalar, node.operands))
                access: Access = "read" if node.op == "load" else "write"
                place = place_of(target(access), (), access)
                return self.out.atomic(node.op, values.scalar_at(node.type, ()), place, *operands)
            case tree.Collective():
                return self.collective(node, self.scalar(node.operand))
            case tree.Push():
                return self.stacks[self.views[node.stack].memory].push(self.out, self.value(node.value))

    def collective(self, node: tree.Collective, operand: ir.Expr) -> ir.Expr:
        result = ir.Var(f"group_{node.op}", operand.type.computed_in)
        self.out.emit(ir.Collective(result, node.op, build.widened(operand), node.span))
        return build.cast(result, operand.type)

    def copy(self, ref: Ref) -> Ref:
        return values.computed(self.out, "copy", ref.type, ref.read)

    def locate(self, node: tree.Expr) -> Located:
        match node:
            case tree.Name():
                return lambda _: self.variables[node.variable]
            case tree.Field():
                struct = self.locate(node.base)
                return lambda access: struct(access).part(node.name)
            case tree.Index(base=tree.Element() as row):
                # `a[i][j]` is `a[i, j]`, which a window may allow where it does not allow the whole row.
                return self.locate(tree.Element(node.span, node.type, row.accessor, row.indices + node.indices))
            case tree.Index():
                array, indices = self.locate(node.base), list(map(self.shared, node.indices))
                name = _name_of(node.base)
                return lambda access: views.array_item(self.out, array(access), name, indices, node.span, access)
            case tree.Element():
                view, indices = self.views[node.accessor], list(map(self.shared, node.indices))
                return lambda access: views.element(self.out, view, indices, node.type, node.span, access)
        temporary = self.value(node)
        return lambda _: temporary

    def view(self, node: tree.View) -> View:
        match node:
            case tree.Whole():
                return self.views[node.accessor]
            case tree.Row():
                whole = self.views[node.accessor]
                return replace(whole, row=(*whole.row, *map(self.shared, node.indices)))
            case tree.Slice():
                base, leading, bounds = (
                    self.view(node.base),
                    list(map(self.shared, node.leading)),
                    self.value(node.bounds),
                )
                begin, end = (self.out.shared(bounds.read((field,))) for field in ("begin", "end"))
                return views.sliced(self.out, base, leading, begin, end, node.span, _access_of(node))
            case tree.Alloc():
                return self.stacks[self.views[node.stack].memory].alloc(self.out, self.shared(node.count))

    def construct(self, node: tree.Construct) -> Ref:
        assert isinstance(node.type, Struct | Array)
        parts = {key if isinstance(key, str) else build.const(key): self.value(part) for key, part in node.parts}
        if not values.is_large(node.type):
            return values.computed(self.out, "items", node.type, lambda path: parts[path[0]].read(path[1:]))  # type: ignore[index]
        result = values.variable(self.out, "items", node.type, None)
        for step, part in parts.items():
            values.assign(self.out, result.part(step), part)
        return result

    def can_speculate(self, block: ir.Block, *results: ir.Expr) -> bool:
        """Whether it is safe, and cheaper than a branch, to evaluate something that may not be needed."""
        if self.in_header:
            return True
        definitions = [statement.value for statement in block if isinstance(statement, ir.Let)]
        ops = [node for expr in (*definitions, *results) for node in subexpressions(expr) if isinstance(node, ir.Op)]
        is_cheap = len(ops) <= _MAX_SPECULATED_NODES and not any(op.name in _COSTLY for op in ops)
        return is_cheap and len(definitions) == len(block)

    def logical(self, node: tree.Logical) -> ir.Expr:
        result = self.scalar(node.operands[0])
        for operand in node.operands[1:]:
            with self.out.into() as draft:
                value = self.scalar(operand)
            if self.can_speculate(draft.block, value):
                self.out.emit(*draft.block)
                result = self.out.bounded(build.op(node.op, result, value))
            else:
                flag = self.out.let("holds", result, mutable=True)
                with self.out.when(flag if node.op == "and" else build.negate(flag)):
                    self.out.emit(*draft.block, ir.Assign(flag, value))
                result = self.out.let("holds", flag)
        assert result.type == BOOL
        return result

    def conditional(self, node: tree.Conditional) -> Ref:
        arms = [node]
        while isinstance(arms[-1].otherwise, tree.Conditional):
            arms.append(arms[-1].otherwise)
        if len(arms) > _MAX_NESTED_CHOICES and not self.in_header:
            return self.flat_conditional(arms)
        out, condition = self.out, self.shared(node.condition)
        with out.into() as then:
            first = self.value(node.then)
        with out.into() as otherwise:
            second = self.value(node.otherwise)
        if not values.is_large(node.type):
            with out.into() as reads:
                pairs = {path: (first.read(path), second.read(path)) for path in values.scalar_paths(node.type)}
            block = then.block + otherwise.block + reads.block
            if self.can_speculate(block, *(value for pair in pairs.values() for value in pair)):
                out.emit(*block)
                return values.computed(out, "chosen", node.type, lambda path: build.select(condition, *pairs[path]))
        result = values.variable(out, "chosen", node.type, None)
        for draft, value in ((then, first), (otherwise, second)):
            with out.into(draft):
                values.assign(out, result, value)
        out.emit(ir.If(condition, then.block, otherwise.block))
        return self.copy(result)

    def flat_conditional(self, arms: Sequence[tree.Conditional]) -> Ref:
        out, chosen = self.out, ir.Label("chosen")
        result = values.variable(out, "chosen", arms[0].type, None)
        with out.into() as chain:
            for arm in arms:
                with out.when(self.scalar(arm.condition)):
                    values.assign(out, result, self.value(arm.then))
                    out.emit(ir.Exit(chosen))
            values.assign(out, result, self.value(arms[-1].otherwise))
        out.emit(ir.Scope(chosen, chain.block))
        return self.copy(result)

    def steps(self, loop: tree.Range) -> Steps:
        begin, end = self.shared(loop.begin), self.shared(loop.end)
        step = self.shared(loop.step) if loop.step else build.ONE
        if step == build.ONE:
            return Steps(loop.variable, begin, end, step, ir.Var(loop.variable.name, I64), begin, end)
        return Steps(
            loop.variable, begin, end, step, ir.Var("trip", I64), build.ZERO, build.op("trips", begin, end, step)
        )

    @contextmanager
    def stepping(self, steps: Steps, fold: ir.Fold | None = None) -> Iterator[None]:
        out = self.out
        with out.into() as body:
            value = out.named(steps.variable.name, steps.value_at(steps.counter))
            self.variables[steps.variable] = values.single(out, value)
            yield
        out.emit(ir.For(steps.counter, steps.first, steps.last, body.block, fold))


def _name_of(array: tree.Expr) -> str:
    match array:
        case tree.Name():
            return array.variable.name
        case tree.Field():
            return array.name
        case tree.Index():
            return _name_of(array.base)
    return array.span.text


def _access_of(view: tree.View) -> Access:
    if isinstance(view, tree.Slice):
        return _access_of(view.base)
    return "read" if isinstance(view, tree.Whole) and view.accessor.mode in ("read", "readwrite", "local") else "write"
