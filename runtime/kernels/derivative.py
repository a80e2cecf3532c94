"""What `vjp` and `jvp` return. It has a kernel for each set of `d_` arguments: one left out costs nothing."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple
from unicodedata import normalize

import numpy as np

from krn.backends.errors import LaunchError
from krn.compiler.gradients.request import INPUTS, OUTPUTS, Names, Request, has_floats, names_for
from krn.dsl.types import Scalar
from krn.runtime.binding.derivatives import binder_for
from krn.runtime.errors import UsageError, suggestion
from krn.runtime.kernels.kernel import Kernel
from krn.runtime.process import LOCK
from krn.runtime.recent import Recent

_KEPT_CALLS = 64


class _Plan(NamedTuple):
    """For a kind of call."""

    kernel: Kernel
    dropped: tuple[str, ...]  # the keywords that it does not take
    values: int | None  # how many of its results are the primal's, if those are wanted


class Derivative:
    """Call it with the inputs of its kernel or program, and with `d_NAME=`. It changes none of them."""

    def __init__(self, primal: Kernel, mode: Literal["vjp", "jvp"], names: Sequence[str], value: bool = False) -> None:
        self.primal, header = primal, primal.header
        self._title = f"{header.keyword} {header.name}"
        self.__name__ = f"{header.name}_{mode}"
        if primal.request is not None:
            raise UsageError(f"{self._title}: a derivative has no {mode} of its own")
        if not names:
            raise UsageError(
                f"{self._title}: {mode} needs the name of an input; {suggestion('', self._float_inputs())}"
            )
        self.request = Request(mode, tuple(map(self._input, names)), value=bool(value))
        if twice := [name for name in self.request.names if self.request.names.count(name) > 1]:
            raise UsageError(f"{self._title}: {twice[0]} is named twice")
        self.names: Names = names_for(header, self.request)
        self._inputs = [own.name for own in header.parameters if own.kind in INPUTS]
        self._kernels: dict[Request, Kernel] = {}
        self._plans: Recent[tuple[object, ...], _Plan] = Recent(_KEPT_CALLS)
        self._variations: Recent[Kernel, Derivative] = Recent(_KEPT_CALLS)

    def _float_inputs(self) -> list[str]:
        parameters = self.primal.header.parameters
        return [own.name for own in parameters if own.kind in INPUTS and own.kind != "const" and has_floats(own.base)]

    def _input(self, name: str) -> str:
        if not isinstance(name, str):
            raise UsageError(f"{self._title}: inputs are named by strings, not by {type(name).__name__}")
        alike = [own for own in self.primal.header.parameters if normalize("NFKC", own.name) == normalize("NFKC", name)]
        if (own := next((own for own in alike if own.name == name), alike[0] if alike else None)) is None:
            raise UsageError(f"{self._title}: there is no input {name!r}; {suggestion(name, self._float_inputs())}")
        if own.kind in ("write", "reduce", "push"):
            why = "is an output, and derivatives are taken by inputs"
        elif not has_floats(own.base):
            kind = "an integer" if isinstance(own.base, Scalar) and own.base.is_integer else "not a float"
            why = f"has no derivative, since {own.base} is {kind}"
        elif own.kind == "const":
            why = "is compiled in, so it has no derivative; leave out `const`"
        else:
            return own.name
        raise UsageError(f"{self._title}: `{own.declaration}` {why}")

    def kernel(self, seeds: Collection[str] = (), numbers: Collection[str] = (), value: bool | None = None) -> Kernel:
        """It takes the inputs, a `d_` argument for each of the `seeds`, and its results; `names` has their names.

        The seeds among the `numbers` are values, and not accessors without axes.
        """
        if unknown := [name for name in seeds if name not in self.names.seeds]:
            raise UsageError(f"{self._title}: {unknown[0]!r} takes no seed; {suggestion(unknown[0], self.names.seeds)}")
        ordered, by_value = (tuple(name for name in self.names.seeds if name in own) for own in (seeds, numbers))
        request = replace(self.request, seeds=ordered, numbers=by_value)
        request = request if value is None else replace(request, value=value)
        with LOCK:
            if request not in self._kernels:
                self._kernels[request] = self.primal.with_binder(
                    binder_for(self.primal.source, self.primal.name, request)
                )
            return self._kernels[request]

    def __call__(self, /, *positional: Any, **keywords: Any) -> Any:
        key = len(positional), keywords.get("value") is True, *keywords, *map(type, keywords.values())
        if (plan := self._plans.get(key)) is None:
            with LOCK:
                plan = self._plans.add(key, self._plan(len(positional), keywords))
        for name in plan.dropped:
            del keywords[name]
        result = plan.kernel(*positional, **keywords)
        if plan.values is None:
            return result
        results = result if isinstance(result, tuple) else () if result is None else (result,)
        return _alone(results[: plan.values]), _alone(results[plan.values :])

    def _plan(self, count: int, keywords: Mapping[str, Any]) -> _Plan:
        header, seeds = self.primal.header, self.names.seeds
        if count > len(self._inputs):
            raise LaunchError(
                f"{self._title}: got {count} arguments by position, but its {self.request.mode} takes only the "
                f"inputs ({', '.join(self._inputs)}); {', '.join(seeds.values()) or 'the rest'} go by name"
            )
        known = [*self._inputs, *header.symbols, *header.type_parameters, *seeds.values()]
        spelled = {normalize("NFKC", own): own for own in known} | {own: own for own in known}
        dropped, value, given = [], self.request.value, {}
        for keyword, argument in keywords.items():
            if keyword == "value" and keyword not in spelled:
                if not isinstance(argument, bool):
                    raise LaunchError(f"{self._title}: value must be True or False, not {argument!r}")
                value = argument
            elif keyword not in spelled:
                raise LaunchError(f"{self._title}: {self._why_unknown(keyword, known)}")
            elif argument is not None or spelled[keyword] not in seeds.values():
                given[spelled[keyword]] = argument
                continue
            dropped.append(keyword)
        seeded = [name for name, seed in seeds.items() if seed in given]
        if self.request.mode == "jvp" and (missing := [seed for seed in seeds.values() if seed not in given]):
            raise LaunchError(f"{self._title}: its jvp needs the tangent {missing[0]}")
        scalars = {own.name for own in header.parameters if "[" not in own.type_text}
        numbers = [name for name in seeded if name in scalars and _is_value(given[seeds[name]])]
        return _Plan(self.kernel(seeded, numbers, value), tuple(dropped), len(self.names.values) if value else None)

    def _why_unknown(self, keyword: str, known: list[str]) -> str:
        mode, parameters = self.request.mode, {own.name: own for own in self.primal.header.parameters}
        if keyword in parameters:
            return f"{keyword} is an output, which its {mode} does not take" + f"; pass d_{keyword}" * (mode == "vjp")
        if not keyword.startswith("d_"):
            return f"there is no parameter {keyword!r}; {suggestion(keyword, known)}"
        own, why = parameters.get(keyword[2:]), ""
        if own is not None:
            is_output = mode == "vjp" and own.kind in OUTPUTS
            why = f", since {own.name} is {'no float' if is_output else 'no output' if mode == 'vjp' else 'not named'}"
        return f"its {mode} has no argument {keyword!r}{why}; {suggestion(keyword, self.names.seeds.values())}"

    def on(self, *, stream: Any = None, split: int | Sequence[int] | None = None) -> Derivative:
        """The same derivative of `primal.on(...)`."""
        primal, request = self.primal.on(stream=stream, split=split), self.request
        known = self._variations.get(primal)
        return known or self._variations.add(primal, Derivative(primal, request.mode, request.names, request.value))

    def __reduce__(self) -> tuple[object, ...]:
        return Derivative, (self.primal, self.request.mode, self.request.names, self.request.value)

    @property
    def __signature__(self) -> inspect.Signature:
        kinds, signature = inspect.Parameter, inspect.signature(self.kernel(self.names.seeds))
        parameters, count = list(signature.parameters.values()), len(self._inputs)
        defaults = self.primal.header.defaults
        inputs: list[inspect.Parameter] = []
        for name, own in zip(reversed(self._inputs), reversed(parameters[:count]), strict=True):
            is_optional = name in defaults and all(later.default is not kinds.empty for later in inputs)
            annotation = own.annotation.partition(" = ")[0]
            inputs.insert(0, own.replace(default=defaults[name], annotation=annotation) if is_optional else own)
        default = None if self.request.mode == "vjp" else kinds.empty
        seeds = [
            own.replace(kind=kinds.KEYWORD_ONLY, default=default) for own in parameters[count:][: len(self.names.seeds)]
        ]
        return inspect.Signature([*inputs, *seeds, *(own for own in parameters if own.kind is kinds.KEYWORD_ONLY)])

    def __repr__(self) -> str:
        return f"<{self.request.mode} of {self._title} by {', '.join(self.request.names)}>"


def _is_value(argument: object) -> bool:
    return isinstance(argument, int | float | complex | np.generic | tuple | Mapping)


def _alone(results: tuple[Any, ...]) -> Any:
    return results if len(results) > 1 else results[0] if results else None
