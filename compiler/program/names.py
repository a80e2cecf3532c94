"""What the passes know of a program's variables and accessors, beside its tree."""

from __future__ import annotations

from dataclasses import dataclass, field

from krn.compiler.program import trees
from krn.compiler.program.trees import Named
from krn.dsl import tree
from krn.dsl.checker.launches import cell_for
from krn.dsl.source import Span


@dataclass
class Names:
    symbols: set[tree.Variable] = field(default_factory=set)  # its own, and those of the inlined programs
    parameters: set[tree.Variable] = field(default_factory=set)  # the same for value parameters
    cells: dict[tree.Accessor, None] = field(default_factory=dict)  # they have no `Buffer` statement
    bases: dict[tree.Accessor, tree.Accessor] = field(default_factory=dict)  # of aliases and spans
    slices: set[tree.Accessor] = field(default_factory=set)  # the aliases of a part of a buffer
    programs: dict[tree.Program, None] = field(default_factory=dict)  # the outermost first

    def cell(self, variable: tree.Variable) -> tree.Accessor:
        self.cells[cell := cell_for(variable)] = None
        return cell

    def program_at(self, span: Span) -> str:
        """The name of the program whose text holds it."""
        before = (own for own in self.programs if own.span.source is span.source and _start(own.span) <= _start(span))
        return max(before, key=lambda own: _start(own.span), default=next(iter(self.programs))).name

    def root(self, name: Named) -> Named:
        while isinstance(name, tree.Accessor) and name in self.bases:
            name = self.bases[name]
        return name

    def roots(self, root: object) -> set[Named]:
        return set(map(self.root, trees.names_in(root)))


def _start(span: Span) -> tuple[int, int]:
    return span.line, span.column
