"""The wave, carried on from its last checkpoint. Each run may have another number of ranks:

mpiexec -n 2 python main.py
mpiexec -n 3 python main.py
"""

import shutil
from pathlib import Path

import numpy as np

import krn

FOLDER = Path("out/checkpoints")
SHAPE = (120, 160)


def begin(mod):
    u, up = krn.zeros(SHAPE, "f32"), krn.zeros(SHAPE, "f32")
    for state in (u, up):
        mod.drop(state, 50.0, 60.0, 4.0)
    return u, up


def advance(mod, u, up, steps):
    for _ in range(steps):
        mod.wave(u, up, 0.2)
        u, up = up, u
    return u, up


def load(mod):
    # Each file appears whole or not at all, and u.npy is written last: a checkpoint that has it is complete.
    step = max((int(path.parent.name) for path in FOLDER.glob("*/u.npy")), default=0)
    if step == 0:
        return 0, *begin(mod)
    return step, krn.read_npy(FOLDER / f"{step}/u.npy"), krn.read_npy(FOLDER / f"{step}/up.npy")


def save(step, u, up):
    (FOLDER / str(step)).mkdir(parents=True, exist_ok=True)
    up.write_npy(FOLDER / f"{step}/up.npy")
    u.write_npy(FOLDER / f"{step}/u.npy")


def main(steps=50):
    mod = krn.load(Path(__file__).parents[1] / "wave/wave.krn")
    first, u, up = load(mod)
    u, up = advance(mod, u, up, steps)
    save(first + steps, u, up)

    uninterrupted, _ = advance(mod, *begin(mod), first + steps)
    result = u.numpy()
    np.testing.assert_array_equal(result, uninterrupted.numpy())
    if krn.rank() == 0:
        if first:
            shutil.rmtree(FOLDER / str(first))
        print(f"checkpoint: steps {first} to {first + steps} have the same bits as a run that never stopped")
    return result


if __name__ == "__main__":
    main()
