"""Writes a Python function line by line. Its text holds only generated names; all else comes in as constants."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CodeType
from typing import Any

from krn.compiler.formula import Formula, bounds, operands_of, python, typed
from krn.compiler.interval_arithmetic import Interval

MISS = object()  # the result of a generated function that does not apply, and so has done nothing


@lru_cache(maxsize=512)
def _compiled(text: str) -> CodeType:
    return compile(text, "<krn launch>", "exec")


class Script:
    def __init__(self, integers: Iterable[str] = ()) -> None:
        self.lines: list[str] = []
        self.ranges: dict[str, Interval] = {}  # that hold from here on
        self._constants: dict[str, Any] = {"__name__": __name__, "MISS": MISS, "typed": typed}
        self._variables = {name: f"i{number}" for number, name in enumerate(integers)}
        self._shared: dict[Formula, str] = {}

    def name(self, value: object) -> str:
        """By which the function can refer to a value."""
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def variable(self, integer: str) -> str:
        """The one that holds an integer of the formulas."""
        return self._variables.setdefault(integer, f"i{len(self._variables)}")

    def formula(self, formula: Formula) -> str:
        return python(self._with_shared(formula), self.variable, self.ranges)

    def share(self, *formulas: Formula) -> None:
        """Evaluates them here, for all later uses."""
        for formula in formulas:
            if isinstance(formula, tuple) and formula not in self._shared:
                name, own = f"shared.{len(self._shared)}", self._with_shared(formula)
                self.add(f"{self.variable(name)} = {self.formula(own)}")
                self._shared[formula], self.ranges[name] = name, bounds(own, self.ranges)

    def _with_shared(self, formula: Formula) -> Formula:
        if not self._shared or not isinstance(formula, tuple):
            return formula
        operands = operands_of(formula)
        return self._shared.get(formula) or (
            *formula[: len(formula) - len(operands)],
            *map(self._with_shared, operands),
        )

    def add(self, *lines: str) -> None:
        self.lines += lines

    def miss_if(self, *conditions: str) -> None:
        if conditions:
            self.add(f"if {' or '.join(conditions)}: return MISS")

    def miss_on(self, errors: tuple[type[Exception], ...], line: str) -> None:
        self.add(f"try: {line}", f"except {self.name(errors)}: return MISS")

    def function(self, *parameters: str) -> Callable[..., Any]:
        body = "".join(f"    {line}\n" for line in self.lines)
        exec(_compiled(f"def launch({', '.join(parameters)}):\n{body}"), self._constants)
        function: Callable[..., Any] = self._constants.pop("launch")
        return function


def as_tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
