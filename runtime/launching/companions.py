"""Launches the small kernel of `compiler.companions`, which folds with a function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from krn.compiler.signature import AccessorParameter
from krn.runtime.arrays.host import Array
from krn.runtime.launching.arrangement import Arrangement
from krn.runtime.launching.slots import Slot
from krn.runtime.launching.staging import stage
from krn.runtime.ranks.world import SOLO


def merge(
    site_for: Callable[..., Any], outer: Arrangement, accessor: AccessorParameter, total: Array, parts: Sequence[Array]
) -> None:
    """Folds with the user's function."""
    merger, setting = outer.specialization.helper("merger", accessor.name), replace(outer.setting, axes=None)
    arrays = np.array(parts, total.dtype), total.reshape(1)
    staged = [
        stage(array, [own], setting.device) for array, own in zip(arrays, merger.signature.accessors, strict=True)
    ]
    site = site_for(Arrangement(merger, setting, SOLO, (Slot("pointer", 0), Slot("pointer", 1))))
    site.launch(b"", (len(parts),), [own.allocation.handle for own in staged])
    staged[1].write_back()
    SOLO.settle()
