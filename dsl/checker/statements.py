"""Statements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from krn.dsl import syntax, tree
from krn.dsl.checker import access, aggregates, calls, conversions, operators, parameters
from krn.dsl.checker.expressions import Expressions, remembered
from krn.dsl.checker.inference import Probed
from krn.dsl.checker.scope import BuiltinName, Callee, Effect, Meaning
from krn.dsl.checker.untyped import (
    Open,
    Operand,
    Untyped,
    describe,
    element_of,
    is_float,
    settle,
    shape_of,
    shape_of_type,
)
from krn.dsl.errors import CompileError
from krn.dsl.mistakes import each, mistake
from krn.dsl.types import Numeric, Results


@dataclass
class _OpenLet:
    """A `let` of a float that has no type yet, as `c ? 1.0 : -1.0`. It is computed in each type that it is used as."""

    lets: list[tree.Let]


class Statements:
    def __init__(self, checker: Expressions, in_loop: bool = False) -> None:
        self.checker = checker
        self.body = checker.body
        self.in_loop = in_loop
        self.done: list[tree.Statement | _OpenLet] = []

    def block(self, node: syntax.Block, checker: Expressions | None = None, loop: bool = False) -> tree.Block:
        inner = type(self)((checker or self.checker).inner(), self.in_loop or loop)
        for statement in node.statements:
            with self.body.mistakes:
                inner.statement(statement)
        return tuple([let for done in inner.done for let in (done.lets if isinstance(done, _OpenLet) else [done])])

    def statement(self, node: syntax.Statement) -> None:
        match node:
            case syntax.Declare():
                self.declare(node)
            case syntax.Unpack():
                self.unpack(node)
            case syntax.Assign(target=syntax.Several()):
                self.assign_several(node)
            case syntax.Assign() if probed := self.checker.probed(node.target):
                with probed.being_assigned():
                    value = self.checker.value(node.value)
                if node.symbol not in ("<<", ">>"):
                    probed.assign(value, is_whole=isinstance(node.target, syntax.Name))
            case syntax.Assign():
                self.done.append(self.assign(node))
            case syntax.Evaluate(_, value):
                self.done.append(self.evaluate(value))
            case syntax.Block():
                self.done.extend(self.block(node))
            case syntax.If(span, conditions, nodes):
                blocks = [self.block(block) for block in nodes]
                arms = zip(each(self.checker.condition, conditions), blocks, strict=False)
                self.done.append(tree.If(span, tuple(arms), blocks[-1] if len(blocks) > len(conditions) else ()))
            case syntax.Loop(span, syntax.Range() as head, block):
                inner = self.checker.inner()
                try:
                    range_ = self.checker.range(head, inner.scope)
                finally:
                    body = self.block(block, inner, loop=True)
                self.done.append(tree.For(span, range_, body))
            case syntax.Loop(span, syntax.Expr() as head, block):
                body = self.block(block, loop=True)
                self.done.append(tree.While(span, self.checker.condition(head), body))
            case syntax.Jump():
                self.done.append(self.jump(node))
            case syntax.Buffer(span, name):
                error = mistake("only a program can declare a `buffer`, outside its `over` blocks", span)
                self.checker.scope.declare(name, error)
                raise error
            case syntax.Over(span):
                hint = "use a `for` loop, or add an axis to the domain"
                raise mistake("only a program can have an `over` block, and not inside another", span, hint)

    def declare(self, node: syntax.Declare) -> None:
        scope = self.checker.scope
        if node.keyword == "const":
            scope.define(node.name, lambda: self.checker.constant(node))
        elif node.keyword == "local":
            scope.define(node.name, lambda: self.local(node))
        else:
            scope.define(node.name, lambda: self.variable(node))

    def local(self, node: syntax.Declare) -> tree.Whole:
        if node.type is None or node.value:
            hint = f"write it as `local {node.name.text}: f32[64];`"
            raise mistake("a `local` array has a type, and starts without a value", node.span, hint)
        if self.body.kind != "kernel":
            raise mistake("only a kernel can declare a `local` array", node.span, "pass it as a `readwrite` accessor")
        self.body.use_group("a `local` array", node.span)
        accessor = parameters.memory(self.checker, node.name, "local", node.type)
        self.done.append(tree.Local(node.span, accessor))
        return tree.Whole(node.span, accessor)

    def variable(self, node: syntax.Declare) -> Meaning:
        type_ = self.checker.type(node.type) if node.type else None
        if node.value is None:
            if type_ is None or node.keyword == "let":
                hint = f"write `{node.keyword} {node.name.text} = ...;`, or `var {node.name.text}: f32;` for a zero"
                raise mistake(f"`{node.name.text}` needs a value", node.name.span, hint)
            variable = tree.Variable(node.name.span, node.name.text, type_, mutable=True)
            self.done.append(tree.Let(node.span, variable, None))
            return tree.Name(variable.span, type_, variable)
        effects = len(self.body.effects), self.body.open_calls
        meaning = self.checker.meaning(node.value)
        if isinstance(meaning, tree.View) and not type_ and node.keyword == "let" and access.accessor_of(meaning).dims:
            return self.name_view(meaning, node.name.text, node.name)
        value = self.checker.loaded(meaning, node.value)
        return self.bind(node, conversions.converted(value, type_) if type_ else value, effects)

    def bind(self, node: syntax.Declare, value: Operand, effects: tuple[int, int]) -> Meaning:
        """`effects` has the numbers of effects and of open calls before the value was checked."""
        if node.keyword == "var" and isinstance(value, Untyped):
            inferred = self.body.typing.declare(node.name, value)
            if isinstance(inferred, Probed):
                return inferred.value
            if inferred:
                start = conversions.with_element(value, element_of(inferred))
                value = conversions.spread(start, shape_of_type(inferred))
        if node.keyword == "let":
            if operators.is_constant(value) and (isinstance(value, Untyped) or not shape_of(value)):
                return remembered(value)
            if (
                isinstance(value, Open)
                and (is_float(value) or self.body.typing.is_probe)
                and (len(self.body.effects), self.body.open_calls) == effects
            ):
                return self.open_let(node, value)
        let = _let(node, settle(value))
        self.done.append(let)
        return tree.Name(node.name.span, let.variable.type, let.variable)

    def several(self, node: syntax.Expr, count: int) -> list[Operand]:
        """The values of `(a, b)`, or the results of a call, which is made here."""
        if isinstance(node, syntax.Several):
            values = self.checker.values(node.items)
        elif isinstance(call := self.call_or_value(node), tree.Call) and isinstance(call.type, Results):
            self.done.append(let := tree.Let(node.span, tree.Variable(node.span, "results", call.type), call))
            whole = tree.Name(node.span, call.type, let.variable)
            values = [tree.Field(node.span, type_, whole, name) for name, type_ in call.type.fields]
        else:
            hint = "index it, as in `v[0]`" if shape_of(call) else "several are written `(a, b)`"
            raise mistake(f"expected {count} values, found one: {describe(call)}", node.span, hint)
        if len(values) != count:
            hint = "name one that is not needed `_`" * (len(values) > count and not isinstance(node, syntax.Several))
            raise mistake(f"expected {count} values, found {len(values)}", node.span, hint)
        return values

    def call_or_value(self, node: syntax.Expr) -> Operand:
        """As `value`, but a call may have several results."""
        if not isinstance(node, syntax.Call):
            return self.checker.value(node)
        if isinstance(outcome := calls.call(self.checker, node), tree.Statement):
            raise mistake(f"`{node.callee.span.text}` returns no value", node.span)
        return self.checker.loaded(outcome, node)

    def unpack(self, node: syntax.Unpack) -> None:
        scope, effects = self.checker.scope, (len(self.body.effects), self.body.open_calls)
        named = [name for name in node.names if name.text != "_"]
        try:
            values = self.several(node.value, len(node.names))
        except CompileError as error:
            for name in named:
                scope.declare(name, error.detached())
            raise
        for name, value in zip(node.names, values, strict=True):
            bind = partial(self.bind, syntax.Declare(node.span, node.keyword, name, None, None), value, effects)
            with self.body.mistakes:
                scope.define(name, bind) if name in named else bind()

    def assign_several(self, node: syntax.Assign) -> None:
        """All values are evaluated before any is assigned, so `(a, b) = (b, a);` trades them."""
        assert isinstance(node.target, syntax.Several)
        inner, targets = type(self)(self.checker.inner(), self.in_loop), node.target.items
        inner.done, effects = self.done, (len(self.body.effects), self.body.open_calls)
        values = self.several(node.value, len(targets))
        names = [syntax.Name(value.span, f"value {at}") for at, value in enumerate(values)]  # no source has these
        for name, value in zip(names, values, strict=True):
            held = syntax.Declare(node.span, "let", syntax.Name(name.span, "value"), None, None)
            inner.checker.scope.declare(name, self.bind(held, value, effects))
        for target, name in zip(targets, names, strict=True):
            with self.body.mistakes:
                inner.statement(syntax.Assign(node.span, target, node.symbol, name))

    def open_let(self, node: syntax.Declare, value: Open) -> Open:
        pending = _OpenLet([])
        self.done.append(pending)

        def build(type_: Numeric) -> tree.Expr:
            let = _let(node, settle(value, type_))
            pending.lets.append(let)
            return tree.Name(value.span, let.variable.type, let.variable)

        return Open(value.span, value.shape, value.traits, build)

    def name_view(self, view: tree.View, name: str, node: syntax.Node) -> tree.Whole:
        accessor = access.named(view, name, node.span)
        self.done.append(tree.LetView(node.span, accessor, view))
        return tree.Whole(node.span, accessor)

    def place(self, node: syntax.Expr) -> Meaning:
        """As `meaning`, but a span on the way is given a name, so that `a[r][k]` can be assigned to."""
        if isinstance(node, syntax.Member):
            return self.checker.member(self.place(node.base), node)
        if not isinstance(node, syntax.Index):
            return self.checker.meaning(node)
        base = self.place(node.base)
        if isinstance(base, tree.Slice | tree.Alloc):
            base = self.name_view(base, access.accessor_of(base).name, node.base)
        return self.checker.subscripted(base, node)

    def assign(self, node: syntax.Assign) -> tree.Statement:
        effects = len(self.body.effects)
        try:
            target = self.checker.operand(self.place(node.target), node.target)
            root = access.root_of(target)
            if not isinstance(root, tree.Element) or not root.accessor.reduction:
                access.require_store(target)
                if node.symbol:
                    access.require_load(target)
        except CompileError:
            with self.body.mistakes:
                self.checker.meaning(node.value)
            raise
        assert not isinstance(target, Untyped)
        if isinstance(root, tree.Element):
            if root.accessor.reduction and not node.symbol and self.body.effects[effects:]:
                raise mistake("an index that is written twice cannot have side effects", node.target.span)
            self.body.effects.append(Effect(node.span, f"writes to `{root.accessor.name}`"))
            if root.accessor.reduction:
                return self.contribute(node, target, root.accessor, root.accessor.reduction)
        in_memory = isinstance(root, tree.Element) or access.is_shared(root, self.body)
        value = self.checker.value(node.value)
        if not node.symbol:
            value = conversions.converted(value, target.type)
            is_pure = len(self.body.effects) == effects + isinstance(root, tree.Element)  # but for this store
            reread = _reread(node, target, value) if in_memory and is_pure else None
            return tree.Assign(node.span, target, value, reread=reread)
        op = operators.OPS[node.symbol]
        if op not in ("shl", "shr") and operators.kind_of(element_of(target.type)) != "struct":
            value = _spread(value, target)
        return tree.Assign(
            node.span, target, operators.link(op, target, _fitting(value, target), node.span).operand, op
        )

    def contribute(
        self, node: syntax.Assign, target: tree.Expr, accessor: tree.Accessor, reduction: tree.Reduction
    ) -> tree.Contribute:
        term = None
        if node.symbol:
            is_whole = isinstance(reduction.op, str) or isinstance(target, tree.Element)
            is_own = access.mode_of(accessor) == f"reduce({node.symbol.replace('-', '+')})"
            term = node.value if is_own and is_whole else None
        elif isinstance(node.value, syntax.Call) and len(node.value.arguments) == 2:
            callee, (first, second) = self.checker.meaning(node.value.callee), node.value.arguments
            if _is_reducer(callee, reduction, target) and node.target in (first, second):
                term = second if first == node.target else first
        if term is None:
            raise access.against_mode(f"use `{node.symbol}=` in this way on", accessor, node.span)
        value = _spread(self.checker.value(term), target)
        if node.symbol == "-":
            value = settle(operators.builtin("neg", [value], value.span))
        return tree.Contribute(node.span, target, value)

    def evaluate(self, node: syntax.Expr) -> tree.Statement:
        if not isinstance(node, syntax.Call):
            self.checker.meaning(node)
            hint = "did you mean `=`?" if isinstance(node, syntax.Chain) and node.symbols == ("==",) else ""
            raise mistake("this value is not used", node.span, hint or "a statement is an assignment or a call")
        outcome = calls.call(self.checker, node)
        if isinstance(outcome, tree.View):
            return tree.LetView(node.span, access.accessor_of(outcome), outcome)
        return outcome if isinstance(outcome, tree.Statement) else tree.Discard(node.span, settle(outcome))

    def jump(self, node: syntax.Jump) -> tree.Jump:
        if node.keyword != "return":
            if not self.in_loop:
                raise mistake(f"`{node.keyword}` is not inside a loop", node.span, "`return;` ends a work-item")
            return tree.Jump(node.span, "break" if node.keyword == "break" else "continue")
        result = self.body.result
        if node.value is None:
            if result:
                raise mistake("this function must return a value", node.span)
            return tree.Jump(node.span, "return")
        if isinstance(result, Results):
            return tree.Jump(node.span, "return", self.results(node.value, result))
        if isinstance(node.value, syntax.Several) and self.body.kind == "fn":
            message = f"this function has {'one result' if result else 'no result type'}"
            raise mistake(message, node.value.span, "declare several, as in `-> (f32, i64)`")
        value = self.checker.value(node.value)
        if result is None:
            if self.body.kind != "fn":
                raise mistake(f"a {self.body.kind} returns no value", node.value.span, "store it in a `write` accessor")
            raise mistake("this function has no result type", node.value.span, "declare one, as in `-> f32`")
        return tree.Jump(node.span, "return", conversions.converted(value, result))

    def results(self, node: syntax.Expr, wanted: Results) -> tree.Expr:
        pairs = zip(wanted.fields, self.several(node, len(wanted.fields)), strict=True)
        parts = each(lambda pair: (pair[0][0], conversions.converted(pair[1], pair[0][1])), pairs)
        return aggregates.construct(wanted, parts, node.span)


def _let(node: syntax.Declare, value: tree.Expr) -> tree.Let:
    variable = tree.Variable(node.name.span, node.name.text, value.type, mutable=node.keyword == "var")
    return tree.Let(node.span, variable, value)


def _fitting(value: Operand, target: tree.Expr) -> Operand:
    if shape_of(value) not in ((), shape_of(target)):
        raise mistake(f"expected {target.type}, found {describe(value)}", value.span)
    return value


def _spread(value: Operand, target: tree.Expr) -> tree.Expr:
    """The target's type, or one of its elements."""
    return conversions.with_element(_fitting(value, target), element_of(target.type))


