"""Options. An argument beats `configure`, which beats the environment."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from krn.backends.errors import BackendError
from krn.runtime.errors import UsageError, suggestion

_VARIABLES = {"backend": "KRN_BACKEND", "check": "KRN_CHECK", "check_target": "KRN_CHECK_TARGET", "fuse": "KRN_FUSE"}
_SWITCHES = {"0": False, "1": True}
_CHOICES: dict[str, tuple[object, ...]] = {
    "check": ("off", "bounds", "full"),
    "check_target": ("both", "device", "host"),
    "fast_math": (False, True),
    "fuse": (False, True),
}
_configured: dict[str, Any] = {}


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    check: str = "bounds"
    check_target: str = "both"
    fast_math: bool = False
    fuse: bool = True  # whether a program's launches may be fused, which changes no result

    @property
    def kernel_check(self) -> str:
        return "off" if self.check_target == "host" else self.check

    @property
    def checks_host(self) -> bool:
        return self.check != "off" and self.check_target != "device"


def _validate(name: str, value: object, spelled: str) -> None:
    if name == "backend":
        if not (isinstance(value, str) and re.fullmatch(r"auto|(cpu|cuda|opencl)(:[0-9]+)?", value)):
            raise BackendError(f"{spelled}={value!r} is not a back end; use auto, cpu, cuda, opencl or, say, cuda:1")
    elif name not in _CHOICES:
        raise UsageError(f"there is no option {name!r}; {suggestion(name, ['backend', *_CHOICES])}")
    elif value not in _CHOICES[name]:
        raise UsageError(f"{spelled} must be one of {', '.join(map(repr, _CHOICES[name]))}, not {value!r}")


def resolve(**arguments: Any) -> Options:
    """The options in force. An argument of None is as good as none."""
    chosen = _configured
    if arguments:
        chosen = chosen | {name: value for name, value in arguments.items() if value is not None}
        for name, value in chosen.items():
            _validate(name, value, name)
    return _with_environment(tuple(chosen.items()), *map(os.environ.get, _VARIABLES.values()))


@lru_cache(maxsize=64)
def _with_environment(given: tuple[tuple[str, Any], ...], *texts: str | None) -> Options:
    """Each call of the standard library asks."""
    chosen = dict(given)
    for (name, variable), text in zip(_VARIABLES.items(), texts, strict=True):
        if name not in chosen and (text := (text or "").strip()):
            if name == "fuse" and text not in _SWITCHES:
                raise UsageError(f"{variable} must be 0 or 1, not {text!r}")
            chosen[name] = _SWITCHES[text] if name == "fuse" else text
            _validate(name, chosen[name], variable)
    return Options(**chosen)


def remember(**options: Any) -> None:
    """Set options for the process. None gives one back to the environment."""
    resolve(**options)
    for name, value in options.items():
        if value is None:
            _configured.pop(name, None)
        else:
            _configured[name] = value
