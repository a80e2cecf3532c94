"""Inverts the index of an update: which variables tell its element, and which run over that element's terms.

| Update | Axes | Folded over |
|---|---|---|
| `s[j] += a[i, j]` | `j` | `i` |
| `s[n / W] += a[n]` | `q` | `r`, where `n = q * W + r` |
| `y[2 * i + k] += x[i] * w[k]` | `m` | the `i` for which `k = m - 2 * i` is in its range |
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from krn.compiler import build, ir
from krn.compiler.analysis.injective import Injectivity
from krn.compiler.intervals import interval, launch_limits
from krn.compiler.linear import Linear, expression, linear
from krn.compiler.nest.model import Axis, Bounds, Refused, domain_axes
from krn.compiler.passes.trips import has_step
from krn.compiler.reductions.sites import Indices, Site
from krn.compiler.traverse import subexpressions, substitute, transform, variables_in
from krn.dsl.types import I64

SHORT = 16  # a constant range up to this length is unrolled
_NOT_AFFINE = "its index is not affine"


@dataclass(frozen=True)
class Change:
    """What becomes of an axis of the domain, or of a loop around the update."""

    counter: ir.Var | None = None  # of the loop that is left, over an element's terms
    bounds: Bounds = (build.ZERO, build.ZERO)
    value: ir.Expr | None = None  # of the old variable, unless that is the counter or an axis
    guards: tuple[bool, bool] = (False, False)  # whether the old variable may pass the begin, and the end, of its range
    # Ranks that cut the old range at multiples of this share no term, or no step of the counter. None if none will do.
    quantum: ir.Expr | None = build.ONE


@dataclass(frozen=True)
class Inversion:
    axes: tuple[Axis, ...]  # each point has an element of its own
    changes: Mapping[ir.Var, Change]  # a loop that is not here runs over terms as it is
    indices: tuple[ir.Expr, ...] = field(compare=False)  # in terms of the axes

    @property
    def is_skewed(self) -> bool:
        return any(change.quantum is None for change in self.changes.values())


class Inverter:
    """Like updates get the same axes, so that they can share a stage."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self._kernel, self.indices, self._limits = kernel, Indices(kernel), launch_limits(kernel)
        self.domain = domain_axes(kernel)
        self._axes: dict[Hashable, Axis] = {axis.var: axis for axis in self.domain}

    def invert(self, site: Site) -> Inversion:
        """Raises `Refused`."""
        assert isinstance(site.statement, ir.Reduce)
        loops = {loop.var: loop for loop in site.loops if isinstance(loop, ir.For) and loop.var.type == I64}
        if len(loops) < len(site.loops):
            raise Refused("it is inside a `while`")
        indices, order = self.indices.of(site.statement), [*(axis.var for axis in self.domain), *loops]
        if not variables_in(*indices) <= {*order, *self._kernel.scalars}:
            raise Refused(_NOT_AFFINE)
        changes, axes = dict[ir.Var, Change](), dict[ir.Var, Axis]()
        for var in [var for var in order if var in variables_in(*indices)]:
            axis, is_exact = self._range(var, loops)
            if length := self._divisor(indices, axis):
                indices = self._split(indices, axis, length, changes, axes)
                changes[var] = changes[var] if is_exact else replace(changes[var], guards=(True, True))
            else:
                changes[var], axes[var] = Change(guards=(not is_exact,) * 2), axis
        for position in range(len(indices)):
            if not self.are_apart(_used(axes, indices[position : position + 1]), [indices[position : position + 1]]):
                indices = self._skew(indices, position, loops, order, changes, axes)
        if not self.are_apart(used := _used(axes, indices), [indices]):
            raise Refused(_NOT_AFFINE)
        return Inversion(used, changes, indices)

    def are_apart(self, axes: Sequence[Axis], places: Sequence[Sequence[ir.Expr]]) -> bool:
        """Whether no two points of the axes share an element, at any of these indices."""
        memory = self._kernel.buffers[0]
        positions = tuple(ir.Axis(axis.var, *axis.domain, *axis.tile, *axis.tile) for axis in axes)
        injectivity = Injectivity(replace(self._kernel, axes=positions, group=None, body=()))
        return injectivity.holds_for([ir.Place(memory, tuple(indices)) for indices in places])

    def _axis(self, key: Hashable, make: Callable[[], Axis]) -> Axis:
        return self._axes[key] if key in self._axes else self._axes.setdefault(key, make())

    def _bounds(self, begin: ir.Expr, end: ir.Expr) -> Bounds:
        is_ordered = interval(begin, self._limits)[1] <= interval(end, self._limits)[0]
        return begin, end if is_ordered else build.op("max", begin, end)

    def _range(self, var: ir.Var, loops: Mapping[ir.Var, ir.For]) -> tuple[Axis, bool]:
        """An axis that holds all of a variable's values, and whether it holds no others."""
        if var not in loops:
            return self._axes[var], True
        begin, end = (self.indices.inlined(bound) for bound in (loops[var].begin, loops[var].end))
        fixed = [self.indices.are_fixed(bound) for bound in (begin, end)]
        if has_step(end) or not any(fixed):  # the box around a band would be almost empty
            raise Refused(f"loop {var.name} has a step, or both of its bounds move")
        bounds = self._bounds(self._extreme(linear(begin), loops, -1), self._extreme(linear(end), loops, 1))
        return self._axis(var, lambda: Axis(var, *bounds, bounds)), all(fixed)

    def _extreme(self, form: Linear[ir.Expr], loops: Mapping[ir.Var, ir.For], sign: int) -> ir.Expr:
        """The greatest value, or with a negative sign the least."""
        result = Linear[ir.Expr]({}, form.constant)
        for term, factor in form.terms.items():
            if isinstance(term, ir.Var) and (term in loops or term in self._axes):
                axis = self._range(term, loops)[0]
                result += (linear(axis.end) - 1 if factor * sign > 0 else linear(axis.begin)) * factor
            elif self.indices.are_fixed(term):
                result += Linear({term: factor})
            else:
                raise Refused(_NOT_AFFINE)
        return expression(result)

    def _divisor(self, indices: Sequence[ir.Expr], axis: Axis) -> ir.Expr | None:
        for node in (node for index in indices for node in subexpressions(index)):
            if isinstance(node, ir.Op) and node.name in ("div", "mod") and node.args[0] is axis.var:
                is_count = (build.integer_value(node.args[1]) or 0) > 0 or node.args[1] in self._kernel.sizes
                return node.args[1] if is_count and axis.domain[0] == build.ZERO else None
        return None

    def _split(
        self,
        indices: tuple[ir.Expr, ...],
        axis: Axis,
        length: ir.Expr,
        changes: dict[ir.Var, Change],
        axes: dict[ir.Var, Axis],
    ) -> tuple[ir.Expr, ...]:
        """Takes a variable apart into its quotient and its remainder."""
        rows = build.op("div", axis.begin, length), build.pieces(axis.end, length)
        all_rows, columns = (build.ZERO, build.pieces(axis.domain[1], length)), (build.ZERO, length)
        outer = self._axis(
            (axis, "div", length), lambda: Axis(ir.Var(f"{axis.name}.outer", I64), *rows, all_rows, axis.sources)
        )
        inner = self._axis((axis, "mod", length), lambda: Axis(ir.Var(f"{axis.name}.inner", I64), *columns, columns))
        halves: dict[ir.Expr, ir.Expr] = {
            ir.Op("div", (axis.var, length), I64): outer.var,
            ir.Op("mod", (axis.var, length), I64): inner.var,
        }
        first = build.mul(outer.var, length)
        whole = build.add(first, inner.var)
        indices = tuple(
            substitute(transform(index, lambda node: halves.get(node, node)), {axis.var: whole}) for index in indices
        )
        used, change = variables_in(*indices), Change(value=whole, guards=(True, True))
        if outer.var not in used:
            change = replace(change, counter=outer.var, bounds=rows, guards=(False, True), quantum=length)
        elif inner.var not in used:
            is_short = (build.integer_value(length) or SHORT + 1) <= SHORT
            end = length if is_short else build.op("min", length, build.sub(axis.end, first))
            change = replace(
                change, counter=inner.var, bounds=(build.ZERO, end), guards=(False, is_short), quantum=length
            )
        changes[axis.var] = change
        axes |= {outer.var: outer, inner.var: inner}
        return indices

    def _skew(
        self,
        indices: tuple[ir.Expr, ...],
        position: int,
        loops: Mapping[ir.Var, ir.For],
        order: Sequence[ir.Var],
        changes: dict[ir.Var, Change],
        axes: dict[ir.Var, Axis],
    ) -> tuple[ir.Expr, ...]:
        """Makes an axis of `factor * outer + sign * inner`. One of the two runs over its terms, and tells the other."""
        form, others = linear(indices[position]), (*indices[:position], *indices[position + 1 :])
        pair = [var for var in order if var in form.terms]
        offset = Linear({term: factor for term, factor in form.terms.items() if term not in pair}, form.constant)
        if len(pair) != 2 or variables_in(*others) & {*pair} or not self.indices.are_fixed(*offset.terms):
            raise Refused(_NOT_AFFINE)
        if pair[1] not in loops and abs(form.terms[pair[1]]) != 1:
            pair.reverse()
        (outer, inner), direction = pair, 1 if form.terms[pair[0]] > 0 else -1
        factor, sign = (form.terms[var] * direction for var in pair)
        if abs(sign) != 1:
            raise Refused(_NOT_AFFINE)
        moving = Linear[ir.Expr]({outer: factor, inner: sign})
        bounds = self._bounds(self._extreme(moving, loops, -1), self._extreme(moving + 1, loops, 1))
        axis = self._axis(moving, lambda: Axis(ir.Var(f"{outer.name}+{inner.name}", I64), *bounds, bounds))
        axes[axis.var] = axis
        if factor == 1 and outer not in loops and inner in loops and not any(changes[inner].guards):
            # A work-item's loop is taken to be a short filter. With fixed bounds, it suits lanes along the new axis.
            value = expression(Linear({axis.var: 1, inner: -sign}))
            changes[outer] = Change(inner, (axes[inner].begin, axes[inner].end), value, (True, True), quantum=None)
        else:
            low, high = (self._extreme(Linear({inner: sign}), loops, side) for side in (-1, 1))
            whole = loops.get(outer, axes[outer])
            first = build.op("div", build.add(build.sub(axis.var, high), factor - 1), factor)
            last = build.op("div", build.sub(axis.var, low), factor)
            steps = build.op("max", whole.begin, first), build.op("min", whole.end, build.add(last, 1))
            value = expression(Linear({axis.var: sign, outer: -sign * factor}))
            changes[outer] = Change(outer, steps, quantum=None)
            changes[inner] = replace(changes[inner], value=value, quantum=None)
        return (*indices[:position], expression(offset + Linear({axis.var: direction})), *indices[position + 1 :])


def _used(axes: Mapping[ir.Var, Axis], indices: Sequence[ir.Expr]) -> tuple[Axis, ...]:
    """In the order in which the indices name them."""
    nodes = (node for index in indices for node in subexpressions(index))
    return tuple(dict.fromkeys(axes[node] for node in nodes if isinstance(node, ir.Var) and node in axes))
