"""What the runtime knows of a kernel whose types and constants are fixed. All of it is plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from krn.compiler.binning import Binning
from krn.compiler.formula import Formula
from krn.dsl.source import Span
from krn.dsl.types import Border, ElementType, Mode, Scalar, Type, Value

SMALL = 1 << 30  # see `ir.Kernel.small`
PAST_TENSE = {"read": "read", "write": "wrote", None: "touched"}  # of a site's access
Box: TypeAlias = tuple[tuple[int, int], ...]  # begin and end for each axis
FaultKind: TypeAlias = Literal[
    "out-of-bounds", "outside-window", "division-by-zero", "assert", "stack-full", "uninitialized", "race"
]


@dataclass(frozen=True)
class ValueParameter:
    name: str
    type: Type


@dataclass(frozen=True)
class AccessorParameter:
    name: str
    mode: Mode
    element: ElementType
    dims: tuple[Formula, ...]  # a stack has one: the name of its capacity
    borders: tuple[Border, ...]
    # add mul and or xor min max, or "function". A `readwrite` has one too, if data says where all its updates go and
    # the kernel touches it in no other way. So has an `atomic` with one operator, whose results are unused.
    reduce_op: str | None
    identity: Value | None
    window_inputs: tuple[str, ...]  # the accessors that its window's bounds are loaded from
    span: Span
    binning: Binning | None = None  # of a float sum whose terms may come in any order
    # For each fold of a float `reduce`: the axis of the domain along which ranks may share out its runs.
    cuts: tuple[int | None, ...] = ()

    @property
    def whole_axes(self) -> int:
        """How many last axes are short constants, as in `f32[N, 3]`. A rank always holds all of those."""
        count = 0
        for dim in reversed(self.dims[1:]):
            if not isinstance(dim, int) or dim > 16:
                break
            count += 1
        return count


@dataclass(frozen=True)
class Site:
    """A place in the source where a check may fail. The kernel reports its number and some integers."""

    kind: FaultKind
    span: Span
    name: str | None = None  # of the accessor, span or array
    access: Literal["read", "write"] | None = None
    axes: int = 0  # the evidence starts with this many indices, then as many extents
    evidence: tuple[Scalar, ...] = ()  # the type of each integer
    message: str | None = None  # an assert's
    is_slice: bool = False  # the last index is a span's begin, and its end follows the extents
    # After the extents, a race's evidence has the other party: its work-item's row-major number, and its race site.


@dataclass(frozen=True)
class AxisBounds:
    """Where the work-items lie on an axis of the box around a triangular domain. The bounds name the earlier axes."""

    name: str
    begin: Formula
    end: Formula
    slopes: tuple[Formula, ...]  # the source's variable is the position plus these multiples of the earlier positions
    text: str  # as in the source


@dataclass(frozen=True)
class Signature:
    name: str
    span: Span
    parameters: tuple[ValueParameter | AccessorParameter, ...]
    symbols: tuple[str, ...]
    domain: tuple[tuple[Formula, Formula], ...]
    group: tuple[int, ...] | None
    local_arrays: tuple[tuple[str, tuple[Formula, ...]], ...]  # each one's name and dimensions
    sites: tuple[Site, ...]
    prints: tuple[tuple[str | Type, ...], ...]  # the items of each `print`
    # The integer parameters and symbols that dimensions, the domain, proofs or footprints depend on. Launches that
    # agree in these can share all of those answers.
    shaping: frozenset[str]
    sizing: frozenset[str] = frozenset()  # those of them that the length of an axis, a loop or an array depends on
    may_be_apart: bool = False  # whether `Variant.apart` can hold anything
    bounds: tuple[AxisBounds, ...] = ()  # if one uses an earlier axis; `domain` is then the box around the work-items
    # For the folds of a `reduce`: axes of the domain, and a length at whose multiples ranks may cut each. 0 for none.
    quanta: tuple[tuple[int, Formula], ...] = ()
    folds_survive_aliasing: bool = True  # else `cuts` do not apply to a launch that is given one array twice

    @cached_property
    def accessors(self) -> tuple[AccessorParameter, ...]:
        return tuple(parameter for parameter in self.parameters if isinstance(parameter, AccessorParameter))


@dataclass(frozen=True)
class Footprint:
    """What one part of a launch touches of one buffer: boxes inside it, after borders. They may overlap."""

    reads: tuple[Box, ...] = ()  # at most these
    writes: tuple[Box, ...] = ()  # at most these: stores, atomics and reductions
    covered: tuple[Box, ...] = ()  # each element of these is stored to, unless the launch faults
    # Each element of these is loaded, and the kernel cannot have stored it. With the site of the load.
    certain_reads: tuple[tuple[int, Box], ...] = ()


# Asks for the footprints of only some sites: for each key of the answer, an accessor and those sites.
Selection: TypeAlias = Mapping[Any, tuple[str, frozenset[int]]]


@dataclass(frozen=True)
class Indirection:
    """An accessor with indices that no box describes, as those from data, and what its inspector needs."""

    sites: frozenset[int]  # that have such indices
    obstacle: str | None = None  # why it has no inspector
    listed: frozenset[int] = frozenset()  # the sites whose elements are listed: those, or all if it `scatters`
    scatters: bool = False  # it is written at such indices
    axes: int = 0  # only so many first axes have them
    levels: tuple[int, ...] = ()  # of the inspector, at which it is listed
    inputs: frozenset[str] = frozenset()  # the accessors that the list depends on
    scalars: frozenset[str] = frozenset()  # likewise the values and symbols
    uses_floats: bool = False
    may_stray: bool = False  # after a fault, a work-item may touch what is not listed
    # The fields that are only updated, each with its operator. Others are only loaded and stored, or this is None.
    updates: tuple[tuple[tuple[str, ...], str], ...] | None = ()
    by_column: bool = False  # those paths begin with the number of an element among the `whole_axes`
    overwrites: bool = False  # each listed element is stored to, along all of the `whole_axes`, and none is loaded


@dataclass(frozen=True)
class Conditions:
    """What the analysis has found for all launches with work whose shaping scalars are within ±2^30.

    Each formula is a bool of those scalars. No part of it passes the ends of an i64, where `and` and `or` stop at the
    first operand that decides them.
    """

    checked: frozenset[int] = frozenset()  # the sites that no formula proves
    proofs: tuple[tuple[Formula, frozenset[int]], ...] = ()  # further sites, which need a check unless it holds
    all_proofs: Formula = 1  # where it holds, no site of `proofs` needs a check; it is often much shorter than they are
    apart: tuple[tuple[Formula, int], ...] = ()  # the memories in `Variant.apart` where it holds
    # The accessors whose old contents do not matter, bar a fault, unless another accessor reads the same array. The
    # literal 1 holds for launches without work too.
    overwritten: tuple[tuple[Formula, str], ...] = ()
    # Launches that agree in these scalars and in the formulas may get fewer checks from `Instance.unproved` and more
    # from `Instance.apart`, and all get the same. Empty if those would find no more than the formulas do.
    pinned: tuple[str, ...] = ()
    complete: Formula = 1  # where it holds they find no more either, and `pinned` does not matter


Addressing: TypeAlias = Literal["dense", "part", "rows", "stepped", "strided", "columns"]


class Part(NamedTuple):
    """Some sites of an accessor that have a pointer of their own. Its name stands for an accessor's in a `Variant`."""

    name: str
    accessor: str
    sites: tuple[int, ...]


