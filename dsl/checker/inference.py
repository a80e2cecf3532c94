"""The type of a `var` that starts from a literal, where the default one is an error.

    var s = 0.0;  s += a[i];        with `a` of f64s, `s` is an f64

A body is first checked with the defaults, so one that is right with them keeps its meaning. If that fails, it is
checked again as a *probe*, in which each such `var` stays untyped and notes what is assigned to it. Then:

1. A `var` that cannot hold what is assigned to it takes that type. This repeats, since one may be assigned another.
2. An integer that is assigned only a narrower type takes that, if its being an i64 is an error.
3. Where mistakes are left that a declared type would mend, their hints say so.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Generic, TypeVar

from krn.dsl import tree
from krn.dsl.checker.conversions import is_integer, widens
from krn.dsl.checker.untyped import (
    Open,
    Operand,
    Traits,
    Untyped,
    default_type,
    element_of,
    is_complex,
    is_float,
    settle,
    shape_of,
    shaped,
)
from krn.dsl.errors import CompileError, Diagnostic
from krn.dsl.layout import size_of
from krn.dsl.source import Span
from krn.dsl.syntax import Name
from krn.dsl.types import BOOL, COMPLEXES, I64, Numeric, Scalar, Type

Checked = TypeVar("Checked")
_KINDS = Traits.FLOAT | Traits.COMPLEX
_MAX_PROBES = 32
_MAX_TRIED = 8  # variables, in steps 2 and 3, which check the body once for each


class Probed:
    """A `var` in a probe."""

    def __init__(self, name: Name, start: Untyped) -> None:
        self.name, self.start, self.default, self.shape = name, start, default_type(start), start.shape
        self.assigned: list[Numeric] = []
        self.literals: list[Untyped] = []  # that are assigned to it
        self.value = Open(name.span, start.shape, start.traits & _KINDS | Traits.RUNS, self._named)

    def _named(self, type_: Numeric) -> tree.Expr:
        span, whole = self.name.span, shaped(type_, self.start.shape, self.name.span)
        return tree.Name(span, whole, tree.Variable(span, self.name.text, whole, mutable=True))

    def with_element(self, element: Numeric) -> Type:
        return shaped(element, self.shape, self.name.span)

    @property
    def uses(self) -> list[Numeric]:
        """The types that it is wanted as, outside assignments to it."""
        return list(self.value.built)

    @contextmanager
    def being_assigned(self) -> Iterator[None]:
        uses = dict(self.value.built)
        try:
            yield
        finally:
            self.value.built.clear()
            self.value.built.update(uses)

    def assign(self, value: Operand, is_whole: bool) -> None:
        """`is_whole` unless it goes to an element."""
        if is_whole and not self.shape:
            self.shape = shape_of(value)
        if isinstance(value, Untyped):
            self.literals.append(value)
        elif isinstance(element := element_of(value.type), Numeric) and element != BOOL:
            self.assigned.append(element)

    def as_output(self, value: Open) -> Open:
        """It, or an element of it, as an argument that the callee changes."""

        def build(type_: Numeric) -> tree.Expr:
            self.assigned.append(type_)
            return settle(value, type_)

        return Open(value.span, value.shape, value.traits, build)

    def _widest(self, types: list[Numeric]) -> Numeric | None:
        """The first that holds the others, or else the first. None if the `var` cannot start as that."""
        found = next((own for own in types if all(widens(other, own) for other in types)), types[0])
        if isinstance(found, Scalar) and any(map(is_complex, (self.start, *self.literals))):
            found = COMPLEXES.get(found, found)
        try:
            settle(self.start, found)
        except CompileError:
            return None
        return found

    def needed(self) -> Type | None:
        """For the typed values that are assigned to it."""
        if unfit := [own for own in self.assigned if not widens(own, self.default)]:
            return (element := self._widest(unfit)) and self.with_element(element)
        return self.with_element(self.default) if self.assigned and self.shape != self.start.shape else None

    def needed_by_literals(self) -> Type | None:
        element = default_type(self.start, *self.literals)
        return self.with_element(element) if (element, self.shape) != (self.default, self.start.shape) else None

    def narrower(self) -> Type | None:
        """A sum of u8s that is stored as an i32 must not become a u8, though that would compile."""
        element = self._widest(self.assigned) if self.assigned and not is_float(self.start) else None
        if element is None or element == I64 or not is_integer(element):
            return None
        wanted = {own for own in self.uses if is_integer(own) and own != I64}
        return self.with_element(element) if wanted == {element} or (not wanted and size_of(element) >= 4) else None


class Typing:
    """How one check of a body treats the `var`s that start from a literal."""

    def __init__(self, chosen: Mapping[Span, Type] | None = None, is_probe: bool = False) -> None:
        self.chosen, self.is_probe = chosen or {}, is_probe
        self.has_defaults = False
        self._probed: dict[object, Probed] = {}

    def declare(self, name: Name, start: Untyped) -> Type | Probed | None:
        """None stands for the default type."""
        if name.span in self.chosen:
            return self.chosen[name.span]
        self.has_defaults = True
        if not self.is_probe:
            return None
        probed = Probed(name, start)
        self._probed[probed.value.build] = probed
        return probed

    def probed(self, binding: object) -> Probed | None:
        return self._probed.get(binding.build) if isinstance(binding, Open) else None

    @property
    def all_probed(self) -> list[Probed]:
        return list(self._probed.values())


def with_inferred_variables(check: Callable[[Typing], Checked]) -> Checked:
    """`check` checks a body anew each time, and raises its mistakes."""
    try:
        return check(typing := Typing())
    except CompileError as error:
        if not typing.has_defaults:
            raise
        search = _Search(check, error.detached())
    return search.run()


class _Search(Generic[Checked]):
    def __init__(self, check: Callable[[Typing], Checked], error: CompileError) -> None:
        self._check, self._chosen = check, dict[Span, Type]()
        self._outcome: Checked | CompileError = error

    def _attempt(self, typing: Typing) -> Checked | CompileError:
        try:
            return self._check(typing)
        except CompileError as error:
            return error.detached()

    def run(self) -> Checked:
        left = self._widen()
        if _mistakes_in(self._outcome):
            self._narrow(left)
        if isinstance(self._outcome, CompileError):
            raise CompileError(self._with_hints([own for own in left if own.name.span not in self._chosen]))
        return self._outcome

    def _widen(self) -> list[Probed]:
        """Returns those that keep their default."""
        for _ in range(_MAX_PROBES):
            self._attempt(probe := Typing(self._chosen, is_probe=True))
            left = probe.all_probed
            if not (found := _by_name(left, Probed.needed) or _by_name(left, Probed.needed_by_literals)):
                break
            self._chosen |= found
        if self._chosen:
            self._outcome = self._attempt(Typing(self._chosen))
        return left

    def _narrow(self, left: list[Probed]) -> None:
        """One mistake may need several, so all are narrowed, and then each that mends nothing goes back."""
        if not (narrowed := dict(list(_by_name(left, Probed.narrower).items())[:_MAX_TRIED])):
            return
        best = self._attempt(Typing(self._chosen | narrowed))
        for span in list(narrowed):
            others = {own: type_ for own, type_ in narrowed.items() if own != span}
            outcome = self._attempt(Typing(self._chosen | others)) if others else self._outcome
            if len(_mistakes_in(outcome)) <= len(_mistakes_in(best)):
                narrowed, best = others, outcome
        self._chosen, self._outcome = self._chosen | narrowed, best

    def _with_hints(self, left: list[Probed]) -> list[Diagnostic]:
        found, hints = _mistakes_in(self._outcome), dict[Span, str]()
        options = [
            (own, use)
            for own in left
            for use in own.uses
            if use != own.default and is_integer(use) == is_integer(own.default)
        ]
        for own, use in options[:_MAX_TRIED]:
            name, type_ = own.name.text, own.with_element(use)
            after = {each.span for each in _mistakes_in(self._attempt(Typing(self._chosen | {own.name.span: type_})))}
            if after < (before := {each.span for each in found}):
                hint = f"`{name}` is {own.default} by default; declare it as `var {name}: {type_} = ...`"
                hints = dict.fromkeys(before - after, hint) | hints
        return [replace(own, hint=hints.get(own.span, own.hint)) for own in found]


def _by_name(variables: list[Probed], type_of: Callable[[Probed], Type | None]) -> dict[Span, Type]:
    return {own.name.span: type_ for own in variables if (type_ := type_of(own))}


def _mistakes_in(outcome: object) -> tuple[Diagnostic, ...]:
    return outcome.diagnostics if isinstance(outcome, CompileError) else ()
