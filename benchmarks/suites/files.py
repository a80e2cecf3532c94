"""A simulation's frame without a file, and with HDF5 from krn in the background, from krn at once, and from h5py."""

from benchmarks.harness.suite import Peer, Suite

SUITE = Suite(
    cases=("frame",),
    peers=tuple(
        Peer(writer, "benchmarks.files", {"KRN_BACKEND": "cpu", "BENCHMARK_WRITER": writer})
        for writer in ("none", "background", "waiting", "h5py")
    ),
)
