"""Modules, and their kernels and programs as Python callables."""

from krn.runtime.kernels import casts as casts  # it completes `Buffer`
