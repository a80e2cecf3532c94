"""The program that `krn doctor` runs: `python -m krn.cli.trial DEVICE RANKS`. It prints what went wrong."""

import sys

import numpy as np

import krn

SOURCE = """
struct Sample { flag: bool, count: i64, place: f32[3], tag: u16 }

kernel stamp(sample: Sample, out: write Sample[N]) over (i in 0..N) {
    out[i] = Sample(flag = sample.flag, count = sample.count + i, place = sample.place, tag = sample.tag);
}

kernel gaps(samples: read Sample[N], total: reduce(+) i64) over (i in 1..N) {
    total += samples[i].count - samples[i - 1].count;
}
"""
COUNT = 1000


def complaint(device: str, ranks: int) -> str | None:
    if krn.size() != ranks:
        return f"mpiexec started {ranks} processes, but each is alone; it does not belong to the MPI that mpi4py uses"
    module = krn.compile(SOURCE, backend=device)
    expected = np.full(COUNT, np.array((True, 1 << 40, [1.5, -2, 3], 0xBEEF), module.Sample))
    samples = krn.empty(COUNT, module.Sample)
    module.stamp(expected[0], samples)
    expected["count"] += np.arange(COUNT)
    if module.gaps(samples).item() != COUNT - 1 or (samples.numpy() != expected).any():
        return "a struct came back changed from a kernel"
    return None


if __name__ == "__main__":
    try:
        found = complaint(sys.argv[1], int(sys.argv[2]))
    except krn.KrnError as error:
        found = " ".join(str(error).split())
    if found:
        print(found, flush=True)
        sys.exit(1)
