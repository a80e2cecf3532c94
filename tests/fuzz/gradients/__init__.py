"""Random kernels and programs, whose `vjp` and `jvp` must agree with the interpreter's dual numbers."""
