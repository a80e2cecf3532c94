"""Straight-line Python over integers, in which constants are folded and no expression is computed twice."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from krn.compiler.linear import Linear

Value: TypeAlias = Linear[str]  # of Python's variables
Test: TypeAlias = bool | str  # known, or an expression


def constant(value: int) -> Value:
    return Linear({}, value)


def named(name: str) -> Value:
    return Linear({name: 1})


def every(tests: Iterable[Test]) -> Test:
    kept = [test for test in dict.fromkeys(tests) if test is not True]
    return False if False in kept else f"({' and '.join(map(str, kept))})" if kept else True


def some(tests: Iterable[Test]) -> Test:
    kept = [test for test in dict.fromkeys(tests) if test is not False]
    return True if True in kept else f"({' or '.join(map(str, kept))})" if kept else False


def negated(test: Test) -> Test:
    return not test if isinstance(test, bool) else f"(not {test})"


def listed(items: Iterable[object]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


class Listing:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}

    def let(self, expression: str) -> str:
        if expression not in self._names:
            self._names[expression] = f"v{len(self._names)}"
            self.lines.append(f"{self._names[expression]} = {expression}")
        return self._names[expression]

    def text(self, value: Value) -> str:
        """A number or a variable."""
        terms = [name if factor == 1 else f"{factor} * {name}" for name, factor in sorted(value.terms.items())]
        text = " + ".join(terms + [str(value.constant)] * (bool(value.constant) or not terms))
        return self.let(text) if " " in text else text

    def at_least(self, a: Value, b: Value) -> Test:
        return self.let(f"{self.text(a)} >= {self.text(b)}") if (a - b).terms else (a - b).constant >= 0

    def select(self, test: Test, a: Value, b: Value) -> Value:
        if isinstance(test, bool):
            return a if test else b
        return named(self.let(f"{self.text(a)} if {test} else {self.text(b)}"))

    def greatest(self, a: Value, b: Value) -> Value:
        return self.select(self.at_least(a, b), a, b)

    def least(self, a: Value, b: Value) -> Value:
        return self.select(self.at_least(a, b), b, a)

    def quotient(self, a: Value, divisor: int) -> Value:
        if not a.terms:
            return constant(a.constant // divisor)
        return a if divisor == 1 else named(self.let(f"{self.text(a)} // {divisor}"))

    def function(self, parameters: Sequence[str], result: str, scope: Mapping[str, object]) -> Callable[..., Any]:
        body = "".join(f"    {line}\n" for line in (*self.lines, f"return {result}"))
        space: dict[str, Any] = dict(scope)
        exec(f"def function({', '.join(parameters)}):\n{body}", space)
        function: Callable[..., Any] = space["function"]
        return function
