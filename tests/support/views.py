"""Puts an array inside a larger buffer."""

import numpy as np

import krn


def embedding(choose, shape):
    """A larger shape, and an index that takes this one from it."""
    larger, index = [], []
    for length in (*shape, None):
        if choose.random() < 0.3 and len(shape) < 3:
            larger.append(3)
            index.append(choose.randrange(3))
        if length is not None:
            step, before, after = choose.choice(
                [(1, 0, 0), (1, 0, 0), (1, 1, 2), (1, 4, 4), (-1, 1, 0), (3, 2, 0), (-2, 1, 1)]
            )
            span = max((length - 1) * abs(step) + 1, 0)
            larger.append(before + span + after)
            index.append(slice(before, before + span, step) if step > 0 else slice(before + span - 1, before - 1, step))
    return tuple(larger), (*index, ...)


def as_view(choose, array, comm=None):
    shape, index = embedding(choose, array.shape)
    larger = np.zeros(shape, array.dtype)
    larger[index] = array
    return krn.buffer(larger, comm=comm).view[index]


def is_alone(view):
    """Whether the rest of its base is still zero. This clears the view."""
    view.fill(0)
    return not any(view.base.numpy().tobytes())
