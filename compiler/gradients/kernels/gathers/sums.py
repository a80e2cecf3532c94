"""Sums under guards, and values that are safe to evaluate where the kernel would not have."""

from __future__ import annotations

from collections.abc import Sequence

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.gathers.facts import Facts, chosen
from krn.compiler.gradients.kernels.gathers.graph import Graph, Index, Node, UnsuitedError, free, is_a, is_pure


def factors_of(term: ir.Expr) -> tuple[ir.Expr, ir.Expr] | None:
    """Those of a fold's term, if each has a variable that the other lacks, as in a product of matrices."""
    while isinstance(term, Node) and term.name in ("branch", "fold", "neg"):
        arms = [own for own in term.args[term.name != "neg" :] if not isinstance(own, ir.Const)]
        if not arms:
            return None
        term = arms[-1]
    if isinstance(term, Node) and term.name == "mul":
        a, b = term.args
        return (a, b) if free(a) - free(b) and free(b) - free(a) else None
    return None


def can_bound(graph: Graph, guard: ir.Expr, var: Index) -> bool:
    """Whether a `bound` can be solved for the variable."""
    if not isinstance(guard, Node) or guard.name != "bound":
        return False
    form = graph.form(guard.args[0])
    return var in form.terms and var not in free(*form.without(var).terms)


def can_sum(graph: Graph, variables: Sequence[Index], guards: Sequence[ir.Expr]) -> bool:
    """Whether a sum over them would visit only its terms: each `bound` becomes one of the last of them that it has."""
    for guard in (own for own in guards if is_a(own, "bound")):
        if (used := [var for var in variables if var in free(guard)]) and not can_bound(graph, guard, used[-1]):
            return False
    return all(
        edge is not None or any(_side(graph, own, var, variables) == side for own in guards)
        for var in variables
        for side, edge in enumerate(var.box)
    )


def _side(graph: Graph, guard: ir.Expr, var: Index, variables: Sequence[Index]) -> int | None:
    """0 if it gives the variable a begin, and 1 if an end."""
    if not can_bound(graph, guard, var) or not free(guard).isdisjoint(variables[variables.index(var) + 1 :]):
        return None
    assert isinstance(guard, Node)
    return int(graph.form(guard.args[0]).terms[var] < 0)


def loop_bounds(graph: Graph, var: Index, guards: Sequence[ir.Expr]) -> tuple[ir.Expr, ir.Expr]:
    """From its box, and from `bound`s that can be solved for it."""
    sides: tuple[list[ir.Expr], list[ir.Expr]] = [], []
    for guard in guards:
        assert isinstance(guard, Node)
        form = graph.form(guard.args[0])
        factor, rest = form.terms[var], form.without(var)
        if factor > 0:
            sides[0].append(graph.op("div", graph.of_form(rest * -1 + (factor - 1)), factor))
        else:
            sides[1].append(graph.op("add", graph.op("div", graph.of_form(rest), -factor), 1))
    for own, edge in zip(sides, var.box, strict=True):
        own += [edge] if edge is not None else []
    if not all(sides):
        raise UnsuitedError
    return chosen(Facts(graph), "max", sides[0]), chosen(Facts(graph), "min", sides[1])


def levels(
    graph: Graph, variables: Sequence[Index], guards: Sequence[ir.Expr]
) -> list[tuple[list[ir.Expr], list[ir.Expr]]]:
    """The bounds and the tests outside all loops over the variables, and then those of each loop.

    A test of positions alone stays innermost, so that the loops remain one nest. One that loads keeps its place in the
    order.
    """
    found, floor = [(list[ir.Expr](), list[ir.Expr]()) for _ in range(len(variables) + 1)], 0
    tested = 0  # the deepest level with a test so far
    for at, guard in enumerate(guards):
        level = max((number + 1 for number, var in enumerate(variables) if var in free(guard)), default=0)
        if level and can_bound(graph, guard, variables[level - 1]) and (is_pure(guard) or level > tested):
            found[level][0].append(guard)
            floor = max(floor, level)
            continue
        if not is_pure(guard):
            level = max(level, floor)
            guard = (
                guard
                if level == len(variables)
                else safe(graph, guard, Facts(graph).given(*(own for _, tests in found[: level + 1] for own in tests)))
            )
        elif level and all(map(is_pure, guards[at:])):
            level = len(variables)
        found[level][1].append(guard)
        floor, tested = max(floor, level), max(tested, level)
    return found


