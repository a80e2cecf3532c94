"""Images as arrays, and arrays as pictures."""

from __future__ import annotations

import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from krn.backends.errors import BackendError
from krn.compiler.signature import AccessorParameter
from krn.dsl.layout import dtype_of
from krn.runtime.memory.plane import Array

_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601
_LEVELS = (np.dtype(np.uint8), np.dtype(np.uint16))  # the integer types whose whole range is black to white
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def pillow() -> ModuleType:
    try:
        from PIL import Image
    except ImportError:
        raise BackendError("images need Pillow; install it with `pip install 'krn[image]'`") from None
    Image.MAX_IMAGE_PIXELS = None
    return Image


def read(path: Path) -> Array:
    """Rows, columns and channels, upright and at the file's own depth: grey or RGB, with alpha if it has that."""
    try:
        image = pillow().open(path)
    except pillow().UnidentifiedImageError:
        raise ValueError("it is neither a .npy file nor an image") from None
    with image:
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":  # a camera's JPEG with its preview
            raise ValueError(f"it holds {image.n_frames} frames; save one, or all of them as a .npy file")
        layouts = {_layout(tile) for tile in image.tile}
        samples = _samples(image)
        if samples.dtype == np.uint8 and any(";16" in layout and layout[-1] in _OTHER_ORDER for layout in layouts):
            return _with_low_bytes(path, samples)
        return samples


def _layout(tile: Any) -> str:
    """How Pillow unpacks a part of a file, such as `RGB;16B`."""
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _samples(image: Any) -> Array:
    from PIL import ImageOps

    is_16_bits = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
    image = ImageOps.exif_transpose(image)
    if image.mode[0] not in "IF":
        is_grey = image.mode in ("1", "L", "LA", "La")
        image = image.convert(("L" if is_grey else "RGB") + "A" * image.has_transparency_data)
    return np.atleast_3d(np.asarray(image, np.uint16 if is_16_bits else None))


def _with_low_bytes(path: Path, high: Array) -> Array:
    """Of 16-bit colour Pillow keeps each high byte. Told that the file has the other byte order, it keeps the low."""
    with pillow().open(path) as image:
        if _layout(image.tile[0]) == "LA;16B":  # unpacked to RGBA, so its four bytes can be had as they are
            image.tile = [tile._replace(args="RGBA") for tile in image.tile]
            return np.ascontiguousarray(_samples(image)).view(">u2").astype(np.uint16)
        for index, tile in enumerate(image.tile):
            other = _layout(tile)[:-1] + _OTHER_ORDER[_layout(tile)[-1]]
            image.tile[index] = tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
        return np.asarray(high.astype(np.uint16) << 8 | _samples(image))


def fitted(samples: Array, accessor: AccessorParameter) -> Array:
    """An image with the axes, the channels and the element type that an accessor declares."""
    dtype, dims = dtype_of(accessor.element), accessor.dims
    if dtype.names or not 1 <= len(dims) <= 3:
        raise ValueError("an image needs an accessor of numbers, as [H, W], [H, W, C] or [N]")
    channels = 1 if len(dims) == 2 else dims[2] if len(dims) == 3 and isinstance(dims[2], int) else samples.shape[2]
    if not 1 <= channels <= 4:
        raise ValueError(f"an image has 1 to 4 channels, not {channels}")
    white = np.iinfo(samples.dtype).max if samples.dtype in _LEVELS else 1
    values = _in_type(_with_channels(samples, channels, white), white, dtype)
    return values.reshape(-1) if len(dims) == 1 else values[..., 0] if len(dims) == 2 else values


def _with_channels(samples: Array, channels: int, white: int) -> Array:
    if channels == samples.shape[2]:
        return samples
    has_alpha = samples.shape[2] % 2 == 0
    colour = samples[..., :-1] if has_alpha else samples
    if channels >= 3:
        colour = np.broadcast_to(colour, (*samples.shape[:2], 3))
    elif colour.shape[2] == 3:
        is_grey = (colour == colour[..., :1]).all()
        colour = colour[..., :1] if is_grey else (colour @ _LUMA)[..., None]
    if channels % 2:
        return colour
    return np.dstack([colour, samples[..., -1] if has_alpha else np.full(samples.shape[:2], white, samples.dtype)])


def _in_type(values: Array, white: int, dtype: np.dtype[Any]) -> Array:
    """White is 1.0, 255 or 65535. Other integer types take the stored numbers, as an image of labels needs."""
    if values.dtype == dtype:
        return values
    if dtype.kind == "b":
        return np.asarray(values > white / 2)
    if dtype.kind == "f":
        return np.divide(values, white, dtype=np.float64).astype(dtype)
    scaled = np.rint(values * (np.iinfo(dtype).max / white if dtype in _LEVELS else 1.0))
    if not (scaled.min() >= np.iinfo(dtype).min and scaled.max() <= np.iinfo(dtype).max):
        raise ValueError(f"its values, from {values.min()} to {values.max()}, do not fit {dtype}")
    return np.asarray(scaled, dtype)


def is_picture(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    return not dtype.names and 0 not in shape and (len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4))


def write_png(array: Array, path: Path, floats_are_levels: bool) -> None:
    """Floats that came from an image keep 0 as black and 1 as white. Other numbers are stretched over their range."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype == np.uint16 and array.ndim == 3:
        array = np.rint(array / 257).astype(np.uint8)
    if array.dtype not in _LEVELS:
        finite = array[np.isfinite(array)]
        is_fixed = array.dtype.kind == "b" or (floats_are_levels and array.dtype.kind == "f") or not finite.size
        black, white = (0.0, 1.0) if is_fixed else (float(finite.min()), float(finite.max()))
        levels = (array.astype(np.float64) / 2 - black / 2) / (white / 2 - black / 2 or 1)  # halved not to overflow
        array = np.rint(255 * np.nan_to_num(levels).clip(0, 1)).astype(np.uint8)
    pillow().fromarray(array).save(path, "PNG")
