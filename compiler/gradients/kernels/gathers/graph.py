"""A stage as a dataflow graph: pure expressions over index variables, in which equal values are one node.

Beside the IR's operations there are these:

| Node | Is |
|---|---|
| `load(indices...)` | A scalar of a buffer, with a border or none on each axis |
| `branch(c, a, b)` | A `select` that evaluates only the side that it takes |
| `fold(begin, end, term)` | A fold over one variable. A filter is a `branch` to the identity. |
| `bound(x)` | `x >= 0`, where that is the end of a range, and so must not become a filter |
| `early(x)` | `x`, which is safe to evaluate as soon as its variables are defined |
| `gated(x)` | `x`, as a factor whose zero makes the product zero, even beside an infinity or a NaN |
| `update(load, x)` | Adds `x` to that element. It is all that has an effect. |
| `unknown()` | What the graph cannot express. It does no harm unless something needs it. |

Each variable has a box: fixed bounds around its values. Variables are reused, so that equal folds are equal nodes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.model import is_formula
from krn.compiler.gradients.kernels.slopes import LINEARISED
from krn.compiler.linear import Linear
from krn.compiler.traverse import has_more_nodes, subexpressions
from krn.dsl import arithmetic
from krn.dsl.types import BOOL, I64, Border, Scalar

Form: TypeAlias = Linear[ir.Expr]
Box: TypeAlias = tuple[ir.Expr | None, ir.Expr | None]  # a begin and an end; None where only data tells
Rules: TypeAlias = tuple[Border | None, ...]
EACH = "each"  # the operator of a fold that only has effects
_MAX_NODES, _MAX_WORK, _MAX_FORMULA = 40_000, 600_000, 200
_NOTHING: frozenset[Index] = frozenset()


class UnsuitedError(Exception):
    """The stage needs the general adjoint."""


@dataclass(frozen=True, eq=False, repr=False)
class Node(ir.Op):
    data: Any  # a load's `Source`, or a fold's operator and variable
    number: int  # above those of its operands
    free: frozenset[Index]
    has_load: bool
    has_fold: bool

    __eq__, __hash__, __repr__ = object.__eq__, object.__hash__, object.__repr__


class Source(NamedTuple):
    memory: ir.Memory  # without borders
    rules: Rules  # for each axis
    path: tuple[str | None, ...]  # None stands for an index, after those of the axes


def free(*exprs: ir.Expr) -> frozenset[Index]:
    own = (e.free if isinstance(e, Node) else {e} if isinstance(e, Index) else _NOTHING for e in exprs)
    return _NOTHING.union(*own)


def is_a(expr: ir.Expr, name: str) -> bool:
    return isinstance(expr, Node) and expr.name == name


def is_pure(expr: ir.Expr) -> bool:
    return not isinstance(expr, Node) or not (expr.has_load or expr.has_fold)


def has_fold(expr: ir.Expr) -> bool:
    return isinstance(expr, Node) and expr.has_fold


def operands_of(node: Node) -> tuple[ir.Expr, ...]:
    """The place of an `update` is not loaded."""
    place = node.args[0] if node.name == "update" else None
    return (*place.args, node.args[1]) if isinstance(place, Node) else node.args


def nodes_in(roots: Iterable[ir.Expr], enters: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """Each once, after its operands."""
    found, pending = set[Node](), list(roots)
    while pending:
        if isinstance(node := pending.pop(), Node) and node not in found:
            found.add(node)
            pending += node.args if enters(node) else ()
    return sorted(found, key=lambda node: node.number)


def identity(op: str, type_: Scalar) -> ir.Const:
    return build.const(float("nan") if op.startswith("arg") else arithmetic.identity(op, type_), type_)


@dataclass(frozen=True, eq=False)
class Index(ir.Var):
    """A variable that a node can be free in."""

    box: Box = (None, None)

    @property
    def is_boxed(self) -> bool:
        return None not in self.box

    @property
    def edges(self) -> tuple[ir.Expr, ir.Expr]:
        """Raises `UnsuitedError` unless it is boxed."""
        begin, end = self.box
        if begin is None or end is None:
            raise UnsuitedError
        return begin, end


class Graph:
    def __init__(self, scalars: Collection[ir.Var], sizes: Collection[ir.Var]) -> None:
        self.scalars, self.sizes = set(scalars), set(sizes)
        self.valid: dict[Node, ir.Expr] = {}  # for some loads: where the kernel itself makes them
        self._nodes: dict[Hashable, Node] = {}
        self._forms: dict[ir.Expr, Form] = {}
        self._variables: dict[Hashable, Index] = {}
        self._ranks: dict[ir.Expr, int] = {}
        self._fixed: dict[ir.Expr, bool] = {}
        self._substituted: dict[Hashable, ir.Expr] = {}
        self._numbers, self._work = count(), 0

    def spend(self, visits: int = 1) -> None:
        """For walks that follow each path through the branches. Raises `UnsuitedError` if there are too many."""
        self._work += visits
        if self._work > _MAX_WORK:
            raise UnsuitedError

    # Making nodes

    def make(self, name: str, args: Sequence[ir.Expr], type_: Scalar, data: Hashable = None) -> Node:
        """As it is given."""
        if (node := self._nodes.get(key := (name, *args, type_, data))) is None:
            if len(self._nodes) > _MAX_NODES:
                raise UnsuitedError
            own = [arg for arg in args if isinstance(arg, Node)]
            used = free(*args[:2]) | (free(args[2]) - {data[1]}) if name == "fold" else free(*args)  # type: ignore[index]
            has_load = name in ("load", "unknown") or any(arg.has_load for arg in own)
            has_fold = name == "fold" or any(arg.has_fold for arg in own)
            node = self._nodes[key] = Node(
                name, tuple(args), type_, data, next(self._numbers), used, has_load, has_fold
            )
        return node

    def node(self, expr: ir.Expr) -> ir.Expr:
        """For operations on nodes, as `build` makes them."""
        if not isinstance(expr, ir.Op) or isinstance(expr, Node):
            return expr
        name, args = expr.name, [self.node(arg) for arg in expr.args]
        if expr.type == I64 and name in ("add", "sub", "neg", "mul"):
            return self.of_form(self._form(name, args))
        compares = name in arithmetic.COMPARISONS and args[0].type == I64
        if compares and not (gap := self.gap(*args)).terms and self._is_near(args[0]):
            return build.op(name, gap.constant, 0)
        return self.make(name, args, expr.type)

    def op(self, name: str, *args: ir.Expr | int | float, type_: Scalar | None = None) -> ir.Expr:
        return self.node(build.op(name, *args, type_=type_))

    def branch(self, condition: ir.Expr, then: ir.Expr, otherwise: ir.Expr) -> ir.Expr:
        if isinstance(condition, ir.Const) or then == otherwise:
            return otherwise if condition == ir.FALSE else then
        if then.type == BOOL and isinstance(then, ir.Const) and isinstance(otherwise, ir.Const):
            return condition if then.value else self.op("not", condition)
        if isinstance(condition, Node) and condition.name == "ne" and condition.args == (then, otherwise):
            return then
        if isinstance(condition, Node) and condition.name == "not":
            return self.branch(condition.args[0], otherwise, then)
        return self.make("branch", (condition, then, otherwise), then.type)

    def when(self, guards: Sequence[ir.Expr], value: ir.Expr, otherwise: ir.Expr | None = None) -> ir.Expr:
        """Tests them in order. Adjacent ones that load nothing are one test."""
        merged = list[ir.Expr]()
        for guard in guards:
            joins = merged and is_pure(guard) and is_pure(merged[-1])
            merged.append(self.op("and", merged.pop(), guard) if joins else guard)
        for guard in reversed(merged):
            value = self.branch(guard, value, build.const(0, value.type) if otherwise is None else otherwise)
        return value

    def bound(self, form: Form) -> ir.Expr:
        return self.make("bound", (self.of_form(form),), BOOL) if form.terms else build.op("ge", form.constant, 0)

    def fold(self, op: str, var: Index, begin: ir.Expr, end: ir.Expr, term: ir.Expr) -> ir.Expr:
        if op in ("add", "mul", "min", "max") and term == identity(op, term.type):
            return term
        return self.make("fold", (begin, end, term), I64 if op.startswith("arg") else term.type, (op, var))

    def usual_fold(self, op: str, var: Index, begin: ir.Expr, end: ir.Expr, term: ir.Expr) -> ir.Expr:
        """With the first variable that will do, wherever it stands."""
        own = self.variable(var.name, var.box, free(begin, end) | (free(term) - {var}))
        return self.fold(op, own, begin, end, self.substitute(term, {var: own}))

    def load(self, source: Source, indices: Sequence[ir.Expr], type_: Scalar) -> ir.Expr:
        """An index that wraps or clamps by itself gets that border instead."""
        indices, rules = list(indices), list(source.rules)
        for axis, extent in enumerate(source.memory.extents if source.memory.space == ir.Space.BUFFER else ()):
            rules[axis], indices[axis] = self._bordered(rules[axis], indices[axis], self.form(self.node(extent)))
        return self.make("load", indices, type_, source._replace(rules=tuple(rules)))

    def _bordered(self, rule: Border | None, index: ir.Expr, extent: Form) -> tuple[Border | None, ir.Expr]:
        def is_remainder(term: ir.Expr) -> bool:
            return isinstance(term, Node) and term.name == "mod" and self.form(term.args[1]) == extent

        if rule == "wrap" or (rule is None and is_remainder(index)):
            form = self.form(index)
            for term, factor in form.terms.items():
                if isinstance(term, Node) and is_remainder(term) and self._is_near(term.args[0]):
                    form = form.without(term) + self.form(term.args[0]) * factor
            if rule is None and form == self.form(index):
                return None, index
            turns = (
                form - extent * number for number in ((0, 1, -1, 2) if extent.terms and self._is_near(index) else (0,))
            )
            return "wrap", self.of_form(min(turns, key=lambda own: len(own.terms)))
        while rule in (None, "clamp") and isinstance(index, Node) and index.name in ("min", "max"):
            edge = extent - 1 if index.name == "min" else Form({})
            if not (others := [arg for arg in index.args if self.form(arg) != edge]) or len(others) > 1:
                break
            rule, index = "clamp", others[0]
        return rule, index

    def _is_near(self, index: ir.Expr) -> bool:
        """Whether it is far from the ends of an i64."""
        terms = self.form(index).terms
        return all(
            isinstance(own, Index) or own in self.sizes or is_a(own, "mod") or self.is_fixed(own) for own in terms
        )

    def unknown(self, type_: Scalar, variables: Iterable[ir.Var], is_varied: bool) -> Node:
        return self.make("unknown", tuple(variables), type_, (next(self._numbers), is_varied))

    # Variables

    def variable(self, name: str, box: Box, taken: Collection[ir.Var], kind: str = "") -> Index:
        """The first of its box that is not taken."""
        for number in count():
            if (own := self._variables.setdefault((box, kind, number), Index(name, I64, box=box))) not in taken:
                return own
        raise AssertionError

    def in_order(self, node: Node) -> tuple[Index, ...]:
        """Its variables, as they were made: the domain's first."""
        return tuple(var for var in self._variables.values() if var in node.free)

    def is_fixed(self, expr: ir.Expr) -> bool:
        """Whether the host can evaluate it."""
        if expr not in self._fixed:
            is_plain = is_pure(expr) and not free(expr) and not has_more_nodes(expr, _MAX_FORMULA)
            self._fixed[expr] = is_plain and is_formula(expr, self.scalars)
        return self._fixed[expr]

    def trust(self, expr: ir.Expr) -> ir.Expr:
        """For a dimension or a bound, which the host evaluates anyway."""
        own = self.node(expr)
        self._fixed |= {node: True for node in subexpressions(own) if not free(node)}
        return own

    # Linear forms of i64s

    def form(self, expr: ir.Expr) -> Form:
        if isinstance(expr, ir.Const):
            return Form({}, int(expr.value))
        return self._forms.get(expr) or Form({expr: 1})

    def gap(self, a: ir.Expr, b: ir.Expr) -> Form:
        return self.form(a) - self.form(b)

    def _form(self, name: str, args: Sequence[ir.Expr]) -> Form:
        a, b = self.form(args[0]), self.form(args[-1])
        if name != "mul":
            return a + b if name == "add" else a - b if name == "sub" else a * -1
        if a.terms and b.terms:
            return Form({self.make(name, sorted(args, key=self.rank), I64): 1})
        return a * b.constant if a.terms else b * a.constant

    def rank(self, term: ir.Expr) -> int:
        """An order that is the same in every run. Variables come before sizes."""
        return self._ranks.setdefault(term, len(self._ranks)) + (0 if free(term) else _MAX_NODES)

    def of_form(self, form: Form) -> ir.Expr:
        result: ir.Expr | None = None
        so_far = Form({})
        for term, factor in sorted(form.terms.items(), key=lambda item: (item[1] < 0, self.rank(item[0]))):
            scaled = term
            if abs(factor) != 1:
                self._forms[scaled := self.make("mul", (term, build.const(abs(factor))), I64)] = Form(
                    {term: abs(factor)}
                )
            if result is None:
                result = scaled if factor > 0 else self.make("neg", (scaled,), I64)
            else:
                result = self.make("add" if factor > 0 else "sub", (result, scaled), I64)
            self._forms[result] = so_far = so_far + Form({term: factor})
        if result is None or not form.constant:
            return build.const(form.constant) if result is None else result
        result = self.make("add" if form.constant > 0 else "sub", (result, build.const(abs(form.constant))), I64)
        self._forms[result] = form
        return result

    # Rewriting

    def rebuilt(self, node: Node, args: Sequence[ir.Expr], var: Index | None = None) -> ir.Expr:
        """With other operands, and for a fold perhaps another variable."""
        if var is None and all(new is old for new, old in zip(args, node.args, strict=True)):
            return node
        match node.name:
            case "load":
                return self.load(node.data, args, node.type)
            case "fold":
                return self.fold(node.data[0], var or node.data[1], *args)
            case "branch":
                return self.branch(*args)
            case "bound":
                return self.bound(self.form(args[0]))
            case "early" | "gated" | "unknown" | "update":
                return self.make(node.name, args, node.type, node.data)
        return self.op(node.name, *args, type_=node.type)

    def substitute(self, expr: ir.Expr, values: Mapping[Index, ir.Expr]) -> ir.Expr:
        if not isinstance(expr, Node):
            return values.get(expr, expr) if isinstance(expr, Index) else expr
        if not (own := {var: value for var, value in values.items() if var in expr.free and value is not var}):
            return expr
        if (key := (expr, *own.items())) not in self._substituted:
            args, var = [self.substitute(arg, own) for arg in expr.args[: 2 if expr.name == "fold" else None]], None
            if expr.name == "fold":
                old = expr.data[1]
                var = self.variable(old.name, old.box, (expr.free - {*own}) | free(*own.values()))
                args.append(self.substitute(expr.args[2], {**own, old: var}))
            if expr.name in ("mul", "fma") and args[0] is args[1]:
                args[:2] = [self._up_to_its_sign(args[0])] * 2
            self._substituted[key] = self.rebuilt(expr, args, var)
        return self._substituted[key]

    def _up_to_its_sign(self, value: ir.Expr) -> ir.Expr:
        """So that both ends of a pair share the square of their distance."""
        if isinstance(value, Node) and value.name == "sub" and value.type.is_float:
            return self.make("sub", sorted(value.args, key=self.rank), value.type)
        return value

    def rewriter(self, change: Callable[[Node], ir.Expr | None]) -> Callable[[ir.Expr], ir.Expr]:
        """From the top down: a node for which `change` gives None is rebuilt from its operands."""
        done: dict[Node, ir.Expr] = {}

        def rewritten(expr: ir.Expr) -> ir.Expr:
            if not isinstance(expr, Node):
                return expr
            if expr not in done:
                done[expr] = change(expr) or self.rebuilt(expr, [rewritten(arg) for arg in expr.args])
            return done[expr]

        return rewritten

    def plain(self) -> Callable[[ir.Expr], ir.Expr]:
        """Drops `linearised`."""
        rewritten = self.rewriter(lambda node: rewritten(node.args[0]) if node.name == LINEARISED else None)
        return rewritten


def conjuncts(condition: ir.Expr) -> Iterator[ir.Expr]:
    """In the order in which they may be tested."""
    if isinstance(condition, Node) and (
        condition.name == "and" or (condition.name == "branch" and condition.args[2] == ir.FALSE)
    ):
        for arg in condition.args[:2]:
            yield from conjuncts(arg)
    elif condition != ir.TRUE:
        yield condition


def as_tree(expr: ir.Expr) -> ir.Expr:
    """A node without loads, as ordinary IR."""
    return ir.Op(expr.name, tuple(map(as_tree, expr.args)), expr.type) if isinstance(expr, ir.Op) else expr
