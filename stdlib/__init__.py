"""Common algorithms on NumPy arrays, buffers and device arrays.

Each takes the options of `krn.compile` as keywords. As with a launch, results are NumPy arrays or scalars if all
arguments are NumPy arrays, and otherwise buffers, which may still be being computed.
"""

from krn.stdlib.blas import axpy, gemm, gemv, spmv, transpose
from krn.stdlib.convolution import convolve2d
from krn.stdlib.fourier import fft, ifft, irfft, rfft
from krn.stdlib.histograms import bincount, histogram
from krn.stdlib.reductions import argmax, argmin, dot, max, min, sum
from krn.stdlib.scans import compact, exclusive_scan, inclusive_scan
from krn.stdlib.sorting import argsort, sort, sort_by_key

__all__ = [
    "argmax",
    "argmin",
    "argsort",
    "axpy",
    "bincount",
    "compact",
    "convolve2d",
    "dot",
    "exclusive_scan",
    "fft",
    "gemm",
    "gemv",
    "histogram",
    "ifft",
    "inclusive_scan",
    "irfft",
    "max",
    "min",
    "rfft",
    "sort",
    "sort_by_key",
    "spmv",
    "sum",
    "transpose",
]
