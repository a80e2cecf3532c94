"""States conditions as isl sets, and bounds the work that isl may spend on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from krn.compiler.analysis.terms import AllOf, AtLeastZero, Condition, Form, Role, Variable
from krn.compiler.formula import Formula
from krn.compiler.interval_arithmetic import Interval
from krn.compiler.signature import SMALL

Answer = TypeVar("Answer")
_MAX_OPERATIONS = 300_000
_KEPT_ANSWERS = 4096
_MAX_PIECES = 8  # of a set that is to become a formula
# Those of isl's expressions that formulas name otherwise. Its `zdiv_r` is only compared with 0.
_OPERATORS = {
    "and_": "and", "and_then": "and", "or_": "or", "or_else": "or", "fdiv_q": "div", "pdiv_q": "div",
    "pdiv_r": "mod", "zdiv_r": "mod", "cond": "select",
}  # fmt: skip


class System:
    """Conditions as isl's text. Of the variables that are `given`, only those bounds are stated.

    With `witnesses`, each unknown is kept to the cases in which its value is known.
    """

    def __init__(
        self,
        conditions: Iterable[Condition] = (),
        given: Mapping[Variable, Interval] | None = None,
        witnesses: bool = False,
    ) -> None:
        self._given, self._witnesses = given or {}, witnesses
        self.constraints: list[str] = []
        self.parameters: dict[str, Variable] = {}
        self._existential: list[str] = []
        self._names: dict[Variable, str] = {}
        self.require(conditions)

    def require(self, conditions: Iterable[Condition]) -> None:
        for condition in conditions:
            self.constraints.append(self._condition(condition))

    def fresh(self) -> str:
        self._existential.append(f"v{len(self._existential)}")
        return self._existential[-1]

    def form(self, form: Form) -> str:
        for variable in self._given.keys() & form.terms.keys():
            if (own := self._given[variable])[0] == own[1]:
                form = form.without(variable) + form.terms[variable] * own[0]
        terms = (f"{factor:+}*{self._name(variable)}" for variable, factor in form.terms.items())
        return " ".join([str(form.constant), *terms])

    def _condition(self, condition: Condition) -> str:
        if isinstance(condition, AtLeastZero):
            return f"{self.form(condition.form)} >= 0"
        word, empty = (" and ", "true") if isinstance(condition, AllOf) else (" or ", "false")
        return f"({word.join([self._condition(part) for part in condition.parts]) or empty})"

    def _name(self, variable: Variable) -> str:
        if variable not in self._names and variable in self._given:
            (low, high), self._names[variable] = self._given[variable], self.fresh()
            self.constraints.append(f"{low} <= {self._names[variable]} <= {high}")
        elif variable not in self._names:
            if variable.role == Role.PARAMETER:
                self.parameters[f"p{variable.number}"] = variable
            name = self._names[variable] = f"p{variable.number}" if variable.role == Role.PARAMETER else self.fresh()
            if variable.role in (Role.PARAMETER, Role.UNKNOWN):
                # Wide bounds only slow isl down, and would hide what holds for every large launch.
                low, high = variable.bounds
                self.constraints += [f"{name} >= {low}"] * (abs(low) < SMALL)
                self.constraints += [f"{name} <= {high}"] * (abs(high) < SMALL)
            self.require([variable.witness if self._witnesses and variable.witness else variable.definition])
        return self._names[variable]

    def text(self, outputs: Sequence[Form] = ()) -> str:
        """The set of the values of `outputs`."""
        equations = [f"o{axis} = {self.form(form)}" for axis, form in enumerate(outputs)]
        body = " and ".join(self.constraints + equations) or "true"
        if self._existential:
            body = f"exists ({', '.join(self._existential)} : {body})"
        point = ", ".join(f"o{axis}" for axis in range(len(outputs)))
        return f"[{', '.join(self.parameters)}] -> {{ [{point}] : {body} }}"


def ask(question: Callable[..., Answer], *texts: str) -> Answer | None:
    """Applies a function to sets. None if that is too much work."""
    import islpy

    # With a context of its own, each question has the same budget, whatever was asked before and in any thread.
    context = islpy.Context()
    context.set_max_operations(_MAX_OPERATIONS)
    try:
        return question(*(islpy.Set.read_from_str(context, text) for text in texts))
    except islpy.Error:
        return None


@lru_cache(maxsize=_KEPT_ANSWERS)
def is_surely_empty(text: str) -> bool:
    return bool(ask(lambda points: points.is_empty(), text))


def happens_in_all(launches: str, cases: Sequence[str]) -> bool:
    """Whether there are such launches, and each is surely one of the cases."""

    def question(rest: Any, *others: Any) -> bool:
        if rest.is_empty():
            return False
        for other in others:
            rest = rest.subtract(other)
        return bool(rest.is_empty())

    return bool(ask(question, launches, *cases))


def exclusion(case: System, launches: System) -> Formula | None:
    """Of those launches, it holds in just the ones where the case has no solution. None if that is too much work."""
    parameters = case.parameters | launches.parameters

    def converted(node: Any) -> Formula:
        kind = node.get_type().name
        if kind != "op":
            found = parameters[node.get_id().get_name()].formula if kind == "id" else node.get_val().to_python()
            assert found is not None
            return found
        op, operands = node.get_op_type().name, [converted(node.get_op_arg(k)) for k in range(node.get_op_n_arg())]
        return ("sub", 0, *operands) if op == "minus" else (_OPERATORS.get(op, op), *operands)

    def question(failing: Any, context: Any) -> Formula | None:
        import islpy

        context = context.params().align_params(failing.get_space())
        failing = failing.params().align_params(context.get_space()).compute_divs()
        if failing.n_basic_set() > _MAX_PIECES:
            return None
        failing = failing.gist(context).coalesce()
        fails = converted(islpy.AstBuild.from_context(context).expr_from_set(failing))
        return int(not fails) if isinstance(fails, int) else ("eq", fails, 0)

    return ask(question, case.text(), launches.text())
