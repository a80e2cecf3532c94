"""Modules, and their kernels and programs as Python callables."""
