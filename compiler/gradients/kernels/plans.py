"""A list of stages with its temporaries, while it is being written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.model import Range, Stage, Storage, is_private, over_elements, storage
from krn.compiler.gradients.kernels.parts import Part, on_free_axes, over_part
from krn.compiler.gradients.kernels.slopes import plain
from krn.compiler.lowering.values import Path, each_scalar, scalar_at
from krn.compiler.passes.dead_code import remove_dead_code
from krn.compiler.program.trees import unused_name
from krn.compiler.traverse import MemoryAccess, accesses_in, rewrite, rewrite_expressions, used_in, variables_in
from krn.compiler.writer import Writer
from krn.dsl.types import ElementType, Scalar


class Measure(NamedTuple):
    """The host waits for a temporary without axes, which gives a size."""

    size: ir.Var
    cell: ir.Memory


class Strips(NamedTuple):
    """The host runs the steps for each strip `first..last` of a range. The last strip may pass its end."""

    first: ir.Var
    last: ir.Var
    begin: ir.Expr
    end: ir.Expr
    length: ir.Expr
    steps: tuple[Step, ...]


Step: TypeAlias = Stage | Measure | Strips


@dataclass
class Plan:
    name: str  # of the user's kernel
    taken: set[str]
    steps: list[Step] = field(default_factory=list)
    temporaries: dict[str, ir.Memory] = field(default_factory=dict)  # each starts as zeros

    def copy(self) -> Plan:
        return Plan(self.name, set(self.taken), list(self.steps), dict(self.temporaries))

    def fresh(self, name: str) -> str:
        self.taken.add(name := unused_name(name, self.taken))
        return name

    def buffer(self, name: str, element: ElementType, extents: Sequence[ir.Expr]) -> ir.Memory:
        return ir.Memory(self.fresh(name), ir.Space.BUFFER, element, tuple(extents), build.dense_strides(extents))

    def temporary(self, name: str, element: ElementType, extents: Sequence[ir.Expr]) -> ir.Memory:
        memory = self.buffer(name, element, extents)
        self.temporaries[memory.name] = memory
        return memory

    def launch(self, domain: Sequence[Range], body: ir.Block) -> None:
        self.steps.append(Stage(self.name, tuple(domain), body))

    def for_each_scalar(self, memory: ir.Memory, action: Callable[[Writer, ir.Place, Scalar], object]) -> None:
        self.steps.append(elementwise(self.name, memory, action))

    def fill(self, memory: ir.Memory) -> None:
        self.for_each_scalar(memory, lambda out, place, type_: out.emit(ir.Store(place, build.const(0, type_))))

    def copy_of(self, memory: ir.Memory, part: Part = ()) -> ir.Memory:
        """Of all of it, by default. That of a part which does not exist has zeros."""
        part = part or (None,) * len(memory.extents)
        copy = self.temporary(memory.name, memory.element, on_free_axes(part, memory.extents))
        out, (domain, indices, exists) = Writer(), over_part(memory, part)

        def copied(path: Path) -> None:
            value = out.load(memory.name, scalar_at(memory.element, path), ir.Place(memory, indices, path, exists))
            out.emit(ir.Store(ir.Place(copy, on_free_axes(part, indices), path), value))

        each_scalar(out, memory.element, copied)
        self.launch(domain, out.draft.block)
        return copy

    def live_steps(self) -> tuple[Step, ...]:
        """Without `linearised`, and without all that only leads to a temporary which nothing loads."""
        return self._live(self.steps, set(), set())

    def _live(self, given: Sequence[Step], live: set[Storage], sizes: set[ir.Var]) -> tuple[Step, ...]:
        steps = list[Step]()
        for step in reversed(given):
            if isinstance(step, Measure):
                live |= {step.cell.name} if step.size in sizes else set()
                steps += [step] * (step.size in sizes)
            elif isinstance(step, Strips):
                steps.append(step._replace(steps=self._live(step.steps, live, sizes)))
            elif body := self._live_part(rewrite_expressions(step.body, plain), live):
                extents = (extent for own in accesses_in(body) for extent in own.place.memory.extents)
                sizes |= used_in(body) | variables_in(*extents)
                steps.append(replace(step, body=body))
        return tuple(reversed(steps))

    def _live_part(self, body: ir.Block, live: set[Storage]) -> ir.Block:
        def is_dead(statement: ir.Statement) -> bool:
            if not isinstance(statement, MemoryAccess) or isinstance(statement, ir.Load):
                return False
            memory = statement.place.memory
            is_own = memory.space == ir.Space.LOCAL or (
                memory.space == ir.Space.BUFFER and memory.name in self.temporaries
            )
            return is_own and storage(memory) not in live

        if all(isinstance(own, ir.Load) or is_private(own.place.memory) or is_dead(own) for own in accesses_in(body)):
            return ()
        while True:
            kept = remove_dead_code(rewrite(body, lambda statement: () if is_dead(statement) else (statement,)))
            loaded = {storage(own.place.memory) for own in accesses_in(kept) if isinstance(own, ir.Load)}
            is_complete = not any(is_dead(own) and storage(own.place.memory) in loaded for own in accesses_in(body))
            live |= loaded
            if is_complete:
                return kept


def elementwise(name: str, memory: ir.Memory, action: Callable[[Writer, ir.Place, Scalar], object]) -> Stage:
    out, (domain, indices) = Writer(), over_elements(memory)
    each_scalar(
        out, memory.element, lambda path: action(out, ir.Place(memory, indices, path), scalar_at(memory.element, path))
    )
    return Stage(name, domain, out.draft.block)


def replayed(body: ir.Block, change: Callable[[MemoryAccess], ir.Block] = lambda _: ()) -> ir.Block:
    """What a work-item computes, with no barrier. `change` says what to do in the place of a write to a buffer."""

    def quiet(statement: ir.Statement) -> ir.Block:
        if isinstance(statement, ir.Barrier | ir.Collective):
            return ()
        if not isinstance(statement, MemoryAccess) or is_private(statement.place.memory):
            return (statement,)
        if statement.place.memory.space == ir.Space.LOCAL or isinstance(statement, ir.Atomic):
            return ()
        return (statement,) if isinstance(statement, ir.Load) else change(statement)

    return rewrite(body, quiet)
