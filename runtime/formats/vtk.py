"""VTKHDF's image: an HDF5 file whose attributes place a regular grid, with a dataset for each field on its points."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from krn.compiler.boxes import Shape
from krn.runtime.arrays.values import MismatchError, shown
from krn.runtime.errors import suggestion

Forms = dict[str, tuple[Shape, np.dtype[Any]]]


def image(fields: Forms, spacing: Any, origin: Any, components: Any) -> tuple[Forms, dict[str, Any]]:
    """The file's datasets, in the fields' order and with their bytes, and its attributes."""
    vectors = _vectors(components, fields)
    grid = _grid(fields, vectors)
    lengths = (*reversed(grid), 1)[:3]  # along x, y and z
    steps = _coordinates("spacing", spacing, 1.0, len(grid))
    if not steps.all():
        raise MismatchError(f"spacing cannot be 0, as in {shown(spacing)}")

    # VTK reads an axis of one point only behind all longer ones. `Direction` turns the axes back to their places.
    order = sorted(range(3), key=lambda axis: lengths[axis] == 1)
    direction = np.eye(3)[:, order]
    direction[:, 2] *= round(np.linalg.det(direction))
    stored = tuple(lengths[axis] for axis in reversed(order) if lengths[axis] > 1) or (1,)

    datasets = {
        f"VTKHDF/PointData/{name}": (stored + shape[len(grid) :], np.dtype("u1") if dtype.kind == "b" else dtype)
        for name, (shape, dtype) in fields.items()
    }
    attributes = {
        "Version": np.array([1, 0]),
        "Type": np.bytes_("ImageData"),
        "WholeExtent": np.array([(0, lengths[axis] - 1) for axis in order]).ravel(),
        "Origin": _coordinates("origin", origin, 0.0, len(grid)),
        "Spacing": steps[order],
        "Direction": direction.ravel() + 0.0,
    }
    return datasets, {"VTKHDF": attributes}


def _vectors(components: Any, fields: Mapping[str, object]) -> list[str]:
    names = [] if components is None else [components] if isinstance(components, str) else components
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise MismatchError(f"components must be the names of fields, not {shown(components)}")
    for name in names:
        if name not in fields:
            raise MismatchError(f"components names {name!r}, which is not a field; {suggestion(name, fields)}")
    return list(names)


def _grid(fields: Forms, vectors: list[str]) -> Shape:
    if not fields:
        raise MismatchError("there is no field")
    hint = "; name a field in `components` if its last axis is a vector"
    grids = {name: shape[:-1] if name in vectors else shape for name, (shape, _) in fields.items()}
    first = next(iter(grids))
    for name, (shape, dtype) in fields.items():
        if name in ("", ".") or "/" in name:
            raise MismatchError(f"VTK cannot read a field with the name {name!r}")
        if dtype.names:
            raise MismatchError(f"{name!r} holds structs, {dtype}, and VTK has only numbers and vectors of them")
        if len(grids[name]) not in (2, 3) or 0 in shape:
            rest = " besides the vector's" if name in vectors else hint * (len(shape) == 4)
            raise MismatchError(f"{name!r} has shape {shape}, but a grid has points along 2 or 3 axes{rest}")
        if grids[name] != grids[first]:
            rest = hint * (len(grids[name]) != len(grids[first]))
            raise MismatchError(f"{name!r} has the grid {grids[name]}, but {first!r} has {grids[first]}{rest}")
    return grids[first]


def _coordinates(what: str, given: Any, default: float, axes: int) -> np.ndarray[Any, np.dtype[np.float64]]:
    try:
        values = np.array(default if given is None else given, np.float64)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if values.shape not in ((), (axes,), (3,)) or not np.isfinite(values).all():
        forms = "(x, y, z)" if axes == 3 else "(x, y) or (x, y, z)"
        raise MismatchError(f"{what} must be one finite number or {forms}, not {shown(given)}")
    return np.append(values if values.ndim else np.full(axes, values), default)[:3]
