"""The report of a failed check."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from krn.dsl.errors import KrnError

Point = tuple[int, ...]


@dataclass(eq=False, repr=False, kw_only=True)
class KernelFault(KrnError):
    """A check failed, in a kernel or on the host. What does not apply to its kind is None."""

    kind: str
    message: str
    kernel: str | None = None
    name: str | None = None  # of the accessor, array or buffer
    access: str | None = None
    index: Point | None = None
    shape: Point | None = None
    item: Point | None = None
    file: str | None = None
    line: int | None = None
    column: int | None = None
    count: int = 1  # work-items that faulted
    rank: int = 0
    device: str | None = None
    other_item: Point | None = None  # a race's other party
    other_access: str | None = None
    other_line: int | None = None
    other_column: int | None = None
    loops: dict[str, int] | None = None  # in a program: the variables of the enclosing `for` loops
    excerpt: str = ""
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """All the fields, fit for `json.dumps`."""
        return asdict(self)

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> KernelFault:
        restored: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
        }
        return KernelFault(**restored)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(KernelFault, **self.to_dict()), ()

    def __str__(self) -> str:
        notes = list(self.notes)
        if self.item is not None:
            others = self.count - 1
            more = f"; {others} more work-item{'s' * (others > 1)} faulted" if others else ""
            notes.insert(0, f"work-item {self.item} on rank {self.rank}, {self.device}{more}")
        gutter = " " * len(f" {self.line or 1}")
        lines = [f"fault[{self.kind}]: {self.message}", self.excerpt, *(f"{gutter} = {note}" for note in notes)]
        return "\n".join(filter(None, lines))

    def __repr__(self) -> str:
        return f"<KernelFault [{self.kind}]: {self.message}>"
