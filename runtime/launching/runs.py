"""From a launch's integers to its code and its argument block, by one generated function of a `LaunchForm`."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import inf
from typing import Any, NoReturn, TypeAlias

from krn.backends.device import Device, Executable, Launcher
from krn.compiler.arguments import Arguments
from krn.compiler.formula import Values, evaluate
from krn.compiler.program.launches import LaunchForm
from krn.compiler.signature import SMALL, Variant
from krn.dsl.layout import size_of
from krn.runtime import tracing
from krn.runtime.compiled.specialization import Specialization
from krn.runtime.launching.script import Script, as_tuple
from krn.runtime.launching.slots import Integers
from krn.runtime.recent import Recent

_KEPT = 1024
_OWN_ANALYSES = 8  # then only a launch with `_WORTH_ANALYSING` work-items gets one
_WORTH_ANALYSING = 1 << 18


@dataclass(frozen=True, eq=False, slots=True)
class Code:
    """Serves the launches that agree in a form's facts."""

    executable: Executable
    launcher: Launcher
    pack: Callable[[int, bytes, bytes], bytes]  # the argument block, from the launch's id, its fields and its values
    arguments: Arguments
    may_fault: bool
    overwritten: frozenset[str]  # the accessors whose old contents do not matter


Run: TypeAlias = tuple[Code, bytes]  # with the packed fields


def variant_of(specialization: Specialization, form: LaunchForm, values: Values, pins: bool) -> Variant:
    """With `pins`, it is only for these values of the scalars that the form's conditions pin."""
    variant = form.variant(values)
    if not pins:
        return variant
    launch_shape = specialization.launch_shape(values)
    return replace(variant, checked=variant.checked and launch_shape.checked, apart=launch_shape.apart)


def choose_code(
    specialization: Specialization,
    device: Device,
    form: LaunchForm,
    values: Values,
    stepping: Mapping[str, int],
    pins: bool,
) -> Code:
    variant = variant_of(specialization, form, values, pins)
    compiled = specialization.compiled(device, variant, form.sizes(values, stepping))
    launcher = compiled.executable.launcher(evaluate(compiled.arguments.dynamic_local_bytes, values))
    fields = 8 * len(form.fields)
    pack = struct.Struct(f"=Q{fields}s{size_of(compiled.arguments.block) - 8 - fields}s").pack
    if tracing.TRACE_FILE is not None:
        launcher = partial(_traced, launcher, specialization.signature.name, device)
    may_fault = variant.full or bool(variant.checked)
    overwritten = frozenset() if may_fault else form.overwritten(values)
    return Code(compiled.executable, launcher, pack, compiled.arguments, may_fault, overwritten)


def _traced(launcher: Launcher, name: str, device: Device, *arguments: Any) -> None:
    with tracing.span("kernel", name, device=device.name) as is_traced:
        launcher(*arguments)
        if is_traced and not device.is_capturing:
            device.wait()  # so that the timeline shows the kernel, and not just its launch


def refuse(specialization: Specialization, values: Values) -> NoReturn:
    specialization.launch_shape(values)
    raise AssertionError("a guard that failed has held")


class Dispatcher:
    """`prepare` takes the integers that `names` lists. It gives a `Run`, or None if there is no work."""

    def __init__(
        self, specialization: Specialization, device: Device, form: LaunchForm, names: Sequence[str], limit: int = SMALL
    ) -> None:
        self._specialization, self._device, self.form, self.names = specialization, device, form, names
        self._codes: Recent[Hashable, Code] = Recent(_KEPT)
        self._analyses = 0
        self._pins_from: list[float] = [
            -1 if specialization.stepping.keys().isdisjoint(form.conditions.pinned) else inf
        ]
        signature = form.signature
        self._counters = sorted((signature.sizing | set(form.conditions.pinned)) - set(signature.symbols))
        self._last: list[Any] = [None]  # the values of the counters in the last launch that was prepared
        self.prepare = self._written(limit)

    def _written(self, limit: int) -> Callable[..., Run | None]:
        script, form = Script(self.names), self.form
        parameters = ", ".join(map(script.variable, self.names))
        values = f"{script.name(self._values)}({parameters})"
        if limit:
            script.add(f"if not {script.formula(form.in_range)}: return {script.name(self._beyond)}({parameters})")
            script.ranges = dict.fromkeys(form.scalars, (-limit, limit))
        holds = script.formula(("and", 1, *(guard.condition for guard in self._specialization.guards)))
        script.add(f"if not {holds}: {script.name(refuse)}({script.name(self._specialization)}, {values})")
        for bounds in form.part:
            script.share(*bounds)
        script.add(f"if {script.formula(form.is_empty)}: return None")
        script.ranges |= {symbol: (0, limit) for symbol in form.signature.symbols if limit}
        script.share(form.conditions.all_proofs)
        key = list(map(script.formula, form.facts))
        if pinned := [script.variable(name) for name in form.conditions.pinned]:
            is_large = f"{script.formula(form.volume)} > {script.name(self._pins_from)}[0]"
            key.append(f"not {script.formula(form.conditions.complete)} and {is_large} and {as_tuple(pinned)}")
        found = f"{script.name(self._codes.get)}(key) or {script.name(self._choose)}(key, {values})"
        script.add(f"key = {as_tuple(key)}", f"code = {found}")
        if self._counters:
            script.add(f"{script.name(self._last)}[0] = {as_tuple(list(map(script.variable, self._counters)))}")
        pack = script.name(struct.Struct(f"={len(form.fields)}q").pack)
        script.add(f"return code, {pack}({', '.join(map(script.formula, form.fields))})")
        return script.function(parameters)

    def _values(self, *integers: int) -> dict[str, int]:
        return dict(zip(self.names, integers, strict=True))

    def _beyond(self, *integers: int) -> Run | None:
        return self._for_huge_scalars.prepare(*integers)

    @cached_property
    def _for_huge_scalars(self) -> Dispatcher:
        return Dispatcher(self._specialization, self._device, self.form.beyond_range(), self.names, limit=0)

    def _choose(self, key: tuple[Any, ...], values: Values) -> Code:
        stepping, pinned = self._specialization.stepping, self.form.conditions.pinned
        for name, last in zip(self._counters, self._last[0] or (), strict=False):
            if 0 < abs(values[name] - last) <= max(1, abs(last) // 16):
                stepping.setdefault(name, last)
        pins = bool(pinned and key[-1])
        self._analyses += pins
        if self._analyses >= _OWN_ANALYSES:
            self._pins_from[0] = _WORTH_ANALYSING if stepping.keys().isdisjoint(pinned) else inf
        return self._codes.add(key, choose_code(self._specialization, self._device, self.form, values, stepping, pins))


class Runs(dict[Integers, Run | None]):
    """Those of a dispatcher whose last integers are `constants`, by the others."""

    def __init__(self, dispatcher: Dispatcher, constants: Integers = ()) -> None:
        super().__init__()
        self.dispatcher, self.constants, self._prepare = dispatcher, constants, dispatcher.prepare

    def __missing__(self, integers: Integers) -> Run | None:
        if len(self) >= _KEPT:
            self.clear()
        run = self[integers] = self._prepare(*integers + self.constants)
        return run

    def named(self, integers: Integers) -> dict[str, int]:
        return dict(zip(self.dispatcher.names, integers + self.constants, strict=True))