def summed(
    graph: Graph, variables: Sequence[Index], guards: Sequence[ir.Expr], value: ir.Expr
) -> tuple[list[ir.Expr], ir.Expr]:
    """The guards that stay outside, and the sum."""
    (_, outside), *loops = levels(graph, variables, guards)
    for var, (bounds, tests) in zip(reversed(variables), reversed(loops), strict=True):
        value = graph.fold("add", var, *loop_bounds(graph, var, bounds), _filtered(graph, tests, value))
    return outside, value


def _filtered(graph: Graph, tests: Sequence[ir.Expr], value: ir.Expr) -> ir.Expr:
    """Tests of positions go inside a product, which must stay one nest."""
    if tests and isinstance(value, Node) and value.name == "fold" and all(map(is_pure, (*tests, *value.args[:2]))):
        (op, var), (begin, end, term) = value.data, value.args
        if op == "add" and factors_of(term) and var not in free(*tests):
            return graph.fold(op, var, begin, end, _filtered(graph, tests, term))
    return graph.when(tests, value)


def with_zeros(graph: Graph, tests: Sequence[ir.Expr], term: ir.Expr, facts: Facts) -> ir.Expr | None:
    """A product's term that is zero where the tests fail, because one factor is then loaded past its edge.

    That leaves the product plain, as `border zero` does in a convolution.
    """
    if not isinstance(term, Node):
        return None
    if (
        term.name == "load"
        and term.data.memory.space == ir.Space.BUFFER
        and not any(term.data.rules)
        and not term.data.path
    ):
        is_zero = all(map(facts.given(*demands(graph, term)).hold, tests))
        return (
            graph.load(term.data._replace(rules=("zero",) * len(term.args)), term.args, term.type) if is_zero else None
        )
    is_sum = (
        term.name == "fold"
        and term.data[0] == "add"
        and term.data[1] not in free(*tests)
        and all(map(is_pure, term.args[:2]))
    )
    for at in (2,) if is_sum else range(len(term.args)) if term.name in ("mul", "neg", "cast", "gated") else ():
        others = term.args[:at] + term.args[at + 1 :]
        is_plain = all(_is_data(own) and safe(graph, own, facts) is own for own in others)
        if (is_sum or is_plain) and (new := with_zeros(graph, tests, term.args[at], facts)):
            return graph.rebuilt(term, (*term.args[:at], new, *term.args[at + 1 :]))
    return None


def _is_data(value: ir.Expr) -> bool:
    """Whether it is finite if the arguments are."""
    if isinstance(value, Node) and value.name in ("cast", "neg", "gated"):
        return _is_data(value.args[0])
    return not isinstance(value, Node) or value.name == "load"


def safe(graph: Graph, expr: ir.Expr, facts: Facts) -> ir.Expr:
    """With a test around each load that may lie outside its array. The variables must be in their boxes."""
    return _Guarding(graph).of(expr, facts.given(variables=sorted(free(expr), key=graph.rank)))


class _Guarding:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.done = graph, dict[object, ir.Expr]()

    def of(self, node: ir.Expr, facts: Facts) -> ir.Expr:
        if not isinstance(node, Node) or not node.has_load or node.name == "early":
            return node
        if (key := (node, facts.known)) not in self.done:
            self.graph.spend(4)
            self.done[key] = self._guarded(node, facts)
        return self.done[key]

    def _guarded(self, node: Node, facts: Facts) -> ir.Expr:
        graph, inner = self.graph, [facts] * len(node.args)
        if node.name == "fold":
            inner[2] = facts.within(node)
        elif node.name == "branch":
            inner[1:] = facts.given(node.args[0]), facts.given(graph.op("not", node.args[0]))
        new = graph.rebuilt(node, list(map(self.of, node.args, inner)))
        if node.name != "load" or (node in graph.valid and facts.hold(graph.valid[node])):
            return new
        assert isinstance(new, Node)
        return graph.when(facts.needed(demands(graph, new)), new)


def extents_of(graph: Graph, load: Node) -> list[ir.Expr]:
    """For each of its indices."""
    memory, _, path = load.data
    extents, type_ = [graph.node(own) for own in memory.extents], memory.element
    for step in path:
        extents += [build.const(type_.shape[0])] if step is None else []
        type_ = type_.indexed(1) if step is None else type_.field(step)
    return extents


def demands(graph: Graph, load: Node) -> list[ir.Expr]:
    """What must hold for it to lie inside its array."""
    (_, rules, path), extents = load.data, extents_of(graph, load)
    return [
        graph.op("gt", extent, 0) if rule else graph.op("inside", index, extent)
        for index, extent, rule in zip(load.args, extents, (*rules, *[None] * len(path)), strict=False)
        if rule != "zero"
    ]
