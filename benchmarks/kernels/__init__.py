"""The standard kernels: the problems, and one module for each peer that solves them."""

STANDARD = (
    "triad", "dot", "wave", "heat", "convolution", "transpose",
    "matmul", "nbody", "mandelbrot", "black-scholes", "histogram", "spmv",
)  # fmt: skip
