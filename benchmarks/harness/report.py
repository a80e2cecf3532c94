"""Prints results as they come, and keeps them for JSON."""

from __future__ import annotations

import os
import platform
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.harness.suite import Result, Table


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    model = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    return f"{model}, {cores()} cores, {platform.system()}, Python {platform.python_version()}"


def duration(seconds: float) -> str:
    unit, scale = next(
        pair for pair in (("µs", 1e-6), ("ms", 1e-3), ("s", 1)) if seconds < 999.5 * pair[1] or pair[1] == 1
    )
    return f"{seconds / scale:#.3g}".rstrip(".") + f" {unit}"


def ratios(table: Table, peers: Sequence[str], base: str) -> dict[str, float]:
    """For each case, the time of the fastest of `peers` over that of `base`."""
    return {
        case: min(row[peer].seconds for peer in peers if peer in row) / row[base].seconds
        for case, row in table.items()
        if base in row and any(peer in row for peer in peers)
    }


def spread(title: str, by_case: Mapping[str, float]) -> Iterator[str]:
    if by_case:
        least, most = min(by_case, key=by_case.__getitem__), max(by_case, key=by_case.__getitem__)
        yield (
            f"{title}: {geometric_mean(by_case.values()):.2f}x in geometric mean over {len(by_case)} cases, "
            f"from {by_case[least]:.2f}x ({least}) to {by_case[most]:.2f}x ({most})"
        )


class Report:
    """One suite's. A ratio is a peer's median over the first peer's, and a share is of the fastest `copy`."""

    def __init__(self) -> None:
        self.table: dict[str, Mapping[str, Result]] = {}
        self.failures: list[dict[str, str]] = []
        self._peers: dict[str, str] = {}
        self._conclusions: list[str] = []

    def started(self, peer: str, description: str) -> None:
        if peer not in self._peers:
            self._peers[peer] = description
            print(f"  {peer}: {description}", flush=True)

    def skipped(self, peer: str, reason: str) -> None:
        self.started(peer, f"skipped: {reason}")

    def failed(self, case: str, peer: str, reason: str) -> None:
        self.failures.append({"case": case, "peer": peer, "reason": reason})
        print(f"FAILED {case}, {peer}:\n{textwrap.indent(reason.rstrip(), '    ')}", flush=True)

    @property
    def copy_bandwidth(self) -> float | None:
        return max(
            (result.bytes_moved / result.seconds for result in self.table.get("copy", {}).values()), default=None
        )

    def measured(self, case: str, results: Mapping[str, Result]) -> None:
        self.table[case] = results
        first = next(iter(results.values()))
        cells = []
        for peer, result in results.items():
            cell = f"{peer} {duration(result.seconds):>7}"
            if result is not first:
                cell += f" {result.seconds / first.seconds:5.2f}x"
            if peer.startswith("krn") and result.bytes_moved and self.copy_bandwidth:
                cell += f" {result.bytes_moved / result.seconds / self.copy_bandwidth:4.0%} of copy"
            cells.append(cell + (f" ({result.note})" if result.note else ""))
        print(f"{case:<16} {' | '.join(cells)}", flush=True)

    def concluded(self, lines: Sequence[str]) -> None:
        self._conclusions = [*lines]
        if self.copy_bandwidth:
            self._conclusions.append(f"copy bandwidth: {self.copy_bandwidth / 1e9:.1f} GB/s, read and written")
        for line in self._conclusions:
            print(f"= {line}", flush=True)

    def to_dict(self) -> dict[str, Any]:
        results = {case: {peer: asdict(result) for peer, result in row.items()} for case, row in self.table.items()}
        return {"peers": self._peers, "results": results, "failures": self.failures, "conclusions": self._conclusions}
