"""What follows from the variables' boxes and from some guards, by replacing each term with a bound on it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.gathers.graph import Form, Graph, Index, Node, conjuncts, free
from krn.dsl.types import I64

_MAX_DEPTH, _MAX_KNOWN = 6, 12


def inequalities(graph: Graph, condition: ir.Expr) -> list[Form] | None:
    """Forms that are not negative just where it holds."""
    if not isinstance(condition, Node) or not condition.args or condition.args[0].type != I64:
        return None
    a, b = graph.form(condition.args[0]), graph.form(condition.args[-1])
    forms = {"bound": [a], "inside": [a, b - a - 1], "ge": [a - b], "gt": [a - b - 1], "le": [b - a], "lt": [b - a - 1]}
    return forms.get(condition.name)


class Facts:
    def __init__(self, graph: Graph, known: Sequence[Form] = (), variables: Iterable[ir.Var] = ()) -> None:
        """The boxes of the `variables` are not empty."""
        boxes = (var.box for var in variables if isinstance(var, Index))
        lengths = [graph.gap(end, begin) - 1 for begin, end in boxes if begin is not None and end is not None]
        self.graph, self.known = (
            graph,
            tuple(dict.fromkeys(own for own in (*known, *lengths) if own.terms))[-_MAX_KNOWN:],
        )

    def given(self, *conditions: ir.Expr, variables: Iterable[ir.Var] = ()) -> Facts:
        parts = (own for condition in conditions for own in conjuncts(condition))
        forms = (form for own in parts for form in inequalities(self.graph, own) or ())
        return Facts(self.graph, (*self.known, *forms), variables)

    def within(self, fold: Node) -> Facts:
        var, (begin, end, _) = fold.data[1], fold.args
        known = [own for own in self.known if var not in free(*own.terms)]
        own = [self.graph.gap(var, begin), self.graph.gap(end, var) - 1] if var not in free(begin, end) else []
        return Facts(self.graph, (*known, *own), [var])

    def hold(self, condition: ir.Expr) -> bool:
        forms = [inequalities(self.graph, own) for own in conjuncts(condition)]
        return all(own is not None and all(map(self.show, own)) for own in forms)

    def needed(self, guards: Iterable[ir.Expr]) -> list[ir.Expr]:
        """Those that do not follow from the ones before."""
        facts, kept = self, list[ir.Expr]()
        for guard in (own for whole in guards for own in conjuncts(whole)):
            if guard not in kept and not facts.hold(guard):
                kept.append(guard)
                facts = facts.given(guard)
        return kept

    def show(self, form: Form, depth: int = _MAX_DEPTH) -> bool:
        """Whether it is surely not negative."""
        if self._is_plain(form) or any(self._is_plain(form - own) for own in self.known):
            return True
        terms = sorted((own for own in form.terms if own not in self.graph.sizes), key=self.graph.rank)
        if not depth or not terms:
            return False
        # What has a variable goes before that, and an outer operation before an inner one.
        term = max(terms, key=lambda own: (bool(free(own)), own.number if isinstance(own, Node) else -1))
        return any(all(self.show(own, depth - 1) for own in way) for way in self._ways(form, term))

    def _is_plain(self, form: Form) -> bool:
        return form.constant >= 0 and all(n > 0 and term in self.graph.sizes for term, n in form.terms.items())

    def _ways(self, form: Form, term: ir.Expr) -> Iterator[list[Form]]:
        """Each is a list of forms without the term, which together would show it."""
        graph, factor, rest = self.graph, form.terms[term], form.without(term)
        is_low = factor > 0  # whether the term's least value matters
        if isinstance(term, Index) and (edge := term.box[not is_low]) is not None:
            yield [rest + (graph.form(edge) - (not is_low)) * factor]
        elif isinstance(term, Node) and term.name in ("min", "max"):
            cases = [rest + graph.form(arg) * factor for arg in term.args]
            yield from [cases] if is_low == (term.name == "min") else ([own] for own in cases)
        elif isinstance(term, Node) and term.name == "mod" and self.show(graph.form(term.args[1]) - 1, 1):
            yield [rest if is_low else rest + (graph.form(term.args[1]) - 1) * factor]
        elif isinstance(term, Node) and term.name == "div" and (n := build.integer_value(term.args[1]) or 0) > 0:
            yield [rest * n + (graph.form(term.args[0]) - (n - 1) * is_low) * factor + (n - 1)]
        for own in self.known:
            if own.coefficient(term) == (1 if is_low else -1):
                yield [form - own * abs(factor)]


def extreme(graph: Graph, expr: ir.Expr, is_high: bool) -> ir.Expr | None:
    """A fixed bound on an i64, which may be reached."""
    total = Form({}, graph.form(expr).constant)
    for term, factor in graph.form(expr).terms.items():
        if (own := _of_term(graph, term, is_high == (factor > 0))) is None:
            return None
        total += graph.form(own) * factor
    return graph.of_form(total)


def _of_term(graph: Graph, term: ir.Expr, is_high: bool) -> ir.Expr | None:
    if graph.is_fixed(term):
        return term
    if isinstance(term, Index):
        edge = term.box[is_high]
        return edge if edge is None or not is_high else graph.op("sub", edge, 1)
    if not isinstance(term, Node) or term.type != I64:
        return None
    if term.name in ("min", "max"):
        found = [own for arg in term.args if (own := extreme(graph, arg, is_high)) is not None]
        if len(found) == 2:
            return chosen(Facts(graph), term.name, found)
        return found[0] if found and is_high == (term.name == "min") else None
    if term.name == "div" and (build.integer_value(term.args[1]) or 0) > 0:
        own = extreme(graph, term.args[0], is_high)
        return own and graph.op("div", own, term.args[1])
    if term.name == "mul":
        for moving, size in (term.args, term.args[::-1]):
            if size in graph.sizes and (own := extreme(graph, moving, is_high)) is not None:
                return graph.op("mul", own, size)
    return None


def chosen(facts: Facts, op: str, values: Sequence[ir.Expr]) -> ir.Expr:
    """Their `min` or `max`, without those that surely lose."""
    graph, kept = facts.graph, list[ir.Expr]()

    def beats(a: ir.Expr, b: ir.Expr) -> bool:
        return facts.show(graph.gap(a, b) if op == "max" else graph.gap(b, a))

    for value in values:
        if not any(beats(own, value) for own in kept):
            kept = [*(own for own in kept if not beats(value, own)), value]
    result = kept[0]
    for value in kept[1:]:
        result = graph.op(op, result, value)
    return result


def operands(graph: Graph, op: str, bound: ir.Expr) -> Iterator[ir.Expr]:
    """Values whose `min` or `max` it is."""
    form = graph.form(bound)
    term = next((own for own, n in form.terms.items() if n == 1 and isinstance(own, Node) and own.name == op), None)
    if not isinstance(term, Node) or graph.is_fixed(term):
        yield bound
        return
    for arg in term.args:
        yield from operands(graph, op, graph.of_form(form.without(term) + graph.form(arg)))


def in_range(graph: Graph, var: Index, begin: ir.Expr, end: ir.Expr) -> list[ir.Expr]:
    """The guards that its box does not imply."""
    forms = [graph.gap(var, own) for own in operands(graph, "max", begin)]
    forms += [graph.gap(own, var) - 1 for own in operands(graph, "min", end)]
    return [graph.bound(own) for own in forms if not Facts(graph).show(own)]
