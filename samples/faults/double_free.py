"""A swap that went wrong leaves two names for one buffer, and both are freed."""

import krn

old, new = krn.zeros(8, "f32", name="old"), krn.zeros(8, "f32", name="new")
old = new
old.free()
new.free()
