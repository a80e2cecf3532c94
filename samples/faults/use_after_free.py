"""A buffer that is read after it was freed."""

import krn

scratch = krn.zeros(8, "f32", name="scratch")
scratch.free()
scratch.numpy()
