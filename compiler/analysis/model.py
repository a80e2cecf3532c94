"""What the analysis knows of a kernel: each access and each requirement, with the guard that it runs under."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from krn.compiler import ir
from krn.compiler.analysis.terms import Condition, Form, Role, Variable, forms_in, reach, terms_of
from krn.compiler.formula import Ranges
from krn.dsl.layout import scalars_in

Guard: TypeAlias = tuple[Condition, ...]  # all hold exactly when a work-item gets there
MAX_CONDITIONS = 40


@dataclass(frozen=True)
class Axis:
    """A work-item is at `begin + size * unit + local` with groups, and at `unit` without."""

    begin: Form
    end: Form
    unit: Variable
    local: Variable | None
    size: int

    @property
    def position(self) -> Form:
        return self.begin + self.unit.form * self.size + self.local.form if self.local else self.unit.form


@dataclass(frozen=True)
class Access:
    kind: Literal["load", "store", "atomic", "reduce"]
    memory: ir.Memory
    site: int
    indices: tuple[Form, ...]  # as written, before any border
    path: tuple[str | Form, ...]
    guard: Guard
    may_follow_store: bool  # to the same memory, by the same work-item
    update: str | None = None  # the operator, if it is an `ir.Update`


@dataclass(frozen=True)
class Obligation:
    """A requirement that is not plainly met."""

    site: int
    condition: Condition
    guard: Guard


@dataclass(frozen=True, eq=False)
class Model:
    axes: tuple[Axis, ...]
    domain: Guard  # every guard implies it
    extents: dict[ir.Memory, tuple[Form, ...]]  # of the buffers
    symbols: tuple[Form, ...]
    accesses: tuple[Access, ...]  # to buffers and local arrays
    obligations: tuple[Obligation, ...]
    ranges: Ranges  # of the scalars that are variables
    counters: dict[Variable, tuple[Form, Form]]  # the begin and end of each axis and `for` loop

    def sources(self, forms: Iterable[Form]) -> set[Variable]:
        """The variables that go into some forms, also by way of a counter's bounds."""
        found, followed = reach(forms), set[Variable]()
        while counters := (found & self.counters.keys()) - followed:
            followed |= counters
            found |= reach(bound for counter in counters for bound in self.counters[counter])
        return found


def store_whole_element(accesses: Sequence[Access]) -> bool:
    """Whether these accesses to one element store each of its scalars."""
    steps = [step for access in accesses for step in access.path if not isinstance(step, str)]
    stored = {access.path for access in accesses if access.kind == "store"}
    return not terms_of(steps) and len(stored) == scalars_in(accesses[0].memory.element)


def _unknowns(forms: Iterable[Form]) -> set[Variable]:
    return {variable for variable in reach(forms) if variable.role == Role.UNKNOWN}


def bearing_on(guard: Guard, forms: Iterable[Form]) -> Guard:
    """A weaker guard, without what is only about other unknowns."""
    wanted, kept = _unknowns(forms), []
    for condition in reversed(guard[-4 * MAX_CONDITIONS :]):
        own = _unknowns(forms_in(condition))
        if not own or own & wanted:
            kept.append(condition)
            wanted |= own
    return tuple(reversed(kept[:MAX_CONDITIONS]))
