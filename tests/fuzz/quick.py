"""Compiles for the CPU in half of the time."""

from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import llvmlite.binding as llvm

from krn.backends.cpu import native


@contextmanager
def unoptimised():
    """Without LLVM's optimiser. Callers leave it on for some seeds."""
    with patch.object(native, "_optimise", lambda *_: None), patch.object(native, "_machine", _quick_machine):
        yield


@cache
def _quick_machine(target):
    native._new_machine(target)  # which sets LLVM up
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, opt=0, reloc="pic", codemodel="small")
