"""`--vjp NAME:INPUT,...` on a command line."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import krn
from krn.cli.assignments import select_one
from krn.dsl.types import Struct
from krn.runtime.errors import UsageError


def gradient_of(file: Path, kernels: Mapping[str, krn.Kernel], text: str, words: list[str]) -> krn.Kernel:
    """Without a `NAME`, the words or the file choose it.

    It takes a `d_` argument for each float output, unless the only one is a scalar, which then has 1.
    """
    name, _, inputs = text.rpartition(":")
    if not inputs:
        raise UsageError(f"--vjp takes a kernel or a program and its inputs, as in misfit:speed, not {text!r}")
    primal, _ = select_one(file, kernels, [name] if name else [word for word in words[:1] if "=" not in word])
    derivative = primal.vjp(*inputs.split(","))
    if not (outputs := [own for own in primal.header.parameters if own.name in derivative.names.seeds]):
        raise UsageError(f"{primal.header.keyword} {primal.name} has no float output, and so no gradient")
    first, *others = outputs
    is_scalar = "[" not in first.type_text and type(first.base) is not Struct
    is_loss = not others and is_scalar and first.kind in ("write", "reduce")
    return derivative.kernel(() if is_loss else derivative.names.seeds)
