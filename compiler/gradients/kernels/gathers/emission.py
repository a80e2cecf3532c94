"""Writes nodes as IR. Each is computed once where it is surely needed, and a fold as early as its variables allow.

Folds over one range share a loop, and branches on one condition an `if`, unless one needs the other.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.gathers.facts import Facts
from krn.compiler.gradients.kernels.gathers.graph import (
    EACH,
    Graph,
    Index,
    Node,
    UnsuitedError,
    free,
    identity,
    is_a,
    nodes_in,
    operands_of,
)
from krn.compiler.gradients.kernels.gathers.sums import factors_of, safe
from krn.compiler.writer import Writer
from krn.dsl.types import I64, Border

_LAZY = ("fold", "branch")
_COSTLY = ir.APPROXIMATE | {"div", "mod", "sqrt"}
_Total = tuple[ir.Var, ir.Expr]  # with its term


class Emitter:
    """An `update` node has a load of its place and a value, and is a `Reduce`."""

    def __init__(
        self,
        graph: Graph,
        axes: Mapping[Index, ir.Var],
        sites: Mapping[str, int],
        updated: Callable[[ir.Place], ir.Place],
        is_seldom: bool,
    ) -> None:
        self.is_seldom = is_seldom  # of its folds
        self.graph, self.out, self.sites, self.updated = graph, Writer(), sites, updated
        self.known: dict[ir.Expr, ir.Expr] = dict(axes.items())
        self.rules: dict[str, list[dict[Border, None]]] = {}
        self._strict: dict[Node, frozenset[Node]] = {}

    def note_borders(self, roots: Sequence[ir.Expr]) -> None:
        """An axis without a border takes the one that other loads give it, so that the buffer can declare it."""
        for load in (own for own in nodes_in(roots) if own.name == "load" and any(own.data.rules)):
            axes = self.rules.setdefault(load.data.memory.name, [{} for _ in load.data.rules])
            for found, rule in zip(axes, load.data.rules, strict=True):
                found |= {rule: None} if rule else {}

    def place(self, load: Node) -> ir.Place:
        memory, rules, path = load.data
        indices = iter(self.values(load.args))
        if any(rules):
            pairs = zip(rules, self.rules[memory.name], strict=True)
            memory = replace(memory, borders=tuple(rule or next(iter(others), "zero") for rule, others in pairs))
        own = tuple(next(indices) for _ in rules)
        return ir.Place(memory, own, tuple(step or next(indices) for step in path), site=self.sites.get(memory.name))

    def of(self, expr: ir.Expr) -> ir.Expr:
        return self.known[expr] if isinstance(expr, Node | Index) else expr

    def is_known(self, expr: ir.Expr) -> bool:
        return not isinstance(expr, Node | Index) or expr in self.known

    @contextmanager
    def nested(self, var: Index | None = None, counter: ir.Var | None = None) -> Iterator[None]:
        outer = self.known
        # A loop's variable hides an outer one of its name.
        self.known = (
            {node: own for node, own in outer.items() if var not in free(node)} if var in outer else dict(outer)
        )
        if var is not None and counter is not None:
            self.known[var] = counter
        yield
        self.known = outer

    def values(self, roots: Sequence[ir.Expr], later: Sequence[ir.Expr] = ()) -> list[ir.Expr]:
        """`later` has what will be evaluated in blocks that follow."""
        if later or not all(map(self.is_known, roots)):
            for group in self._waves(self._wanted(roots, later)):
                self._emit([node for node in group if node not in self.known])
        return list(map(self.of, roots))

    # What to compute here

    def _needs(self, node: Node) -> Sequence[ir.Expr]:
        """The operands that are evaluated whenever it is."""
        return operands_of(node)[: {"fold": 2, "branch": 1}.get(node.name)]

    def _surely(self, roots: Sequence[ir.Expr]) -> set[Node]:
        found, pending = set[Node](), list(roots)
        while pending:
            if isinstance(node := pending.pop(), Node) and node not in found and node not in self.known:
                found.add(node)
                pending += self._needs(node)
                pending += self._in_both_arms(node) if node.name == "branch" else ()
        return found

    def _in_both_arms(self, branch: Node) -> frozenset[Node]:
        if branch not in self._strict:
            known, self.known = self.known, {}
            arms = [own for own in branch.args[1:] if isinstance(own, Node)]
            self._strict[branch] = frozenset(self._surely(arms[:1]) & self._surely(arms[1:]) if len(arms) == 2 else ())
            self.known = known
        return self._strict[branch]

    def _wanted(self, roots: Sequence[ir.Expr], later: Sequence[ir.Expr]) -> set[Node]:
        """Beside what is surely needed: early folds, and what is cheap or lies in a loop and has all its operands."""
        wanted, inner, looped = self._surely(roots), dict[Node, None](), set[Node]()
        seen, pending = set[Hashable](), [(own, frozenset[Index]()) for own in (*roots, *later)]
        while pending:
            node, hidden = item = pending.pop()
            if isinstance(node, Node) and item not in seen and (node not in self.known or node.free & hidden):
                seen.add(item)
                if node.free.isdisjoint(hidden) and all(var in self.known for var in node.free):
                    inner[node] = None
                    looped |= {node} if hidden else set()
                args = operands_of(node)
                pending += [
                    (arg, hidden | {node.data[1]} if node.name == "fold" and at == 2 else hidden)
                    for at, arg in enumerate(args)
                ]
        self.graph.spend(len(seen))
        wanted |= self._surely([node for node in inner if node.name == "early"])
        self._add_shared(wanted, inner)
        for node in sorted(inner, key=lambda own: own.number):
            is_free = node.name not in (*_LAZY, "load", "update", "unknown") and (
                node.name not in _COSTLY or node in looped
            )
            if is_free and all(arg in wanted or self.is_known(arg) for arg in node.args):
                wanted.add(node)
        return wanted

    def _add_shared(self, wanted: set[Node], inner: Collection[Node]) -> None:
        """A branch that several others need would be written in each, and a chain of those ever more often."""
        conditions: dict[ir.Expr, set[ir.Expr]] = {}
        for node in sorted(inner, key=lambda own: -own.number):
            is_shared = node.name == "branch" and len(conditions.get(node, ())) > 1 and not node.has_fold
            if is_shared and node not in wanted and safe(self.graph, node, Facts(self.graph)) is node:
                wanted |= self._surely([node])
            own = (
                conditions.get(node, set())
                if node not in wanted
                else {node.args[0]}
                if node.name == "branch"
                else set()
            )
            for arg in operands_of(node):
                found = conditions.setdefault(arg, set())
                found |= own if len(found) < 2 else set()

    def _waves(self, wanted: set[Node]) -> list[list[Node]]:
        """Groups that can be written together, in an order in which each has its operands."""
        after: dict[ir.Expr, int] = {}  # how many folds and branches must come one after another before its users
        groups: dict[Hashable, list[Node]] = {}
        for node in nodes_in(wanted, lambda own: own not in self.known):
            wave, is_lazy = max((after.get(arg, 0) for arg in node.args), default=0), node.name in _LAZY
            after[node] = wave + (is_lazy and node in wanted)
            if node in wanted:
                groups.setdefault((wave, is_lazy, _key(node) if is_lazy else node), []).append(node)
        return [groups[key] for key in sorted(groups, key=lambda key: key[:2])]  # type: ignore[index]

    # How

    def _emit(self, group: list[Node]) -> None:
        if any(node.name == "unknown" for node in group):
            raise UnsuitedError
        if group and group[0].name in _LAZY:
            results = self._folds(group) if group[0].name == "fold" else self._branches(group)
            self.known.update(zip(group, results, strict=True))
        elif group:
            self.known[group[0]] = self._simple(group[0])

    def _simple(self, node: Node) -> ir.Expr:
        out = self.out
        match node.name, node.args:
            case "load", _:
                return out.load(node.data.memory.name, node.type, self.place(node))
            case "update", (Node() as place, value):
                out.emit(ir.Reduce("add", self.updated(self.place(place)), self.of(value)))
                return build.const(0, node.type)
            case "early", (value,):
                return self.of(value)
            case "bound", (value,):
                return build.op("ge", self.of(value), 0)
        return out.shared(build.op(node.name, *map(self.of, node.args), type_=node.type))

    def _branches(self, group: list[Node]) -> list[ir.Expr]:
        out, condition = self.out, self.of(group[0].args[0])
        if isinstance(condition, ir.Const):
            return self.values([node.args[1 if condition.value else 2] for node in group])
        if all(self.is_known(arg) for node in group for arg in node.args):
            return [out.named("t", build.select(condition, *map(self.of, node.args[1:]))) for node in group]
        results, arms = [out.let("chosen", build.const(0, node.type), mutable=True) for node in group], []
        for side, holds in ((1, ir.TRUE), (2, ir.FALSE)):
            with out.into() as arm, self.nested():
                self.known[group[0].args[0]] = holds
                found = self.values([node.args[side] for node in group])
                out.emit(
                    *(
                        ir.Assign(var, own)
                        for var, own in zip(results, found, strict=True)
                        if own != build.const(0, own.type)
                    )
                )
            arms.append(arm.block)
        out.emit(ir.If(condition, arms[0], arms[1]))
        return [out.let("chosen", own) for own in results]

    def _folds(self, group: list[Node]) -> list[ir.Expr]:
        out, first, op = self.out, group[0], group[0].data[0]
        if op == EACH:
            with self._loop(first, None):
                self.values([node.args[2] for node in group])
            return [build.const(0, node.type) for node in group]
        if op.startswith("arg"):
            return [self._search(first)]
        totals = [out.let({"add": "sum"}.get(op, op), identity(op, node.type), mutable=True) for node in group]
        with self._loop(first, fold := ir.Fold(op, tuple(totals), "seldom" if self.is_seldom else "plain")):
            self._accumulate([(total, node.args[2]) for total, node in zip(totals, group, strict=True)], fold)
        return [out.let("total", own) for own in totals]

    @contextmanager
    def _loop(self, node: Node, fold: ir.Fold | None) -> Iterator[ir.Var]:
        begin, end = self.values(node.args[:2])
        with self.out.into() as body, self.nested(node.data[1], counter := ir.Var(node.data[1].name, I64)):
            yield counter
        self.out.emit(ir.For(counter, begin, end, body.block, fold))

    def _accumulate(self, totals: list[_Total], fold: ir.Fold) -> None:
        """A filter becomes an `if`, and a fold of folds one nest."""
        out, op, parts = self.out, fold.op, dict[Hashable, list[_Total]]()
        for total, term in totals:
            is_filter = isinstance(term, Node) and term.name == "branch" and identity(op, term.type) in term.args[1:]
            key: Hashable = None
            if isinstance(term, Node) and is_filter and not self.is_known(term):
                key = term.args[0], term.args[2] == identity(op, term.type)
            elif (
                isinstance(term, Node)
                and term.name == "fold"
                and term.data[0] == op
                and len(totals) == len(fold.totals)
            ):
                key = _key(term) if len({_key(own) if is_a(own, "fold") else None for _, own in totals}) == 1 else None  # type: ignore[arg-type]
            parts.setdefault(None if self.is_known(term) else key, []).append((total, term))
        plain = [_factors(term, op) for _, term in parts.get(None, ())]
        lazy = [own[0][1] for key, own in parts.items() if key is not None]
        needed = [arg for node in lazy if isinstance(node, Node) for arg in self._needs(node)]
        self.values(
            [*(own for factors in plain for own in factors), *needed],
            [term for _, term in totals if lazy and not is_a(term, "mul") and not factors_of(term)],
        )
        for (total, _), factors in zip(parts.pop(None, ()), plain, strict=True):
            values = list(map(self.of, factors))
            out.emit(
                ir.Assign(total, build.op("fma", *values, total) if len(values) == 2 else build.op(op, total, *values))
            )
        for own in parts.values():
            first = own[0][1]
            assert isinstance(first, Node)
            if first.name == "fold":
                with self._loop(first, fold):
                    self._accumulate([(total, term.args[2]) for total, term in own if isinstance(term, Node)], fold)
                continue
            side = 1 if first.args[2] == identity(op, first.type) else 2
            holds = self.of(first.args[0])
            with out.when(holds if side == 1 else build.negate(holds)), self.nested():
                self._accumulate([(total, term.args[side]) for total, term in own if isinstance(term, Node)], fold)

    def _search(self, node: Node) -> ir.Expr:
        """As `lowering.folds` writes it."""
        out, op, term, end = self.out, node.data[0], node.args[2], self.of(node.args[1])
        best, where = out.let("best", identity(op[3:], term.type), mutable=True), out.let("where", end, mutable=True)
        with self._loop(node, ir.Fold(op, (best, where))) as counter:
            (value,) = self.values([term])
            is_first = build.op("and", build.op("eq", value, best), build.op("eq", where, end))
            with out.when(build.op("or", build.op("lt" if op == "argmin" else "gt", value, best), is_first)):
                out.emit(ir.Assign(best, value), ir.Assign(where, counter))
        return out.let("found", where)


def _key(node: Node) -> Hashable:
    """Equal for those that can share a loop or an `if`. A product needs its own, to reach matrix units."""
    if node.name == "branch":
        return node.args[0]
    return node if node.data[0].startswith("arg") or factors_of(node.args[2]) else (node.data, *node.args[:2])


def _factors(term: ir.Expr, op: str) -> Sequence[ir.Expr]:
    return (
        term.args if isinstance(term, Node) and op == "add" and term.name == "mul" and term.type.is_float else (term,)
    )
