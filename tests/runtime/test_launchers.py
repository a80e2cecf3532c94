"""What a process learns from its launcher and its control groups."""

import os
from math import inf

import pytest

from krn.backends.cpu.cores import quota
from krn.runtime import cores
from krn.runtime.launcher import read_launch

STEP = "SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=4(x2)"
DAEMON = "SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=1"  # of another launcher
HYDRA = "MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4"


def launch_in(text):
    return read_launch(dict(word.split("=") for word in text.split()))


@pytest.mark.parametrize(
    ("environment", "launcher"),
    [
        (STEP, "Slurm"),
        (f"{STEP} PMI_RANK=5 PMI_SIZE=8 PMI_FD=9", "Slurm"),
        (f"{STEP} PMIX_RANK=5 PMIX_NAMESPACE=slurm.pmix.7.0", "Slurm"),
        (f"{STEP} PALS_RANKID=5 PALS_LOCAL_RANKID=1", "Slurm"),
        (f"{DAEMON} {HYDRA} PMI_RANK=5 PMI_SIZE=8", "MPICH"),
        (f"{DAEMON} {HYDRA} PMI_ID=5 PMI_PORT=node:1", "MPICH"),
        (f"{DAEMON} PMIX_RANK=5 PMIX_NAMESPACE=prterun@1", "PMIx"),
        ("PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4 PMI_RANK=5 PMIX_RANK=5", "PALS"),
        ("MV2_COMM_WORLD_RANK=5 MV2_COMM_WORLD_SIZE=8 MV2_COMM_WORLD_LOCAL_RANK=1 PMI_ID=5", "MVAPICH"),
        ("ALPS_APP_PE=5", "ALPS"),
    ],
)
def test_each_launcher_is_known(environment, launcher):
    job = launch_in(environment)
    assert (job.launcher, job.rank, job.local_rank % 4, job.may_have_peers) == (launcher, 5, 1, True)


def test_mpi_is_asked_only_where_there_may_be_peers():
    assert launch_in("PMIX_RANK=0").may_have_peers
    for environment in ("", "SLURM_PROCID=0 SLURM_NTASKS=4", DAEMON, "PMI_RANK=0 PMI_SIZE=1"):
        assert not launch_in(environment).may_have_peers


@pytest.mark.parametrize(
    ("environment", "allowed", "granted", "threads"),
    [
        (f"{STEP} PMI_RANK=5 PMI_SIZE=8", 16, inf, 16),
        (STEP, 64, inf, 16),
        (f"{STEP} SLURM_CPUS_ON_NODE=8", 8, inf, 2),
        (f"{HYDRA} PMI_ID=5", 16, inf, 4),
        (f"{HYDRA} PMI_ID=5", 64, 7.5, 2),
        (STEP, 16, 2, 1),
    ],
)
def test_cores_are_divided_once(monkeypatch, environment, allowed, granted, threads):
    monkeypatch.setattr(os, "environ", dict(word.split("=") for word in environment.split()))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(cores, "allowed_cores", lambda: allowed)
    monkeypatch.setattr(cores, "quota", lambda: granted)
    assert cores.share_of_cores(launch_in(environment)) == threads


V1 = "/docker/a /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"
V2 = "/ /cg rw shared:4 - cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("group", "mount", "files", "expected"),
    [
        ("0::/", V2, {"cpu.max": "150000 100000"}, 1.5),
        ("0::/a/b", V2, {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000", "c/cpu.max": "1 100000"}, 2),
        ("0::/a", V2, {}, inf),
        ("2:cpu,cpuacct:/docker/a", V1, {"cpu,cpuacct/cpu.cfs_quota_us": 150, "cpu,cpuacct/cpu.cfs_period_us": 50}, 3),
        ("2:cpu,cpuacct:/docker/a", V1, {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 50}, inf),
    ],
)
def test_the_quota_is_the_least_of_the_groups(tmp_path, group, mount, files, expected):
    assert quota(tmp_path) == inf
    own = {"../proc/self/cgroup": f"3:cpuset:/c\n{group}", "../proc/self/mountinfo": f"36 27 0:32 {mount}"}
    for name, text in (own | files).items():
        path = (tmp_path / "cg" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert quota(tmp_path) == expected
