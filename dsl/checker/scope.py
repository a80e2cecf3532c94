"""What names stand for, and what is known of the kernel or function that is being checked."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

from krn.dsl import hints, syntax, tree
from krn.dsl.checker.growth import Size
from krn.dsl.checker.inference import Typing
from krn.dsl.checker.instances import Instances
from krn.dsl.checker.untyped import Operand
from krn.dsl.errors import CompileError
from krn.dsl.mistakes import Mistakes, did_you_mean, mistake
from krn.dsl.source import Span
from krn.dsl.types import Type

if TYPE_CHECKING:
    from krn.dsl.checker.calls import Outcome
    from krn.dsl.checker.expressions import Expressions


@dataclass(frozen=True)
class BuiltinName:
    name: str


@dataclass(frozen=True)
class Namespace:
    """An imported file."""

    name: str
    scope: Scope


@dataclass(eq=False)
class KernelName:
    """A kernel or a program."""

    node: syntax.Routine
    file: Scope

    @cached_property
    def instances(self) -> Instances[tuple[tree.Kernel | tree.Program, Body]]:
        return Instances(self.node.name.text, "launches")


class Callee(ABC):
    """A user's function, as its callers see it."""

    span: Span  # of its name, and so of each of its instances

    @abstractmethod
    def call(self, checker: Expressions, node: syntax.Call) -> Outcome: ...

    @abstractmethod
    def plain_result(self) -> Type | None:
        """The result's type, unless the function is generic."""

    @abstractmethod
    def combiner(self, type_: Type, span: Span, caller: Body) -> tree.Function:
        """The instance that `reduce` or `fold` combines two values with."""


Meaning: TypeAlias = Operand | tree.View | Type | BuiltinName | Namespace | KernelName | Callee


class Lazy:
    """A definition that is worked out when first used, since a file's definitions may come in any order."""

    def __init__(self, name: syntax.Name, compute: Callable[[], Meaning], is_value: bool) -> None:
        self.name = name
        self.is_value = is_value
        self._compute = compute
        self._result: Meaning | CompileError | None = None
        self._started = False

    def get(self, used_at: Span) -> Meaning:
        if self._result is None:
            if self._started:
                raise mistake(f"`{self.name.text}` is defined in terms of itself", used_at, "break the cycle")
            self._started = True
            try:
                self._result = self._compute()
            except CompileError as error:
                self._result = error.detached()
            except RecursionError:
                message = f"the definitions that `{self.name.text}` depends on are nested too deeply"
                self._result = mistake(message, self.name.span, "put each definition after those that it uses")
        if isinstance(self._result, CompileError):
            raise CompileError(self._result.diagnostics)
        return self._result


# A name whose declaration failed holds that error, and each use raises it again.
Binding: TypeAlias = "Meaning | Lazy | CompileError"


class Scope:
    def __init__(self, parent: Scope | None = None) -> None:
        self.parent = parent
        self.bindings: dict[str, Binding] = {}
        self._declared_at: dict[str, Span] = {}
        self.origin = ""  # of an imported file: a digest of it and all that it imports

    def declare(self, name: syntax.Name, binding: Binding) -> None:
        if name.text in self.bindings:
            first = self._declared_at[name.text]
            raise mistake(f"`{name.text}` is already defined", name.span, f"the first is on line {first.line}")
        self.bindings[name.text] = binding
        self._declared_at[name.text] = name.span

    def define(self, name: syntax.Name, check: Callable[[], Meaning]) -> None:
        """Declare what `check` returns, or its failure."""
        try:
            meaning = check()
        except CompileError as error:
            self.declare(name, error.detached())
            raise
        self.declare(name, meaning)

    def outward(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def find(self, name: str, wanted: Callable[[Binding], bool] = lambda _: True) -> Binding | None:
        """The innermost binding that is wanted, or else the innermost."""
        found = [scope.bindings[name] for scope in self.outward() if name in scope.bindings]
        return next(filter(wanted, found), found[0] if found else None)

    def look_up(self, name: syntax.Name, what: str = "name") -> Meaning:
        """`what` is "name", "function" or "type".

        A kernel is no value, so its name hides nothing. Nor does a value hide a type where one is needed.
        """
        binding = self.find(name.text, _is_no_value if what == "type" else lambda b: not isinstance(b, KernelName))
        if binding is None:
            raise self._unknown(name, what)
        if isinstance(binding, CompileError):
            raise CompileError(binding.diagnostics)
        return binding.get(name.span) if isinstance(binding, Lazy) else binding

    def _unknown(self, name: syntax.Name, what: str) -> CompileError:
        suits = {"type": _is_no_value, "function": _may_be_called}.get(
            what, lambda own: not isinstance(own, BuiltinName)
        )
        known = [text for scope in self.outward() for text, own in scope.bindings.items() if suits(own)]
        hint = hints.for_name(name.text) or did_you_mean(name.text, known[:2000], cutoff=0.7)
        if what == "type" and len(name.text) == 1:
            hint = hint or f"a type parameter follows the name, as in `kernel name<{name.text}>(...)`"
        what = "type" if what == "type" else "name"
        return mistake(f"unknown {what} `{name.text}`", name.span, hint)


def _may_be_called(binding: Binding) -> bool:
    return _is_no_value(binding) or isinstance(binding, BuiltinName | Callee | KernelName)


def _is_no_value(binding: Binding) -> bool:
    return not binding.is_value if isinstance(binding, Lazy) else isinstance(binding, Type | Namespace)


@dataclass(frozen=True)
class Effect:
    span: Span
    what: str
    escapes: bool = True  # is seen outside the function


@dataclass
class Body:
    """One kernel, program or function, or the top level of a file."""

    kind: str  # kernel program fn file
    name: str = ""  # of a program
    result: Type | None = None
    group_axes: int | None = None  # of a kernel with `group`
    launch_values: set[tree.Variable] = field(default_factory=set)  # a kernel's parameters and symbols
    is_over_block: bool = False  # then its `launch_values` are all the program's variables
    statements: int = 0  # of a program; see `MAX_STATEMENTS`
    mistakes: Mistakes = field(default_factory=Mistakes)
    effects: list[Effect] = field(default_factory=list)
    group_use: tuple[str, int] | None = None  # what needs a group, and the number of axes that it needs
    call_depth: int = 0
    size: Size = field(default_factory=Size)
    typing: Typing = field(default_factory=Typing)
    open_calls: int = 0  # calls that wait for a type, whose effects are not known until then

    def use_group(self, what: str, span: Span, axes: int = 1) -> None:
        if self.kind == "fn":
            if not self.group_use or axes > self.group_use[1]:
                self.group_use = what, axes
        elif self.group_axes is None:
            raise mistake(f"{what} needs a kernel with work-groups", span, "add `group (64)` after `over (...)`")
        elif axes > self.group_axes:
            raise mistake(f"{what} asks for axis {axes - 1}, but the group's last is {self.group_axes - 1}", span)
