"""How the ranks of a node divide its cores."""

from __future__ import annotations

import os
from math import ceil

from krn.backends.cpu.cores import allowed_cores, quota
from krn.runtime.launcher import Launch


def share_of_cores(job: Launch) -> int:
    """The cores that this process may use, less those that are better left to its neighbours."""
    allowed = shared = allowed_cores()
    if job.launcher != "MPICH" or "HYDRA_USER_PROVIDED_BINDING" in os.environ:
        # The others bind ranks to cores unasked, so `allowed` may already be a share.
        allotted = os.environ.get("SLURM_CPUS_ON_NODE", "")
        shared = max(allowed, int(allotted)) if allotted.isdecimal() else os.cpu_count() or 1
    return max(1, min(allowed, ceil(min(shared, quota())) // job.local_size))
