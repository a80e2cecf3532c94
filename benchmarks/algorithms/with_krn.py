"""krn.stdlib, with the default checks. Each call allocates its result, as PyTorch's does."""

import numpy as np

import krn
from benchmarks.algorithms import ODD_FACTORS, checked, size_in_bits
from benchmarks.kernels.with_krn import start
from benchmarks.transport import with_krn as transport
from krn import stdlib

__all__ = ["prepare", "start"]

KEYS = """
kernel make(bits: i64, factors: i64[2], keys: write i32[N]) over (i in 0..N) {
    var rank = i;
    for k in 0..2 {
        rank = rank * factors[k] & N - 1;
        rank ^= rank >> bits / 2;
    }
    keys[i] = i32(rank * ((1 << 32 - bits) - 1) + rank / 2 - (1 << 31));
}
"""
ALGORITHMS = {"scan": stdlib.inclusive_scan, "sort": stdlib.sort, "argsort": stdlib.argsort}


def prepare(case, settings):
    if case == "photons":
        return transport.prepare(case, settings)
    bits = size_in_bits(settings)
    keys = krn.empty(2**bits, "i32")
    krn.compile(KEYS).make(bits, np.array(ODD_FACTORS), keys)
    return checked(case, settings, ALGORITHMS, keys, np.asarray, krn.sync)
