"""Which accessors an inspector can list, and in what order.

`x[columns[k]] for k in starts[i]..starts[i + 1]` has two levels: one lists `columns`, and once ranks have fetched those
elements, the next lists `x`.

Conditions on floats and on gathered elements are left out where no index needs them. They often change in each step,
as the test against a cut-off does, while the lists could stay.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import product
from math import prod

from krn.compiler import arguments, build, ir
from krn.compiler.analysis.model import Access, Model
from krn.compiler.analysis.terms import Role
from krn.compiler.inspection.slicing import Relaxed, sliced, touches_in
from krn.compiler.inspection.touches import Touch, fields_of, mark
from krn.compiler.passes.updates import accesses_with_updates
from krn.compiler.reductions.methods import Methods
from krn.compiler.signature import AccessorParameter, Indirection, Signature, Variant
from krn.compiler.traverse import (
    MemoryAccess,
    accesses_in,
    assigned_in,
    blocks_of,
    defined_by,
    exits_of,
    used_in,
    walk,
    without_lines,
)
from krn.dsl.layout import scalars_in

_UNKNOWN = "its index depends on an atomic, on local memory, on a float sum, or on what other work-items store"
_CYCLIC = "its index follows a chain of its own elements"
_ORDERED = "its updates are added up in a fixed order"


def irregular_axes(model: Model, signature: Signature) -> dict[str, dict[int, int]]:
    """By accessor: the sites that no box describes, and up to which axis data gives their indices."""
    accessors = {own.name: own for own in signature.accessors if own.mode != "push" and own.dims}
    found: dict[str, dict[int, int]] = {}
    for access in model.accesses:
        if access.memory in model.extents and (accessor := accessors.get(access.memory.name)):
            axes = max(_data_axes(model, access), bool(accessor.window_inputs))
            if axes:
                sites = found.setdefault(accessor.name, {})
                sites[access.site] = max(axes, sites.get(access.site, 0))
    return found


def _data_axes(model: Model, access: Access) -> int:
    for axis in reversed(range(len(access.indices))):
        if any(own.role == Role.UNKNOWN and own.is_data for own in model.sources([access.indices[axis]])):
            return axis + 1
    return 0


class Levels:
    def __init__(self, kernel: ir.Kernel, signature: Signature, model: Model, methods: Methods) -> None:
        """The kernel is prepared, and touches its windows from data; see `lower`."""
        self.kernel, self._signature = kernel, signature
        self._irregular = irregular_axes(model, signature)
        self._accesses = {name: [own for own in model.accesses if own.memory.name == name] for name in self._irregular}
        self._scattered = {
            name
            for name, accesses in self._accesses.items()
            if any(own.kind != "load" and own.site in self._irregular[name] for own in accesses)
        }
        self._listed = {
            name: {own.site for own in self._accesses[name]} if name in self._scattered else set(sites)
            for name, sites in self._irregular.items()
        }
        self._obstacles = dict.fromkeys({*methods.binned, *methods.direct, *methods.folded}, _ORDERED)
        after_stores = {own.site for own in model.accesses if own.may_follow_store}
        self._marked = mark(kernel, self._listed, self._irregular, after_stores)
        self._uncertain: set[int] = set()
        self._body = self._known_ahead()
        self._levels: list[tuple[set[int], ir.Block]] = []  # each one's touches, and all that can be known by then
        self._order()

    def _is_inspected(self, touch: int) -> bool:
        return self._marked.touches[touch] not in self._obstacles

    def _known_ahead(self) -> ir.Block:
        marked = self._marked
        passed = {name for name, _ in arguments.block_of(self._signature, Variant()).fields[1:]}
        passed -= {arguments.capacity(own.name) for own in self._signature.accessors}
        relaxed = Relaxed(
            marked.body, [*marked.unknown, *(own for own in self.kernel.scalars if own.name not in passed)]
        )
        self._obstacles = {marked.touches[own]: _UNKNOWN for own in relaxed.lost} | self._obstacles
        self._uncertain |= relaxed.uncertain
        body = sliced(relaxed.body, lambda touch: self._is_inspected(touch.number))
        optional: dict[Hashable, list[ir.Var]] = {}
        for load in accesses_in(body):
            if not isinstance(load, ir.Load) or load.place.memory.space != ir.Space.BUFFER:
                continue
            if (is_gathered := load.var in marked.gathered) or load.var.type.is_float:
                optional.setdefault((load.place.memory, fields_of(load.place), is_gathered), []).append(load.var)
        for loads in optional.values():
            if not (relaxed := Relaxed(body, loads)).lost and _endings(relaxed.body) == _endings(body):
                self._uncertain |= relaxed.uncertain
                body = sliced(relaxed.body, lambda _: True)
        return body

    def _without(self, touches: Collection[int]) -> Relaxed:
        """The body as long as the elements of some touches are yet to be fetched."""
        gathered = self._marked.gathered.items()
        return Relaxed(self._body, [var for var, own in gathered if any(touch in touches for touch in own)])

    def _order(self) -> None:
        pending = {touch.number for touch in touches_in(self._body)}
        while pending:
            relaxed = self._without(pending)
            if ready := pending - relaxed.lost:
                self._levels.append((ready, relaxed.body))
                self._uncertain |= ready & relaxed.uncertain
                pending = pending - ready
                continue
            spoilt = {touch: self._without([touch]).lost for touch in sorted(pending)}
            cyclic = [touch for touch, lost in spoilt.items() if touch in lost] or [
                own for own in spoilt if spoilt[own]
            ]
            self._obstacles[self._marked.touches[cyclic[0]]] = _CYCLIC
            pending = set(filter(self._is_inspected, pending))

    def body_of(self, level: int, names: Collection[str]) -> ir.Block:
        touches, body = self._levels[level]
        return sliced(body, lambda touch: touch.number in touches and touch.place.memory.name in names)

    def indirections(self) -> dict[str, Indirection]:
        return {own.name: self._described(own) for own in self._signature.accessors if own.name in self._irregular}

    def _described(self, accessor: AccessorParameter) -> Indirection:
        name, irregular = accessor.name, frozenset(self._irregular[accessor.name])
        if name in self._obstacles:
            return Indirection(irregular, self._obstacles[name])
        body = sliced(self._body, lambda touch: touch.place.memory.name == name)
        touches = {touch.number for touch in touches_in(body)}
        loaded = {own.place.memory for own in accesses_in(body) if isinstance(own, ir.Load)}
        used = used_in(body)
        scalars = {own.name for own in self.kernel.scalars if own in used}
        accesses = [own for own in accesses_with_updates(self.kernel) if _is_to(own, name)]
        axes, may_stray = max(self._irregular[name].values()), _may_stray(body) and not accessor.window_inputs
        is_exact = self._uncertain.isdisjoint(touches) and not (may_stray or accessor.window_inputs)
        updates = _updates(accesses, [()] * len(accesses)) if name in self._scattered else ()
        columns = _columns(accessor, accesses) if updates is None else None
        return Indirection(
            irregular,
            listed=frozenset(self._listed[name]),
            scatters=name in self._scattered,
            axes=axes,
            levels=tuple(level for level, (own, _) in enumerate(self._levels) if own & touches),
            inputs=frozenset(own.name for own in loaded if own.space == ir.Space.BUFFER),
            scalars=frozenset(scalars | {own.name for own in loaded if own.space == ir.Space.ARGUMENT}),
            uses_floats=any(var.type.is_float for var in used),
            may_stray=may_stray,
            updates=updates if columns is None else _updates(accesses, columns),
            by_column=columns is not None,
            overwrites=is_exact and _overwrites(self.kernel.body, accessor, accesses),
        )


def _is_to(access: MemoryAccess, name: str) -> bool:
    return access.place.memory.name == name and access.place.memory.space == ir.Space.BUFFER


def _endings(body: ir.Block) -> list[int]:
    """How many ways out each `while` has."""
    loops = (loop.body for loop in walk(body) if isinstance(loop, ir.Loop))
    return [sum(isinstance(own, ir.Exit) and own.label in exits_of(loop) for own in walk(loop)) for loop in loops]


def _may_stray(body: ir.Block) -> bool:
    """Whether the touches could change if a fault ended a loop early; see `checks.spinning`."""
    scopes = (own for own in walk(body) if isinstance(own, ir.Scope))
    breaks = {own.label: own.body[0] for own in scopes if len(own.body) == 1}
    for loop in (own for own in walk(body) if isinstance(own, ir.For | ir.Loop)):
        inside = list(walk(loop.body))
        arrays = {own.place.memory for own in inside if isinstance(own, ir.Store) and not isinstance(own, Touch)}
        if (
            assigned_in(loop.body) - set(map(defined_by, inside))
            or arrays - {own.memory for own in inside if isinstance(own, ir.Allocate)}
            or any(breaks.get(label) is not loop for label in exits_of(loop.body))
        ):
            return True
    return False


def _columns(accessor: AccessorParameter, accesses: Sequence[MemoryAccess]) -> list[tuple[str, ...]] | None:
    """If constants index the short last axes, their elements are as distinct as a struct's fields."""
    first = len(accessor.dims) - accessor.whole_axes
    rows = product(*(map(build.const, range(dim)) for dim in accessor.dims[first:] if isinstance(dim, int)))
    numbers: dict[tuple[ir.Expr, ...], int] = {indices: number for number, indices in enumerate(rows)}
    found = [numbers.get(tuple(access.place.indices[first:])) for access in accesses]
    return None if None in found else [(str(number),) for number in found]


