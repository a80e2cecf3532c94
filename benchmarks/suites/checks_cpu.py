"""What `bounds` and `full` cost on the CPU."""

from benchmarks.kernels.check_levels import check_levels

SUITE = check_levels("cpu")
