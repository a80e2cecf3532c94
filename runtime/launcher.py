"""What the launcher tells each process through the environment. Reading it does not start MPI."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple


class _Variables(NamedTuple):
    """A launcher sets at least one of the first two."""

    rank: str
    size: str = ""
    local_rank: str = ""
    local_size: str = ""


# A launcher leaves the variables of the one that started it, as `mpiexec` does in a Slurm job, so inner ones are first.
_LAUNCHERS = (
    ("Open MPI", _Variables(*(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))),
    ("MVAPICH", _Variables(*(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))),
    ("jsrun", _Variables(*(f"JSM_NAMESPACE_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))),
    ("MPICH", _Variables("PMI_ID", "", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")),  # with -pmi-port
    ("PALS", _Variables("PALS_RANKID", "", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE")),
    ("MPICH", _Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")),
    ("PMIx", _Variables("PMIX_RANK", "", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")),
    ("ALPS", _Variables("ALPS_APP_PE")),
    ("Flux", _Variables("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID")),
)
_SLURM = _Variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE")


@dataclass(frozen=True)
class Launch:
    launcher: str | None = None
    rank: int = 0
    told_size: int | None = 1  # None where only MPI knows
    told_local_rank: int | None = None
    told_local_size: int | None = None

    @property
    def size(self) -> int:
        """At least this."""
        return self.told_size or max(self.rank + 1, self.told_local_size or 1)

    @property
    def may_have_peers(self) -> bool:
        return self.told_size != 1

    @property
    def local_rank(self) -> int:
        return self.rank if self.told_local_rank is None else self.told_local_rank

    @property
    def local_size(self) -> int:
        """The ranks on this node."""
        return self.told_local_size or self.size


def _launch(launcher: str, variables: _Variables, environment: Mapping[str, str]) -> Launch:
    # Slurm writes the tasks of its nodes as `4(x2),3`.
    texts = (environment.get(name, "").split("(")[0].split(",")[0] for name in variables)
    rank, *others = (int(text) if text.isdecimal() else None for text in texts)
    return Launch(launcher, rank or 0, *others)


def _is_from_srun(job: Launch, step: Launch, environment: Mapping[str, str]) -> bool:
    """srun also speaks the protocols of other launchers, and sets some of their variables."""
    if job.launcher == "PMIx":
        return environment.get("PMIX_NAMESPACE", "").startswith("slurm.")
    is_alike = job.rank == step.rank and job.told_size in (None, step.size)
    return job.launcher in ("MPICH", "PALS") and is_alike and job.told_local_size is None


def read_launch(environment: Mapping[str, str]) -> Launch:
    step = _launch("Slurm", _SLURM, environment) if _SLURM.size in environment else None
    for launcher, variables in _LAUNCHERS:
        if variables.rank in environment or variables.size in environment:
            job = _launch(launcher, variables, environment)
            return step if step and step.size > 1 and _is_from_srun(job, step, environment) else job
    return step or Launch()


_known: list[Launch] = []


def launched() -> Launch:
    if not _known:
        _known.append(read_launch(os.environ))
    return _known[0]


def learn(**facts: int) -> None:
    """Add what MPI says, once it runs."""
    _known[0] = replace(launched(), **facts)  # type: ignore[arg-type]