def _reread(node: syntax.Assign, target: tree.Expr, value: tree.Expr) -> int | None:
    """See `tree.Assign`."""
    if not isinstance(node.value, syntax.Call) or len(written := node.value.arguments) != 2:
        return None
    operands: Sequence[tree.Expr | tree.View] = ()
    if isinstance(value, tree.Builtin) and value.name in ("min", "max"):
        operands = value.operands
    elif isinstance(value, tree.Call):
        operands = value.arguments
    if len(operands) != 2 or node.target not in written or not all(isinstance(each, tree.Expr) for each in operands):
        return None
    old = operands[at := written.index(node.target)]
    return (
        at if isinstance(old, tree.Name | tree.Element | tree.Field | tree.Index) and old.type == target.type else None
    )


def _is_reducer(callee: Meaning, reduction: tree.Reduction, target: tree.Expr) -> bool:
    if isinstance(reduction.op, str):
        return callee == BuiltinName(reduction.op)
    return isinstance(target, tree.Element) and isinstance(callee, Callee) and callee.span is reduction.op.span


def can_end(statements: Sequence[syntax.Statement]) -> bool:
    """Whether control may reach the end of a block."""
    return all(map(_can_pass, statements))


def _can_pass(statement: syntax.Statement) -> bool:
    match statement:
        case syntax.Block(_, statements):
            return can_end(statements)
        case syntax.If(_, conditions, blocks):
            return len(blocks) == len(conditions) or any(map(_can_pass, blocks))
        case syntax.Loop(_, syntax.Literal(_, True), body):
            return _breaks(body)
    return not isinstance(statement, syntax.Jump)


def _breaks(statement: syntax.Statement) -> bool:
    match statement:
        case syntax.Block(_, parts) | syntax.If(_, _, parts):
            return any(map(_breaks, parts))
    return isinstance(statement, syntax.Jump) and statement.keyword == "break"
