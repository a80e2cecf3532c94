"""What the launcher tells each process through the environment. Reading it does not start MPI."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cache

# The job's size, this rank, the ranks on this node and this one's place among them. An `mpiexec` inside a Slurm job
# leaves Slurm's variables set too, so those come last.
_VARIABLES = {
    "Open MPI": (
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
    ),
    "MPICH": ("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"),
    "Slurm": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_TASKS_PER_NODE", "SLURM_LOCALID"),
}


@dataclass(frozen=True)
class Launch:
    launcher: str | None = None
    size: int = 1
    rank: int = 0
    local_size: int = 1
    local_rank: int = 0


def _number(default: int, *variables: str) -> int:
    """The number that the first of these to be set starts with: Slurm writes a node's tasks as `4(x2),3`."""
    for variable in variables:
        leading = os.environ.get(variable, "").split("(")[0].split(",")[0]
        if leading.isdecimal():
            return int(leading)
    return default


@cache
def launched() -> Launch:
    *_, slurm_local_size, slurm_local_rank = _VARIABLES["Slurm"]  # srun also speaks MPICH's protocol, less these
    for launcher, (size, rank, local_size, local_rank) in _VARIABLES.items():
        if size in os.environ:
            return Launch(
                launcher,
                _number(1, size),
                _number(0, rank),
                _number(1, local_size, slurm_local_size, size),
                _number(0, local_rank, slurm_local_rank, rank),
            )
    return Launch()
