"""What the passes of one program's fusion share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from krn.compiler.formula import Formula, names_in
from krn.compiler.instance import Instance
from krn.compiler.program import host
from krn.compiler.program.facts import joined
from krn.compiler.program.fusion.binding import BoundLaunch, Names, bind
from krn.compiler.program.fusion.kernels import Assembled
from krn.compiler.program.fusion.target import Target
from krn.compiler.program.trees import unused_name
from krn.dsl.types import ElementType


class Context:
    def __init__(self, program: host.Program, kernels: Sequence[Instance], target: Target) -> None:
        self.program, self.target, self.names = program, target, Names(program.signature.symbols)
        self.kernels = list(kernels)  # the program's own keep their numbers
        self.temporaries = {own.name: own for own in program.temporaries}
        self.notes: list[host.Note] = []
        self.surveys: set[int] = set()  # the kernels that inspect data for a pipeline
        self.remainders: set[Formula] = set()  # the begins of the loops that take what turns tiling has left
        self.shadow_bytes: list[Formula] = []  # of the memory that only the fused program needs
        self._conditions: list[Formula] = []
        self._fixed = {own.name for own in (*program.signature.parameters, *program.constants)}
        self._fixed |= set(program.signature.symbols)
        variables = (own for own in host.walk(program.body) if isinstance(own, host.Set | host.Fetch | host.For))
        self._taken = self._fixed | set(self.temporaries) | {own.name for own in variables}

    def bind(self, launch: host.Launch, kept: frozenset[int] | None = None) -> BoundLaunch:
        """Raises `Refused`. Each call gives new variables."""
        return bind(launch, self.kernels[launch.kernel], self.names, kept)

    def fresh(self, name: str) -> str:
        """For a variable of the host."""
        self._taken.add(name := unused_name(name, self._taken))
        return name

    def temporary(self, label: str, element: ElementType, axes: int, is_cell: bool = False) -> str:
        name = self.fresh(label)
        self.temporaries[name] = host.Temporary(name, label, element, axes, is_cell)
        return name

    def add(self, instance: Instance) -> int:
        self.kernels.append(instance)
        return len(self.kernels) - 1

    def launch(self, made: Assembled, instance: Instance, like: host.Launch) -> host.Launch:
        """Adds a kernel, which `instance` has analysed."""
        return host.Launch(self.add(instance), made.scalars, made.operands, like.span, like.loops)

    def is_fixed(self, *formulas: Formula) -> bool:
        """Whether the program's arguments decide them."""
        return names_in(*formulas) <= self._fixed

    def assume(self, conditions: Iterable[Formula]) -> Formula:
        """Gives what the host must still test where the launch stands.

        A condition of the arguments alone is tested once for the call, which is not fused at all if it fails.
        """
        left: list[Formula] = []
        for condition in conditions:
            (self._conditions if self.is_fixed(condition) else left).append(condition)
        return joined("and", left)

    def note(self, line: int, text: str, is_fused: bool = False) -> None:
        self.notes.append(host.Note(line, text, is_fused))

    def finished(self, body: host.Block) -> host.Program:
        return replace(
            self.program,
            kernels=tuple(own.signature for own in self.kernels),
            temporaries=tuple(self.temporaries.values()),
            body=_distinct(body),
            applies=joined("and", self._conditions),
            notes=tuple(sorted(dict.fromkeys(self.notes), key=lambda note: note.line)),
        )


def _distinct(block: host.Block) -> host.Block:
    """Whoever runs a program tells its statements apart by their identity."""
    return tuple(replace(host.map_blocks(own, _distinct)) for own in block)


def either(condition: Formula, fused: host.Block, plain: host.Block) -> host.Block:
    return fused if condition == 1 else plain if condition == 0 else (host.If(condition, fused, plain),)
