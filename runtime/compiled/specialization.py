"""A kernel with its types and constants fixed, and the executables that have been made from it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields
from functools import cache as memoized
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, cast

from krn.backends.device import Artifact, Device, Executable
from krn.compiler.arguments import Arguments, block_of
from krn.compiler.boxes import Boxes, disjoint
from krn.compiler.formula import Values, closure
from krn.compiler.program import host
from krn.compiler.program.fusion.target import Target
from krn.compiler.program.guards import guards_of
from krn.compiler.program.host import Guard
from krn.compiler.signature import (
    AccessorParameter,
    Box,
    Conditions,
    Indirection,
    Schedule,
    Signature,
    Sizes,
    ValueParameter,
    Variant,
)
from krn.dsl.limits import deep_recursion
from krn.dsl.types import Struct
from krn.runtime.compiled import cache
from krn.runtime.compiled.checked import CheckedSource
from krn.runtime.compiled.launch_shape import LaunchShape
from krn.runtime.process import COUNTERS, watch_exit
from krn.runtime.recent import Recent
from krn.runtime.tracing import log, span

if TYPE_CHECKING:
    from krn.compiler import ir
    from krn.compiler.instance import Instance
    from krn.compiler.nest.scheduler import Scheduler
    from krn.compiler.program.fusion.passes import Fused
    from krn.compiler.program.instance import ProgramInstance

_KEPT_GEOMETRIES = 256
_KEPT_SITES = 128
_REMEMBERED_ANSWERS = 16


@dataclass(frozen=True)
class Compiled:
    executable: Executable
    arguments: Arguments


def _as_tuples(value: Any) -> Any:
    """What JSON made lists of."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _spelled(variant: Variant) -> list[object]:
    """Without sets, whose order differs between processes."""
    values = (getattr(variant, field.name) for field in fields(variant))
    return [sorted(value) if isinstance(value, frozenset) else value for value in values]


