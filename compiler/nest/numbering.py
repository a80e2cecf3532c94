"""Value numbering: two expressions get one number only if they give the same bits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping

from krn.compiler import ir
from krn.compiler.nest.effects import Effect, storage
from krn.compiler.traverse import assigned_in, walk

_COMMUTATIVE = frozenset(("add", "mul", "fma", "min", "max", "and", "or", "xor", "eq", "ne"))  # in their first two


class Numbering:
    """Follows a block in the order of its text. Numberings that share a `table` can be compared."""

    def __init__(self, kernel: ir.Kernel, table: dict[Hashable, int], aliases: Mapping[ir.Var, ir.Var]) -> None:
        """A variable in `aliases` is taken to have the value of another."""
        self._kernel, self._table, self._aliases = kernel, table, aliases
        self._values: dict[ir.Var, int] = {}
        self._versions: Counter[Hashable] = Counter()
        self._distances: dict[int, int] = {}  # for `a - b`: a number that `b - a` shares

    def _number(self, *key: Hashable) -> int:
        return self._table.setdefault(key, len(self._table))

    def of(self, expr: ir.Expr) -> int:
        if isinstance(expr, ir.Const):
            return self._number(repr(expr.value), expr.type)
        if isinstance(expr, ir.Var):
            known = self._values.get(expr)
            return self._number(self._aliases.get(expr, expr), self._versions[expr]) if known is None else known
        args = list(map(self.of, expr.args))
        if expr.name == "abs" and expr.type.is_float:
            args[0] = self._distances.get(args[0], args[0])
        elif expr.name in ("mul", "fma") and args[0] == args[1]:
            args[:2] = [self._distances.get(args[0], args[0])] * 2
        elif expr.name in _COMMUTATIVE:
            args[:2] = sorted(args[:2])
        number = self._number(expr.name, expr.type, *args)
        if expr.name == "sub":
            self._distances[number] = self._number("distance", *sorted(args))
        return number

    def passes(self, statement: ir.Statement) -> None:
        """Call it after a plain statement, and both before and after one that holds others."""
        if isinstance(statement, ir.Let) and not statement.var.mutable:
            self._values[statement.var] = self.of(statement.value)
        elif isinstance(statement, ir.Load) and not statement.var.mutable:
            place = statement.place
            steps = (step if isinstance(step, str) else self.of(step) for step in (*place.indices, *place.path))
            version = self._versions[storage(self._kernel, place.memory)]
            self._values[statement.var] = self._number(place.memory, version, self.of(place.when), *steps)
        else:
            self._versions.update(assigned_in((statement,)))
            changed = (each.place.memory for each in walk((statement,)) if isinstance(each, Effect))
            self._versions.update(storage(self._kernel, memory) for memory in changed)
