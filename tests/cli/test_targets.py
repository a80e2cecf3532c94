"""No command changes what it reads, or the kind of a file that it writes."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

SOURCE = "kernel k(x: readwrite u8[H, W], y: write u8[H, W]) over (j in 0..H, i in 0..W) { y[j, i] = x[j, i] + 1; }"


@pytest.mark.parametrize(
    "words",
    [
        "run k.krn x=data/x.npy -o build/../data",
        "run k.krn x=data/x.npy -o alias",
        "run k.krn x=alias/x.npy -o new/../links",
        "run k.krn x=data/x.png -o a/b/../../data --png",
        "run k.krn x=colours:data/x.png -o data --png",
        "explain k.krn x=data/x.npy --ranks 2 --svg new/../data/x.npy",
        "explain k.krn H=4 W=4 --svg k.krn",
        "emit k.krn --target opencl -o links",
        "build k.krn --target opencl -o new --depfile new/../k.krn",
    ],
)
def test_an_input_is_never_overwritten(cli, words):
    for folder in ("data", "links"):
        os.mkdir(folder)
    np.save("data/x.npy", np.ones((4, 4), np.uint8))
    Image.new("L", (4, 4)).save("data/x.png")
    Path("k.krn").write_text(SOURCE)
    for link, target in {"alias": "data", "links/y.npy": "../data/x.npy", "links/k.cl": "../k.krn"}.items():
        os.symlink(target, link)

    def everything():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = everything()
    assert "would change the" in cli(words, status=2).err
    assert everything() == before


def test_outputs_keep_modes_links_and_pipes(cli):
    os.mkdir("out")
    Path("private.npy").touch(0o600)
    os.symlink("../private.npy", "out/y.npy")
    os.mkfifo("out/x.png")
    with ThreadPoolExecutor() as pool:
        picture = pool.submit(Path("out/x.png").read_bytes)
        cli("run k.krn x=fill:1 H=1 W=2 -o out --png", source=SOURCE)
    assert picture.result().startswith(b"\x89PNG")
    assert (np.load("private.npy").tolist(), stat.S_IMODE(os.stat("private.npy").st_mode)) == ([[2, 2]], 0o600)
    assert os.stat("out/x.npy").st_mode == os.stat("k.krn").st_mode
    os.remove("out/x.npy")
    os.symlink("y.npy", "out/x.npy")
    assert "one file" in cli("run k.krn x=fill:1 H=1 W=2 -o out", status=2).err
