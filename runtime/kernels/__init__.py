"""Modules, their kernels, and the code made for them."""
