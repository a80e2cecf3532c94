"""Kernels as a library for C and C++ programs."""
