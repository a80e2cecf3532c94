"""Images as arrays, and arrays as pictures."""

from __future__ import annotations

import struct
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from krn.backends.errors import BackendError
from krn.compiler.signature import AccessorParameter
from krn.dsl.layout import dtype_of
from krn.runtime.arrays.halves import kind_of, widened
from krn.runtime.arrays.host import Array, converted

PNG = b"\x89PNG"
READINGS = ("labels", "colours")  # as in `labels:mask.png`
_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0  # a TIFF tag, and one of its values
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


@dataclass(frozen=True)
class Picture:
    samples: Array  # rows, columns and channels, upright and at the file's own depth: grey or RGB, perhaps with alpha
    indices: Array | None  # into its palette, if it has one
    reading: str  # one of READINGS, if the user chose


def read(path: Path, reading: str) -> Picture:
    try:
        image = pillow().open(path)
    except pillow().UnidentifiedImageError:
        raise ValueError("it is neither a .npy file nor an image that Pillow reads") from None
    with image:
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":  # a camera's JPEG with its preview
            raise ValueError(f"it holds {image.n_frames} frames; save one, or all of them as a .npy file")
        layouts = {_layout(tile) for tile in image.tile}
        is_inverted = image.format == "TIFF" and image.tag_v2.get(_PHOTOMETRIC) == _WHITE_IS_ZERO
        transparent = _transparent_colour(path) if image.format == "PNG" else None
        samples = _samples(image)
        indices = np.asarray(_upright(image).getchannel(0)) if image.mode in ("P", "PA") else None
    if samples.dtype == np.uint8 and any(";16" in layout and layout[-1] in _OTHER_ORDER for layout in layouts):
        samples = _with_low_bytes(path, samples)
    if is_inverted and samples.dtype == np.uint16:  # Pillow inverts only up to 8 bits
        samples = ~samples
    if transparent is not None:
        colour = samples[..., : len(transparent)]
        samples = np.dstack([colour, (colour != transparent).any(2).astype(colour.dtype) * _white(colour)])
    if reading == "labels" and indices is None:
        raise ValueError("it has no palette, so it has no labels other than its levels; leave out `labels:`")
    return Picture(samples, indices, reading)


def _transparent_colour(path: Path) -> list[int] | None:
    """That of a grey or RGB PNG, on the scale of its samples. Pillow matches it only at some depths."""
    with path.open("rb") as file:
        depth, colour_type = file.read(33)[24:26]  # the signature and the first chunk
        while colour_type in (0, 2) and len(head := file.read(8)) == 8 and head[4:] != b"IDAT":
            body = file.read(int.from_bytes(head[:4]) + 4)[:-4]
            if head[4:] == b"tRNS":
                levels = struct.unpack_from(">3H" if colour_type else ">H", body)
                return [level % 2**depth * (1 if depth == 16 else 255 // (2**depth - 1)) for level in levels]
    return None


def _white(samples: Array) -> int:
    return int(np.iinfo(samples.dtype).max) if samples.dtype in _LEVELS else 1


def _upright(image: Any) -> Any:
    from PIL import ImageOps

    return ImageOps.exif_transpose(image)


def _layout(tile: Any) -> str:
    """How Pillow unpacks a part of a file, such as `RGB;16B`."""
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _samples(image: Any) -> Array:
    is_16_bits = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
    image = _upright(image)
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


def fitted(picture: Picture, accessor: AccessorParameter) -> Array:
    """An image with the axes, the channels and the element type that an accessor declares."""
    samples, dtype, dims = picture.samples, dtype_of(accessor.element), accessor.dims
    if dtype.names or dtype.kind == "c" or not 1 <= len(dims) <= 3:
        raise ValueError("an image needs an accessor of real numbers, as [H, W], [H, W, C] or [N]")
    own = 1 if picture.reading == "labels" else samples.shape[2]
    channels = 1 if len(dims) == 2 else dims[2] if len(dims) == 3 and isinstance(dims[2], int) else own
    if not 1 <= channels <= 4:
        raise ValueError(f"an image has 1 to 4 channels, not {channels}")
    if picture.reading == "labels" and channels > 1:
        raise ValueError(f"labels have one channel, not {channels}")
    if picture.indices is not None and channels == 1 and _takes_labels(picture, dtype, accessor.name):
        values = _as_numbers(picture.indices[..., None], dtype)
    else:
        if channels % 2 and picture.reading != "colours":
            _require_opaque(samples, accessor.name)
        values = _in_type(_with_channels(samples, channels, _white(samples)), _white(samples), dtype)
    return values.reshape(-1) if len(dims) == 1 else values[..., 0] if len(dims) == 2 else values


def _takes_labels(picture: Picture, dtype: np.dtype[Any], name: str) -> bool:
    """Whether one channel of this type means a palette's indices, and not the brightness of its colours."""
    if picture.reading or kind_of(dtype) == "f":
        return picture.reading == "labels"
    assert picture.indices is not None
    colour = picture.samples[..., :3]
    is_grey = bool((colour == colour[..., :1]).all())
    holds_levels = dtype in _LEVELS or dtype.kind == "b"
    if is_grey == holds_levels:  # a grey picture that an optimiser has given a palette, or labels in colours
        return not is_grey
    brightness = _in_type(_with_channels(colour, 1, 255), 255, dtype if holds_levels else np.dtype(np.int64))
    if np.array_equal(brightness[..., 0], picture.indices.astype(brightness.dtype)):
        return True
    raise ValueError(
        "it has a palette, so its pixels may mean their indices, as labels do, or the brightness of their colours; "
        f"write {name}=labels:FILE or {name}=colours:FILE"
    )


def _require_opaque(samples: Array, name: str) -> None:
    """What lies under clear pixels is arbitrary, and often the same black as the ink."""
    if samples.shape[2] % 2 == 0 and (clear := np.count_nonzero(samples[..., -1] != _white(samples))):
        raise ValueError(
            f"its alpha channel makes {clear} of its pixels transparent, but the accessor has no channel for alpha; "
            f"declare 2 or 4 channels, flatten the image onto a background, or write {name}=colours:FILE to drop alpha"
        )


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
    if kind_of(dtype) == "f":
        return converted(np.divide(values, white, dtype=np.float64), dtype)
    return _as_numbers(np.rint(values * (np.iinfo(dtype).max / white if dtype in _LEVELS else 1.0)), dtype)


def _as_numbers(values: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "iu" and not (values.min() >= np.iinfo(dtype).min and values.max() <= np.iinfo(dtype).max):
        raise ValueError(f"its values, from {values.min():.0f} to {values.max():.0f}, do not fit {dtype}")
    return converted(values, dtype)


def is_picture(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    is_real = not dtype.names and dtype.kind != "c"
    return is_real and 0 not in shape and (len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4))


def write_png(array: Array, path: Path, floats_are_levels: bool) -> None:
    """Floats that came from an image keep 0 as black and 1 as white. Other numbers are stretched over their range."""
    array = widened(array)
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