def _updates(
    accesses: Sequence[MemoryAccess], columns: Sequence[tuple[str, ...]]
) -> tuple[tuple[tuple[str, ...], str], ...] | None:
    """See `Indirection.updates`."""
    kinds: dict[tuple[str, ...], set[str | None]] = {}
    for access, column in zip(accesses, columns, strict=True):
        op = access.op if isinstance(access, ir.Atomic | ir.Reduce) else None
        kinds.setdefault(column + fields_of(access.place), set()).add(op)
    updated = {path: ops for path, ops in kinds.items() if ops != {None}}
    if any(len(ops) > 1 or not ops <= ir.UPDATE_OPERATORS for ops in updated.values()):
        return None
    return tuple((path, str(op)) for path, (op,) in updated.items())


def _overwrites(body: ir.Block, accessor: AccessorParameter, accesses: Sequence[MemoryAccess]) -> bool:
    """Whether it is only stored to, outside loops, and always a whole row of its short last axes at a time."""
    axes = len(accessor.dims) - accessor.whole_axes
    scalars = scalars_in(accessor.element) * prod(dim for dim in accessor.dims[axes:] if isinstance(dim, int))
    rows: dict[Hashable, set[Hashable]] = {}
    for run, store in _straight_runs(body, accessor.name):
        indices, path = store.place.indices, store.place.path
        if all(isinstance(step, str | ir.Const) for step in (*indices[axes:], *path)):
            rows.setdefault((run, indices[:axes], store.place.when), set()).add((indices[axes:], path))
    is_whole = all(len(own) == scalars for own in rows.values())
    return is_whole and len(accesses) == scalars * len(rows) and all(type(own) is ir.Store for own in accesses)


def _straight_runs(block: ir.Block, name: str) -> Iterator[tuple[object, ir.Store]]:
    """The stores outside loops, each with an object that is the same until the next branch or assignment."""
    run = object()
    for statement in without_lines(block):
        if isinstance(statement, ir.Store) and _is_to(statement, name):
            yield run, statement
        elif isinstance(statement, ir.Assign) or blocks_of(statement):
            run = object()
        for inner in blocks_of(statement) if isinstance(statement, ir.If | ir.Scope) else ():
            yield from _straight_runs(inner, name)
