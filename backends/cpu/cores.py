"""How many cores the system lets this process use."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from math import ceil, inf
from pathlib import Path, PurePosixPath


def allowed_cores() -> int:
    """Those that it may be scheduled on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """More threads than the quota would use it up early in each period, and then all be stopped."""
    return ceil(min(allowed_cores(), quota()))


def quota(root: Path = Path("/")) -> float:
    """The processor time that its control groups grant, in cores. A container's CPU limit is one."""
    least = inf
    with suppress(OSError):
        for group in control_groups(root, "cpu"):
            for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
                with suppress(OSError):
                    time, period = " ".join((group / name).read_text() for name in names).split()
                    if time.isdecimal():  # else "max" or -1
                        least = min(least, int(time) / int(period))
    return least


def control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's groups and of their ancestors, as far as those are mounted."""
    memberships = [line.split(":", 2) for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()]
    for line in os.fsdecode((root / "proc/self/mountinfo").read_bytes()).split("\n"):
        mount, _, filesystem = line.partition(" - ")
        if not filesystem.startswith("cgroup"):
            continue
        kind, *_, options = filesystem.split()
        shown, point = mount.split()[3:5]
        for _, controllers, path in memberships:
            is_its = controller in controllers.split(",") and controller in options.split(",")
            if (is_its if kind == "cgroup" else not controllers) and PurePosixPath(path).is_relative_to(shown):
                own = PurePosixPath(path).relative_to(shown)
                yield from (root / point.lstrip("/") / group for group in (own, *own.parents))
