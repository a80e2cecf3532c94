"""What comes before a program's first step: its variables, and the checks that its arguments decide."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NoReturn

from krn.backends.errors import LaunchError
from krn.compiler.boxes import Shape
from krn.compiler.program import host
from krn.compiler.program.calls import Calls, extent
from krn.compiler.program.guards import message_of
from krn.dsl.layout import pack
from krn.runtime.programs.frames import Frame, Queue
from krn.runtime.programs.interpreter import Interpreter
from krn.runtime.programs.linking import Variables, is_integral


class Start:
    def __init__(self, calls: Calls, title: str) -> None:
        self._title, self._checks = title, Interpreter(calls, {}).block(calls.program.checks)
        self._has_lines = calls.program.keyword == "program"
        self._constants = {
            own.name: own.value if is_integral(own.type) else pack(own.value, own.type)
            for own in calls.program.constants
        }

    def variables(self, arguments: Variables, shapes: Mapping[str, Shape]) -> Variables:
        extents = {extent(name, axis): length for name, shape in shapes.items() for axis, length in enumerate(shape)}
        return arguments | self._constants | extents

    def check(self, variables: Variables) -> None:
        """Raises `LaunchError`, or `KeyError` for a variable that is missing."""
        self._checks(Frame(dict(variables), None, Queue(), self._refuse))  # type: ignore[arg-type]

    def _refuse(self, guard: host.Guard, variables: Variables) -> NoReturn:
        where = f", at line {guard.span.line}" * self._has_lines
        raise LaunchError(f"{self._title}: {message_of(guard, variables)}{where}")
