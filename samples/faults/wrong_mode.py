"""A store through a view that was opened for reading."""

import krn

heights = krn.zeros((4, 4), "f32", name="heights")
with heights.host("read") as view:
    view[0, 0] = 1.0
