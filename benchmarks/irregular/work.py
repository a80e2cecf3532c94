"""What the cases share."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import krn
from benchmarks.harness.process import ROOT

SOURCE = Path(__file__).with_name("irregular.krn")


@dataclass(frozen=True)
class Work:
    run: Callable[[], object]
    steps: int  # in a run
    # For this rank: the bytes received over those needed, and those held over its share and ghosts.
    traffic: tuple[float, float] | None = None
    wait: Callable[[], object] = krn.sync


def sample(name):
    return runpy.run_path(str(ROOT / "samples" / name / "main.py"))


def require(is_right, what):
    """Spare ranks cannot know of a wrong result, so the whole job must end."""
    if not is_right:
        raise RuntimeError(f"wrong result: {what}")


def bytes_of(run):
    """What this rank receives in a run, and holds after it."""
    krn.sync()
    before = krn.stats()["bytes_received"]
    run()
    krn.sync()
    return krn.stats()["bytes_received"] - before, krn.stats()["bytes_allocated"]


def owned(buffer):
    """A mask of the elements that this rank owns."""
    mask = np.zeros(buffer.shape, bool)
    for region, _ in buffer.local_parts():
        mask[region] = True
    return mask


def count_ghosts(indices, is_owned):
    """How many different elements among these are another rank's."""
    return len(np.unique(indices[~is_owned[indices]]))


def rows_of(comm, count):
    return slice(count * comm.rank // comm.size, count * (comm.rank + 1) // comm.size)
