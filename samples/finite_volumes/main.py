"""A dam breaks in a channel of irregular triangles. The depths must follow Stoker's exact solution."""

from pathlib import Path

import numpy as np
from scipy.optimize import brentq
from scipy.spatial import Delaunay

import krn

GRAVITY, DEEP, SHALLOW = 9.81, 2.0, 1.0
LENGTH, WIDTH, DURATION = 8.0, 1.0, 0.6


def channel(mod, across):
    """Its cells, faces and the cells' centres. Neighbours have near numbers, so a rank's range is one piece of it."""
    along = round(across * LENGTH / WIDTH)
    points = np.indices((along + 1, across + 1), float).transpose(1, 2, 0)
    points[1:-1, 1:-1] += np.random.default_rng(0).uniform(-0.3, 0.3, (along - 1, across - 1, 2))
    points = points.reshape(-1, 2) * (WIDTH / across) - [LENGTH / 2, 0]
    corners = Delaunay(points).simplices  # each anticlockwise
    corners = corners[np.argsort(points[corners, 0].mean(1), kind="stable")]

    # Each triangle has three sides, and a face is the one or two sides between the same points.
    ends = np.stack([corners, np.roll(corners, -1, 1)], 2).reshape(-1, 2).astype(np.int64)
    _, first, same = np.unique(ends.min(1) * len(points) + ends.max(1), return_index=True, return_inverse=True)
    lefts, face_of = np.unique(first[same], return_inverse=True)
    is_left = lefts[face_of] == np.arange(len(ends))
    sides = points[ends[:, 1]] - points[ends[:, 0]]
    lengths = np.hypot(*sides.T)

    faces, cells = np.zeros(len(lefts), mod.Face), np.zeros(len(corners), mod.Cell)
    faces["left"], faces["right"], faces["length"] = lefts // 3, -1, lengths[lefts]
    faces["right"][face_of[~is_left]] = np.flatnonzero(~is_left) // 3
    faces["normal"] = sides[lefts, ::-1] * [1, -1] / lengths[lefts, None]
    cells["faces"], cells["signs"] = face_of.reshape(-1, 3), np.where(is_left, 1, -1).reshape(-1, 3)
    cells["area"] = np.linalg.det(sides.reshape(-1, 3, 2)[:, :2]) / 2
    cells["radius"] = 2 * cells["area"] / lengths.reshape(-1, 3).sum(1)
    return cells, faces, points[corners].mean(1)


def behind_a_dam(centres):
    return np.where(centres[:, :1] < 0, DEEP, SHALLOW) * [1, 0, 0]


def stoker(x, t):
    """A rarefaction runs into the deep water, and a bore into the shallow, with a plateau between them."""

    def speed(depth):
        return 2 * (np.sqrt(GRAVITY * DEEP) - np.sqrt(GRAVITY * depth))

    plateau = brentq(lambda h: speed(h) - (h - SHALLOW) * np.sqrt(GRAVITY / 2 * (1 / h + 1 / SHALLOW)), SHALLOW, DEEP)
    fan = (2 * np.sqrt(GRAVITY * DEEP) - x / t) ** 2 / (9 * GRAVITY)
    return np.where(x / t < speed(plateau) * plateau / (plateau - SHALLOW), np.clip(fan, plateau, DEEP), SHALLOW)


def main(across=16):
    mod = krn.load(Path(__file__).with_name("finite_volumes.krn"))
    cells, faces, centres = channel(mod, across)
    before = behind_a_dam(centres)
    state = krn.buffer(before)
    steps = int(mod.flow(krn.buffer(cells), krn.buffer(faces), state, DURATION))

    after, area = state.numpy(), cells["area"]
    np.testing.assert_allclose(area @ after[:, 0], area @ before[:, 0], rtol=1e-12)
    # Until a wave reaches an end, the still water there pushes with a constant force.
    np.testing.assert_allclose(area @ after[:, 1], GRAVITY / 2 * (DEEP**2 - SHALLOW**2) * WIDTH * DURATION, rtol=1e-3)
    error = np.average(abs(after[:, 0] - stoker(centres[:, 0], DURATION)), weights=area)
    assert error < 0.4 * WIDTH / across, error  # the scheme is of first order
    if krn.rank() == 0:
        print(f"finite_volumes: after {steps} steps on {len(cells)} triangles, depths are {error:.3f} m from Stoker's")
    return after


if __name__ == "__main__":
    main()