class Ghosted(NamedTuple):
    """Some sites of an accessor that may touch ghosts; see `ghosts`."""

    accessor: str
    axes: int  # that number its rows
    sites: tuple[int, ...]


@dataclass(frozen=True)
class Variant:
    """All that a launch's code depends on, beside the kernel and the device.

    A "dense" accessor points at the whole row-major array. A "part" points at the element `origin` of a row-major box
    with its own strides, whose last stride is 1. On an axis with `border wrap` that box may run on past the end, and
    holds element `i` at `(i - origin) % extent`. Its short last axes are whole and packed, and its strides are not
    negative. "rows" is a part without those two limits, and "stepped" also has any last stride. "strided" is the whole
    array with any strides, and "columns" has a first stride of 1.
    """

    checked: frozenset[int] = frozenset()  # sites
    full: bool = False  # also look for races and for reads of what was never written
    tracked: frozenset[str] = frozenset()  # with `full`: the accessors that come with marks of what was written
    addressing: tuple[tuple[str, Addressing], ...] = ()  # of the accessors that are not dense
    shifted: frozenset[str] = frozenset()  # the accessors that start `arguments.offset` elements past their pointer
    partial: frozenset[str] = frozenset()  # the float `reduce`s that point at a rank's private words or slots
    split: frozenset[int] = frozenset()  # the axes in `Signature.quanta` of which the launch runs only some
    aliased: bool = False
    small: bool = False  # see `ir.Kernel`
    fast_math: bool = False
    gated: bool = False  # it takes `arguments.GATE` after its accessors; not on the CPU
    apart: frozenset[int] = frozenset()  # from `Instance.apart`: the memories whose updates need not be indivisible
    # On ranks. The pointers of the parts follow the accessors', and then come those of the ghosts.
    parts: tuple[Part, ...] = ()
    ghosted: tuple[Ghosted, ...] = ()
    circular: tuple[tuple[str, tuple[int, ...]], ...] = ()  # the axes without a border whose box runs on past the end


# Each step is its name and then its arguments; see `nest.scheduler`.
Schedule: TypeAlias = tuple[tuple[Any, ...], ...]


@dataclass(frozen=True)
class Sizes:
    """What a schedule is chosen for. Without any, it is for large launches of the whole domain.

    Numbers are rounded up to powers of two, so that launches of like sizes share a schedule.
    """

    scalars: tuple[tuple[str, int], ...] = ()  # `Signature.sizing`, where they are not negative
    part: tuple[int, ...] = ()  # the extents of what this rank runs
    split: tuple[int, ...] = ()  # the axes of which it runs only some
    capped: tuple[str, ...] = ()  # the scalars that may be anything from 0 up, as a step number is; so may `part` be
    guesses: tuple[tuple[str, int], ...] = ()  # for some scalars that are not known; they promise nothing


def rounded(size: int) -> int:
    return size and 1 << (size - 1).bit_length()


def size_range(limit: int) -> tuple[int, int]:
    """The least and greatest size that round to this one."""
    return limit and limit // 2 + 1, limit
