"""The names that a stretch of generated C can use."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from krn.backends.cfamily.names import Names, string
from krn.backends.export.formulas import c_test, c_text
from krn.compiler.formula import Formula, bounds, is_surely_true
from krn.compiler.interval_arithmetic import Interval
from krn.compiler.program.host import Guard
from krn.dsl.types import Scalar, Type


def is_integer(type_: Type) -> bool:
    """Whether formulas carry its values. A bool is one too."""
    return isinstance(type_, Scalar) and not type_.is_float


def texts(pieces: Iterable[str]) -> str:
    """A C array of strings, up to a NULL."""
    return f"{{{', '.join([*map(string, pieces), 'NULL'])}}}"


class Scope:
    def __init__(self, names: Names) -> None:
        self.names = names
        self.integers: dict[str, str] = {}  # each one's C expression
        self.ranges: dict[str, Interval] = {}
        self.addresses: dict[str, str] = {}  # of the bytes of each other value

    def fresh(self, name: str) -> str:
        """The prefix keeps it clear of the macros and functions of the C library."""
        return self.names.fresh(f"the_{name}")

    def text(self, formula: Formula) -> str:
        return c_text(formula, self.integers.__getitem__, self.ranges)

    def test(self, formula: Formula) -> str:
        return c_test(formula, self.integers.__getitem__, self.ranges)

    def values(self, formulas: Sequence[Formula]) -> str:
        return f"(const krn_wide[]){{{', '.join(map(self.text, formulas)) or 0}}}"

    def let(self, name: str, formula: Formula, outer: Scope) -> str:
        """Gives a name the value that a formula has in another scope."""
        self.integers[name], self.ranges[name] = self.fresh(name), bounds(formula, outer.ranges)
        return f"KRN_LET({self.integers[name]}, {outer.text(formula)});"

    def guard(self, guard: Guard, function: str, pieces: Sequence[str], values: Sequence[Formula]) -> list[str]:
        """Unless it holds, returns what the function makes of the pieces with the values between them."""
        if is_surely_true(guard.condition, self.ranges):
            return []
        failure = f"{function}(ctx, (const char *const[]){texts(pieces)}, {self.values(values)})"
        return [f"if (!{self.test(guard.condition)})", f"    return {failure};"]

    def refusal(self, guard: Guard, title: str) -> list[str]:
        return self.guard(guard, "krn_refuse", (f"{title}: {guard.text[0]}", *guard.text[1:]), guard.values)
