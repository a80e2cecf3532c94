"""Reverse mode on the graph. A node's cotangent depends on no more variables than the node does.

So where a value is used for all `j`, its cotangent is a sum over `j`, and the fold that made it is differentiated once:

    y[i, j] = x[i, j] / s(i)     d_s(i) = sum(-d_y[i, j] * y[i, j] / s(i) for j)

A value without variables is the exception. Its terms go on unsummed, so that a `reduce` can add them up.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from typing import NamedTuple, TypeAlias

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.gathers.building import Builder, Context
from krn.compiler.gradients.kernels.gathers.facts import Facts, in_range
from krn.compiler.gradients.kernels.gathers.graph import (
    Graph,
    Index,
    Node,
    UnsuitedError,
    free,
    is_a,
    is_pure,
    nodes_in,
)
from krn.compiler.gradients.kernels.gathers.sums import can_sum, factors_of, safe, summed
from krn.compiler.gradients.kernels.slopes import LINEARISED, Derivative, Slope, flowing, plus, slope
from krn.dsl.types import Scalar

_Guarded: TypeAlias = list[tuple[list[ir.Expr], Derivative]]


@dataclass(frozen=True)
class Term:
    """A share of a cotangent: the sum of `value` over its context."""

    context: Context
    value: ir.Expr
    is_gated: bool = False
    is_saturated: bool = False  # only an overflow gated it. That drops nothing, so a product needs no repair.


class Site(NamedTuple):
    target: Node | ir.Var  # a load, or one of the kernel's scalars
    term: Term


class Pullback:
    def __init__(self, graph: Graph, builder: Builder, seeds: Sequence[tuple[ir.Expr, Term]]) -> None:
        """Raises `UnsuitedError`."""
        self.graph, self.is_varied, self.plain = graph, builder.is_varied, graph.plain()
        self.shared = list[ir.Expr]()  # the cotangents of products, which all their terms use
        self._factors = set[object]()  # of the products' terms
        self._rounded: dict[ir.Expr, ir.Expr] = {}
        self._recalled: dict[ir.Expr, list[ir.Expr]] = {}  # the values that stand for a node
        self._terms: dict[ir.Expr, list[Term]] = {}
        self._pending = list[tuple[int, Node]]()
        self._sites = list[Site]()
        for value, term in seeds:
            self._add(value, replace(term, context=self._under(Context(term.context.variables), *term.context.guards)))
        while self._pending:
            _, node = heappop(self._pending)
            for term in self._gathered(node, self._terms.pop(node)):
                self._pass(node, term)
        for scalar, terms in self._terms.items():
            assert isinstance(scalar, ir.Var)
            self._sites += [Site(scalar, own) for own in self._merged(terms)]
        self.sites = self._with_rounding()

    def _under(self, context: Context, *conditions: ir.Expr) -> Context:
        return context.under(*map(self.plain, conditions))

    def _add(self, node: ir.Expr, term: Term) -> None:
        if self.is_varied(node) and ir.FALSE not in term.context.guards:
            if isinstance(node, Node) and node not in self._terms:
                heappush(self._pending, (-node.number, node))
            self._terms.setdefault(node, []).append(term)

    def _gathered(self, node: Node, terms: list[Term]) -> list[Term]:
        """As few terms as possible, each over the node's own variables."""
        terms = self._merged(terms)
        if node.free or node.name == "fold":
            terms = self._merged([self._summed(node, own) for own in terms])
        return terms

    def _summed(self, node: Node, term: Term) -> Term:
        graph, (variables, guards) = self.graph, (term.context.variables, term.context.guards)
        others = [var for var in variables if var not in node.free]
        while others and not self._can_drop(others, term.context):
            others = others[1:]
        if not others:
            return term
        outside, total = summed(graph, others, guards, term.value)
        context = Context(tuple(var for var in variables if var not in others), tuple(outside))
        # Where the sum has no terms, the kernel may never have computed the node. It must then not fault, nor give NaN.
        is_filtered = any(own not in outside and not is_a(own, "bound") for own in guards)
        facts = Facts(graph, variables=context.variables).given(*outside)
        may_be_empty = len(outside) < len(guards) or not all(
            var.is_boxed and facts.hold(graph.op("lt", *var.edges)) for var in others
        )
        value = self.plain(node)
        if may_be_empty and ((is_filtered and self._is_a_product(node)) or safe(graph, value, facts) is not value):
            context = context.under(graph.op("ne", total, 0))
        return Term(context, total, term.is_gated or len(outside) < len(guards))

    def _can_drop(self, others: list[Index], context: Context) -> bool:
        """A variable that stays must keep the bounds that data gives it."""
        unbounded = {var for var in context.variables if var not in others and not var.is_boxed}
        ties = (free(own) for own in context.guards if is_a(own, "bound"))
        return can_sum(self.graph, others, context.guards) and not any(
            own & unbounded and own & {*others} for own in ties
        )

    def _merged(self, terms: list[Term]) -> list[Term]:
        """Those with the same ranges become one."""
        groups: dict[object, list[Term]] = {}
        for term in terms:
            bounds = frozenset(own for own in term.context.guards if is_a(own, "bound"))
            is_ordered = all(map(is_pure, bounds))  # else a guard before one may protect it
            groups.setdefault(
                (frozenset(term.context.variables), bounds if is_ordered else term.context.guards), []
            ).append(term)
        return [self._one(own) for own in groups.values()]

    def _one(self, terms: list[Term]) -> Term:
        first, common = terms[0].context, list[ir.Expr]()
        rests = [list(own.context.guards) for own in terms]
        for guard in first.guards:
            if all(guard in rest if is_pure(guard) else rest[:1] == [guard] for rest in rests):
                common.append(guard)
                rests = [[own for own in rest if own is not guard] for rest in rests]
        reach, total = self._combined(
            [(rest, Derivative(own.value, own.is_gated)) for rest, own in zip(rests, terms, strict=True)]
        )
        is_saturated = all(own.is_saturated for own in terms) and not any(rests)
        return Term(Context(first.variables, tuple(common)).under(reach), total.value, total.is_gated, is_saturated)

    def _combined(self, terms: _Guarded) -> tuple[ir.Expr, Derivative]:
        """Where any of them counts, and their sum. A guard and its opposite share a branch."""
        graph, groups = self.graph, dict[ir.Expr, tuple[_Guarded, _Guarded]]()
        reach, total = list[ir.Expr](), None
        for guards, own in terms:
            if not guards:
                reach, total = [ir.TRUE], self._plus(total, own)
                continue
            is_opposite = guards[0] not in groups and graph.op("not", guards[0]) in groups
            key = graph.op("not", guards[0]) if is_opposite else guards[0]
            groups.setdefault(key, ([], []))[is_opposite].append((guards[1:], own))
        for guard, sides in groups.items():
            zero = ir.FALSE, Derivative(build.const(0, terms[0][1].value.type), is_gated=True)
            (a, then), (b, otherwise) = (self._combined(own) if own else zero for own in sides)
            reach.append(graph.branch(guard, a, b))
            total = self._plus(
                total,
                Derivative(graph.branch(guard, then.value, otherwise.value), then.is_gated and otherwise.is_gated),
            )
        assert total
        return graph.node(build.any_of(reach)), total

    def _plus(self, first: Derivative | None, second: Derivative) -> Derivative:
        total = plus(first, second)
        return total._replace(value=self.graph.node(total.value))

    def _pass(self, node: Node, term: Term) -> None:
        graph = self.graph
        match node.name:
            case "load":
                self._sites.append(Site(node, term))
            case "branch":
                condition = self.plain(node.args[0])
                for arm, holds in zip(node.args[1:], (condition, graph.op("not", condition)), strict=True):
                    self._add(arm, replace(term, context=term.context.under(holds)))
            case "fold" if node.data[0] == "add" and node.data[1] not in term.context.variables:
                term, var = self._into_product(node, term) if self._is_a_product(node) else term, node.data[1]
                begin, end = map(self.plain, node.args[:2])
                if var in free(begin, end):
                    raise UnsuitedError
                self._add(node.args[2], replace(term, context=term.context.over(var, in_range(graph, var, begin, end))))
            case "fold" | "unknown":
                raise UnsuitedError
            case _:
                if node.name == LINEARISED:
                    self._recalled.setdefault(node.args[-1], []).append(self.plain(node))
                is_square = node.name in ("mul", "fma") and node.args[0] is node.args[1]
                for at in (at for at in flowing(node) if self.is_varied(node.args[at]) and not (is_square and at == 1)):
                    given = Derivative(
                        graph.op("add", term.value, term.value) if is_square and not at else term.value, term.is_gated
                    )
                    if term.is_gated and node.name == "mul" and node.args in self._factors:
                        value = graph.op("cast", given.value, type_=node.type)
                        given = Derivative(graph.make("gated", (value,), node.type))
                    own = (found := self._slope(node, at, term)).of(given, node.args[at].type, graph.node)
                    is_overflow = node.name == "select" and self.plain(node.args[1]) is self.plain(node.args[2])
                    is_saturated = term.is_saturated or (is_overflow and not term.is_gated)
                    flags = own.is_gated or term.is_gated, is_saturated and (is_overflow or found.when == ir.TRUE)
                    self._add(node.args[at], Term(term.context, graph.node(own.value), *flags))

    def _slope(self, node: Node, at: int, term: Term) -> Slope:
        """A divisor that many terms share is inverted once."""
        graph, args, result = self.graph, tuple(map(self.plain, node.args)), self.plain(node)

        def is_shared(divisor: ir.Expr) -> bool:
            return free(divisor) < {*term.context.variables}

        def inverted(own: ir.Expr) -> ir.Expr:
            if isinstance(own, Node) and own.name == "div" and is_shared(own.args[1]):
                return graph.op("mul", own.args[0], graph.op("div", 1, own.args[1]))
            return own

        if node.name in ("mul", "fma", "div"):
            args, result = (args if node.name == "div" else tuple(map(inverted, args))), inverted(result)
        found = slope(ir.Op(node.name, args, node.type), at, result, graph.node)
        if found.divisor is None or not is_shared(divisor := graph.node(found.divisor)):
            return found
        inverse = graph.op("div", 1, divisor)
        return replace(
            found, factor=inverse if found.factor is None else build.mul(found.factor, inverse), divisor=None
        )

    def _is_a_product(self, node: Node) -> bool:
        return node.name == "fold" and factors_of(node.args[2]) is not None

    def _into_product(self, fold: Node, term: Term) -> Term:
        """Its cotangent must be a plain factor. A test of its result, as in a ReLU, becomes a zero in that.

        Beside halves it is rounded to their type, since matrix units take nothing else.
        """
        graph, guards, value = self.graph, term.context.guards, self.plain(fold)
        results = {value, *self._recalled.get(fold, ())}
        first = next((at for at, own in enumerate(guards) if not results.isdisjoint(nodes_in([own]))), len(guards))
        facts = Facts(graph, variables=term.context.variables).given(*guards[:first])
        is_reach = any(isinstance(own, Node) and own.args[:1] == (term.value,) for own in guards)
        if (
            is_reach
            or any(is_a(own, "bound") for own in guards[first:])
            or (guards[first:] and safe(graph, value, facts) is not value)
        ):
            first = len(guards)
        cotangent = whole = graph.when(guards[first:], term.value)
        self._factors.add(factors := factors_of(fold.args[2]) or ())
        if half := _half_of(factors):
            cotangent = graph.op("cast", graph.op("cast", whole, type_=half), type_=whole.type)
            self._rounded |= {whole: cotangent} if cotangent is not whole else {}
        self.shared.append(cotangent)
        is_dropped = (term.is_gated and not term.is_saturated) or first < len(guards)
        return Term(Context(term.context.variables, guards[:first]), cotangent, is_dropped)

    def _with_rounding(self) -> list[Site]:
        """A bias takes the rounded cotangent too, so that only one is stored."""
        kept = set(self._rounded.values())
        rewritten = self.graph.rewriter(lambda node: node if node in kept else self._rounded.get(node))
        self.shared, sites = list(map(rewritten, self.shared)), []
        for target, term in self._sites:
            context = Context(term.context.variables, tuple(map(rewritten, term.context.guards)))
            own = self.plain(target)
            assert isinstance(own, Node | ir.Var)
            sites.append(Site(own, Term(context, rewritten(term.value))))
        return sites


def _half_of(factors: Sequence[ir.Expr]) -> Scalar | None:
    """The one type of half that both were widened from, bar 8-bit integers."""
    types = {own.args[0].type if isinstance(own, Node) and own.name == "cast" else own.type for own in factors}
    wide = [own for own in types if own.bits > 8]
    return wide[0] if len(wide) == 1 and wide[0].is_half else None
