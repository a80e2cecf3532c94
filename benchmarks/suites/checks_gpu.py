"""What `bounds` and `full` cost on CUDA, beside compute-sanitizer's memcheck on the unchecked kernels."""

from benchmarks.harness.suite import Peer
from benchmarks.kernels.check_levels import MODULE, check_levels

SUITE = check_levels(
    "cuda",
    Peer(
        "memcheck",
        MODULE,
        {"KRN_BACKEND": "cuda", "KRN_CHECK": "off"},
        launcher=("compute-sanitizer", "--tool", "memcheck", "--report-api-errors", "no"),
    ),
)
