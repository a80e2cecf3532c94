"""`krn run` on images as people save them, and `--png`."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage
from skimage import data

from support.machine import ROOT

COPIES = """
kernel grey<T>(a: read T[H, W], b: write T[H, W]) over (y in 0..H, x in 0..W) { b[y, x] = a[y, x]; }
kernel own<T>(a: read T[H, W, C], b: write T[H, W, C])
    over (y in 0..H, x in 0..W, c in 0..C) { b[y, x, c] = a[y, x, c]; }
kernel rgb(a: read u8[H, W, 3], b: write u8[H, W, 3]) over (y in 0..H, x in 0..W) { b[y, x] = a[y, x]; }
kernel rgba(a: read u8[H, W, 4], b: write u8[H, W, 4]) over (y in 0..H, x in 0..W) { b[y, x] = a[y, x]; }
kernel flat(a: read u8[N], b: write u8[N]) over (i in 0..N) { b[i] = a[i]; }
kernel wide(a: read u8[H, W, 5]) { }
"""
DEEP = np.random.default_rng(0).integers(0, 1 << 16, (5, 7, 4), np.uint16)
RGB = (DEEP[..., :3] >> 8).astype(np.uint8)
GREY = RGB[..., 0]


@pytest.fixture
def copied(cli):
    def copy(kernel, file, *words):
        cli("run k.krn", kernel, f"a={file}", "-o out", *words, source=COPIES)
        return np.load("out/b.npy")

    return copy


def test_a_photograph_is_blurred_as_scipy_does(cli, backend):
    photograph = data.astronaut()
    Image.fromarray(photograph).save("photograph.png", compress_level=1)
    cli("run", ROOT / "samples/convolution/convolution.krn", "blur image=photograph.png -o out --png")
    binomial = np.array([1, 4, 6, 4, 1]) / 16
    expected = ndimage.convolve(photograph.astype(float), np.outer(binomial, binomial)[..., None], mode="nearest")
    np.testing.assert_allclose(np.load("out/blurred.npy"), expected, atol=0.5)
    np.testing.assert_array_equal(Image.open("out/blurred.png"), np.load("out/blurred.npy"))


def save_deep_png(samples, path, depth=16, transparent=()):
    """Pillow writes no colour in 16 bits, and no grey in 2 or 4."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    height, width, channels = samples.shape
    header = struct.pack(">IIBBBBB", width, height, depth, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    bits = samples[..., None] >> np.arange(depth)[::-1] & 1
    rows = zlib.compress(b"".join(b"\0" + np.packbits(row).tobytes() for row in bits))
    header = chunk(b"IHDR", header) + (chunk(b"tRNS", np.array(transparent, ">u2").tobytes()) if transparent else b"")
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def test_one_grey_picture_in_many_files_reads_the_same(copied):
    picture, deep = Image.fromarray(GREY), GREY.astype(np.uint16) * 257
    for name in ("L.png", "LA.png", "RGB.bmp", "RGBA.PNG", "L.gif", "P.png", "L.pgm", "L.tif"):
        picture.convert(name.split(".")[0]).save(name)
    for name in ("deep.png", "deep.pgm"):
        Image.fromarray(deep).save(name)
    tifffile.imwrite("big-endian.tif", deep, byteorder=">")
    save_deep_png(np.dstack([deep] * 3), "deep-colour.png")
    upright = Image.Exif()
    upright[0x0112] = 6  # the camera was turned
    Image.fromarray(np.rot90(GREY)).save("turned.png", exif=upright)
    for path in list(Path().iterdir()):
        np.testing.assert_array_equal(copied("grey", path, "T=u8"), GREY, err_msg=path.name)
        np.testing.assert_array_equal(copied("grey", path, "T=f32"), np.float32(GREY / 255), err_msg=path.name)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_png_keeps_all_16_bits(copied, channels):
    save_deep_png(DEEP[..., :channels], "deep.png")
    np.testing.assert_array_equal(copied("own", "deep.png"), DEEP[..., :channels], strict=True)


@pytest.mark.parametrize("settings", [{"byteorder": "<"}, {"byteorder": ">"}, {"compression": "zlib"}], ids=str)
def test_a_colour_tiff_keeps_all_16_bits(copied, settings):
    tifffile.imwrite("deep.tif", DEEP[..., :3], photometric="rgb", **settings)
    np.testing.assert_array_equal(copied("own", "deep.tif"), DEEP[..., :3], strict=True)


def test_the_accessor_chooses_the_channels(copied):
    Image.fromarray(RGB).quantize(64, method=Image.Quantize.MAXCOVERAGE).save("palette.png")
    Image.fromarray(np.dstack([RGB, GREY])).save("alpha.png")
    Image.fromarray(GREY).save("grey.png")
    np.testing.assert_array_equal(copied("own", "palette.png"), RGB)
    np.testing.assert_array_equal(copied("own", "alpha.png"), np.dstack([RGB, GREY]))
    np.testing.assert_array_equal(copied("rgb", "colours:alpha.png"), RGB)
    np.testing.assert_array_equal(copied("rgba", "grey.png"), np.dstack([GREY] * 3 + [np.full_like(GREY, 255)]))
    np.testing.assert_allclose(copied("grey", "colours:alpha.png"), Image.fromarray(RGB).convert("L"), atol=1)
    np.testing.assert_array_equal(copied("flat", "grey.png"), GREY.ravel())
    np.testing.assert_array_equal(copied("grey", "grey.png", "T=i32"), GREY)


def test_jpeg_cmyk_one_bit_and_float_images(copied):
    Image.fromarray(RGB).convert("CMYK").save("print.jpg")
    Image.fromarray(GREY > 99).save("mask.png")
    Image.fromarray(np.float32(GREY) - 7).save("heights.tif")
    np.testing.assert_array_equal(copied("own", "print.jpg"), Image.open("print.jpg").convert("RGB"))
    np.testing.assert_array_equal(copied("grey", "mask.png", "T=bool"), GREY > 99)
    np.testing.assert_array_equal(copied("grey", "heights.tif"), np.float32(GREY) - 7)


def test_images_that_cannot_be_used(cli):
    picture = Image.fromarray(RGB)
    picture.save("whole.png")
    Path("cut.png").write_bytes(Path("whole.png").read_bytes()[:90])
    picture.save("film.gif", save_all=True, append_images=[picture.rotate(180)])
    for words, text in {
        "own a=cut.png": "truncated",
        "own a=film.gif": "2 frames",
        "wide a=whole.png": "1 to 4 channels",
        "own a=whole.png T=i8": "do not fit int8",
    }.items():
        assert text in cli("run k.krn", words, source=COPIES, status=2).err


def test_pictures_of_outputs(cli, copied):
    Image.fromarray(GREY // 2).save("dim.png")
    copied("grey", "dim.png", "T=f32 --png")
    np.testing.assert_array_equal(Image.open("out/b.png"), GREY // 2)
    np.save("field.npy", [[-4, 1, 6], [np.nan, np.inf, -np.inf]])
    copied("grey", "field.npy", "--png")
    np.testing.assert_array_equal(Image.open("out/b.png"), [[0, 128, 255], [0, 255, 0]])
    assert "without a picture" in cli("run k.krn flat a=[1,2] -o out --png").err


LABELS = np.uint8([[0, 1, 2], [2, 2, 0]])


def save_labels(path, palette, **settings):
    image = Image.fromarray(LABELS).convert("P")
    image.putpalette(palette)
    image.save(path, **settings)


@pytest.mark.parametrize("name", ["l.png", "l.tif", "l.bmp"])
def test_a_palette_of_colours_holds_labels(cli, copied, name):
    save_labels(name, [0, 0, 0, 128, 0, 0, 0, 128, 0], **({"transparency": 0} if name == "l.png" else {}))
    np.testing.assert_array_equal(copied("grey", name, "T=i32"), LABELS)
    for type_ in ("u8", "u16", "f32"):
        np.testing.assert_array_equal(copied("grey", f"labels:{name}", f"T={type_}"), LABELS)
    np.testing.assert_array_equal(copied("grey", f"colours:{name}"), np.array([0, 38, 75])[LABELS])
    for type_ in ("u8", "bool"):
        assert "a=labels:FILE" in cli(f"run k.krn grey a={name} T={type_}", status=2).err


def test_a_palette_of_greys_holds_levels(cli, copied):
    save_labels("levels.png", np.repeat([0, 100, 200], 3).tolist())
    save_labels("both.png", np.repeat([0, 1, 2], 3).tolist())
    np.testing.assert_array_equal(copied("grey", "levels.png"), 100 * LABELS)
    np.testing.assert_array_equal(copied("grey", "both.png", "T=i32"), LABELS)
    assert "a=labels:FILE" in cli("run k.krn grey a=levels.png T=i32", status=2).err


@pytest.mark.parametrize(("channels", "depth"), [(1, 1), (1, 2), (1, 4), (1, 8), (1, 16), (3, 8), (3, 16)])
def test_a_png_keeps_its_transparent_colour(copied, channels, depth):
    white = 2**depth - 1
    for clear in (0, 1, white):
        samples = np.full((1, 4, channels), clear)
        samples[0, 1:, -1] ^= [1, white, 1 << depth - 1]
        save_deep_png(samples, "clear.png", depth, [clear] * channels)
        expected = np.dstack([samples / white, [[0, 1, 1, 1]]])
        np.testing.assert_allclose(copied("own", "clear.png", "T=f64"), expected)


@pytest.mark.parametrize("settings", [{}, {"compression": "zlib"}], ids=str)
def test_a_tiff_whose_white_is_zero(copied, settings):
    for picture in (GREY, DEEP[..., 0]):
        tifffile.imwrite("negative.tif", ~picture, photometric="miniswhite", **settings)
        np.testing.assert_array_equal(copied("grey", "negative.tif"), picture, strict=True)


def test_ink_on_a_clear_ground_is_not_read_as_black(cli):
    ink = Image.fromarray(np.dstack([0 * RGB, GREY]))
    for mode in ("RGBA", "LA"):
        ink.convert(mode).save("ink.png")
        for kernel in ("grey", "rgb"):
            assert "alpha" in cli("run k.krn", kernel, "a=ink.png", source=COPIES, status=2).err