class Specialization:
    def __init__(
        self,
        source: CheckedSource,
        identity: str,
        make: Callable[[], Any],
        facts: Signature | host.Program | None = None,
    ) -> None:
        """`identity` stands for the sources, the kernel, its types and its constants, alike in every process.

        `make` gives the compiler's instance, which has the `facts`.
        """
        self.identity, self._source, self._make = identity, source, make
        facts = facts or source.remembered(
            (identity,), lambda: getattr(self.instance, "program", self.instance.signature)
        )
        self.program = facts if isinstance(facts, host.Program) else None
        self.signature: Signature = facts.signature if isinstance(facts, host.Program) else facts
        self.is_program = self.program is not None
        self.title = f"{self.program.keyword if self.program else 'kernel'} {self.signature.name}"
        self.sites: Recent[Any, Any] = Recent(_KEPT_SITES)  # what the runtime has prepared for its launches
        self.stepping: dict[str, int] = {}  # the integers that count the steps of a loop, and how far they may go
        self._questions = 0
        self.has_warned = False  # that a launch cannot be split
        self.excesses: set[str] = set()  # the accessors of which the log has said that this rank holds too much
        self.scalars = sorted(self.signature.shaping | set(self.signature.symbols))
        self._launch_shapes: Recent[tuple[int, ...], LaunchShape] = Recent(_KEPT_GEOMETRIES)
        self._compiled: dict[tuple[Device, Variant, Schedule], Compiled] = {}
        self._schedules: Recent[tuple[Device, int, Variant, Sizes], Schedule] = Recent(_KEPT_GEOMETRIES)
        self._kernels: dict[Variant, tuple[ir.Kernel, Arguments]] = {}
        self._helpers: dict[Hashable, Specialization] = {}
        self._fused: dict[Target, Specialization] = {}
        self.structure = ""  # of a recording: stands for all of its program but the values of its constants

    @cached_property
    def instance(self) -> Instance:
        made: Instance = self._make()
        return made

    @cached_property
    def kernels(self) -> Sequence[Specialization]:
        """Those that a program launches."""

        def make(number: int) -> Instance:
            return cast("ProgramInstance", self.instance).kernels[number]

        signatures = enumerate(self.program.kernels if self.program else ())
        origins = dict(enumerate(self.program.origins if self.program else ()))
        return [
            Specialization(self._source, origins.get(n) or f"{self.identity} {n}", partial(make, n), own)
            for n, own in signatures
        ]

    def fused(self, target: Target) -> Specialization:
        """Of a program. The result shares this one's kernels, and serves the calls for which its program `applies`."""
        if target not in self._fused:
            self._fused[target] = self._fuse(target)
        return self._fused[target]

    def _fuse(self, target: Target) -> Specialization:
        plain, identity = self.program, f"{self.structure or self.identity} fused for {target}"
        assert plain is not None

        @memoized
        def make() -> Fused:
            from krn.compiler.program.fusion.passes import fuse

            return fuse(plain, [own.instance for own in self.kernels], target)

        # A recording's kernels may come from several sources, and the cache holds places in only one.
        program = make().program if self.structure else self._source.remembered((identity,), lambda: make().program)
        fused = Specialization(self._source, identity, make, program)
        fused.kernels = [*self.kernels, *fused.kernels[len(self.kernels) :]]
        return fused

    @property
    def prints(self) -> bool:
        return any(own.prints for own in (self.program.kernels if self.program else [self.signature]))

    @property
    def waits(self) -> bool:
        """Whether it is a program that fetches a value from the device."""
        return self.program is not None and any(isinstance(own, host.Fetch) for own in host.walk(self.program.body))

    @cached_property
    def conditions(self) -> Conditions:
        if self.is_program:
            return Conditions()
        found: Conditions = self._source.remembered((self.identity, "conditions"), lambda: self.instance.conditions())
        return found

    def ask(self, question: str, *arguments: object) -> Any:
        """Call a method of the instance. The first answers go through the disk cache, so a rerun needs no analysis."""
        self._questions += 1
        if self._questions > _REMEMBERED_ANSWERS:
            return getattr(self.instance, question)(*arguments)
        key = self.identity, question, arguments
        return self._source.remembered(key, lambda: getattr(self.instance, question)(*arguments))

    @cached_property
    def value_block(self) -> Struct:
        """The value parameters, which lie at the end of the argument block."""
        values = (own for own in self.signature.parameters if isinstance(own, ValueParameter))
        return Struct("values", tuple((own.name, own.type) for own in values))

    @cached_property
    def guards(self) -> tuple[Guard, ...]:
        return guards_of(self.signature)

    @cached_property
    def measure(self) -> Callable[[Values], Any]:
        """Gives whether each guard holds, the accessors' shapes, the domain, and the slopes of its axes."""
        signature = self.signature
        shapes = tuple(own.dims for own in signature.accessors if own.mode != "push")
        tables = shapes, signature.domain, tuple(own.slopes for own in signature.bounds)
        holds = ("tuple", *(guard.condition for guard in self.guards))
        return closure(("tuple", holds, *(("tuple", *(("tuple", *row) for row in table)) for table in tables)))

    def launch_shape(self, values: Values) -> LaunchShape:
        key = tuple(values[name] for name in self.scalars)
        if (known := self._launch_shapes.get(key)) is not None:
            return known
        return self._launch_shapes.add(key, LaunchShape(self, dict(zip(self.scalars, key, strict=True))))

    def loaded(self, accessor: AccessorParameter, values: Values) -> Boxes:
        """What a whole launch with work may load. It needs no `LaunchShape`, so it costs little for new values."""
        is_updated = accessor.mode in ("reduce", "atomic")
        if self.is_program:
            footprint = self.launch_shape(values).whole_footprints[accessor.name]
            return disjoint(footprint.reads + footprint.writes if is_updated else footprint.reads)
        found: Boxes = self.ask("touched", accessor.name, is_updated, values, self.domain(values))
        return found

    @cached_property
    def domain(self) -> Callable[[Values], Box]:
        return closure(("tuple", *(("tuple", *bounds) for bounds in self.signature.domain)))

    @cached_property
    def indirections(self) -> dict[str, Indirection]:
        """Of a kernel, and only needed on ranks."""
        found: dict[str, Indirection] = self._source.remembered(
            (self.identity, "indirections"), lambda: self.instance.indirections()
        )
        return found

    @cached_property
    def index_inputs(self) -> frozenset[str]:
        """The accessors on which some indices from data depend."""
        if self.program is None:
            return frozenset().union(*(own.inputs for own in self.indirections.values()))
        launches = (own for own in host.walk(self.program.body) if isinstance(own, host.Launch))
        return frozenset(
            operand.buffer
            for own in launches
            for operand in own.operands
            if operand.accessor in self.kernels[own.kernel].index_inputs
        )

    @cached_property
    def access_sites(self) -> dict[str, frozenset[int]]:
        return self.instance.access_sites()

    def helper(self, kind: Literal["inspector", "merger"], *arguments: Hashable) -> Specialization:
        """The kernel that the instance's method of this name gives."""
        if (key := (kind, *arguments)) not in self._helpers:
            self._helpers[key] = Specialization(
                self._source,
                f"{self._source.identity} {self.identity} {key}",
                lambda: getattr(self.instance, kind)(*arguments),
            )
        return self._helpers[key]

    def compiled(self, device: Device, variant: Variant, sizes: Sizes) -> Compiled:
        """Sizes that get one schedule share their code."""
        schedule = self._schedule(device, variant, sizes)
        if (device, variant, schedule) not in self._compiled:
            key = cache.key_of(self.identity, _spelled(variant), schedule, device.fingerprint)
            if (entry := cache.load(key)) is None:
                entry = self._compile(device, variant, schedule)
                cache.save(key, *entry)
            (info, layout), code = entry
            arguments = Arguments(block_of(self.signature, variant), *_as_tuples(layout))
            self._compiled[device, variant, schedule] = Compiled(device.load(Artifact(code, info)), arguments)
            watch_exit()
        return self._compiled[device, variant, schedule]

    def _built(self, variant: Variant) -> tuple[ir.Kernel, Arguments]:
        if variant not in self._kernels:
            self._kernels[variant] = self.instance.build(variant)
        return self._kernels[variant]

    def scheduler(self, device: Device, variant: Variant, sizes: Sizes) -> Scheduler:
        with span("schedule", self.signature.name, device=device.name), deep_recursion():
            return device.schedule(self._built(variant)[0], sizes)

    def _schedule(self, device: Device, variant: Variant, sizes: Sizes) -> Schedule:
        if (known := self._schedules.get((device, device.threads, variant, sizes))) is not None:
            return known
        key = cache.key_of(self.identity, _spelled(variant), sizes, device.fingerprint, device.threads)
        if (entry := cache.load(key)) is None:
            entry = self.scheduler(device, variant, sizes).steps, b""
            cache.save(key, *entry)
        return self._schedules.add((device, device.threads, variant, sizes), _as_tuples(entry[0]))

    def _compile(self, device: Device, variant: Variant, schedule: Schedule) -> tuple[Any, bytes]:
        log().debug("compiles %s for %s", self.signature.name, device.name)
        with span("compile", self.signature.name, device=device.name), deep_recursion():
            kernel, arguments = self._built(variant)
            artifact = device.compile(kernel, schedule)
        COUNTERS.compiles += 1
        layout = [getattr(arguments, field.name) for field in fields(arguments) if field.name != "block"]
        return [artifact.info, layout], artifact.code
