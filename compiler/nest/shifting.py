"""Fuses the stages that update one array at constant distances, so that it passes through the cache once.

    stage a over i:     s[i] += f(i)
    stage b over i:     s[i + 1] += g(i)

    stage a over m:     if m < N { s[m] += f(m) }  if m >= 1 { s[m] += g(m - 1) }

Each element still takes its updates in the order of the stages.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import groupby

from krn.compiler import build, ir
from krn.compiler.linear import expression, linear
from krn.compiler.nest.effects import has_loop, writes_in
from krn.compiler.nest.model import Axis, Stage, Temporary
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import MemoryAccess, clone, rewrite, variables_in


def _shifts(stage: Stage) -> tuple[Hashable, dict[ir.Var, int]] | None:
    """Where its points store but for constants, and each axis's constant."""
    pattern, shifts = set[Hashable](), dict[ir.Var, int]()
    for place in (store.place for store in writes_in(stage.body)):
        for position, form in enumerate(map(linear, place.indices)):
            for axis in (axis for axis in stage.axes if axis.var in variables_in(*form.terms)):
                others = variables_in(*form.without(axis.var).terms) & {own.var for own in stage.axes}
                if (
                    others
                    or form.coefficient(axis.var) != 1
                    or shifts.setdefault(axis.var, form.constant) != form.constant
                ):
                    return None
                pattern.add((place.memory, position, form - form.constant))
        if isinstance(place.memory, Temporary):
            return None
    is_plain = stage.axes and len(shifts) == len(stage.axes) and not has_loop(stage.body)
    box = tuple((axis.var, axis.begin, axis.end) for axis in stage.axes)
    return ((box, frozenset(pattern)), shifts) if is_plain else None


def fuse_shifted(stages: Sequence[Stage]) -> list[Stage]:
    """For stages that load nothing that another stores, but for the elements that they update."""
    found = [(stage, *(_shifts(stage) or (number, {}))) for number, stage in enumerate(stages)]
    groups = ([(stage, shifts) for stage, _, shifts in group] for _, group in groupby(found, lambda own: own[1]))
    return [_fused(group) if len(group) > 1 else group[0][0] for group in groups]


def _fused(group: list[tuple[Stage, dict[ir.Var, int]]]) -> Stage:
    first, wider, body = group[0][0], dict[Axis, Axis](), list[ir.Statement]()
    for axis in first.axes:
        low, high = (extreme(shifts[axis.var] for _, shifts in group) for extreme in (min, max))
        begin, end = build.add(axis.begin, low), build.add(axis.end, high)
        domain = build.add(axis.domain[0], low), build.add(axis.domain[1], high)
        wider[axis] = Axis(replace(axis.var), begin, end, domain, axis.sources)

    def tidied(access: ir.Statement) -> ir.Block:
        if not isinstance(access, MemoryAccess):
            return (access,)
        indices = tuple(expression(linear(index)) for index in access.place.indices)
        return (replace(access, place=replace(access.place, indices=indices)),)

    for stage, shifts in group:
        values = {axis.var: build.sub(new.var, shifts[axis.var]) for axis, new in wider.items()}
        tests = []
        for axis, new in wider.items():
            tests += [build.op("ge", values[axis.var], axis.begin)] * (
                build.add(axis.begin, shifts[axis.var]) != new.begin
            )
            tests += [build.op("lt", values[axis.var], axis.end)] * (build.add(axis.end, shifts[axis.var]) != new.end)
        body.append(ir.If(build.all_of(tests), rewrite(clone(stage.body, values), tidied)))
    return Stage(first.name, tuple(wider.values()), simplify_block(tuple(body)))
