"""Gathers a program's launches into batches, and replays a batch that comes again as a CUDA graph.

A batch ends where the host waits, or at the end of a loop's turn once it is long enough. So the turns of a time loop
give the same few batches, and a second call of a program gives those of the first. Where a loop's turns
repeat themselves, the host works out only the first few.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

from krn.backends.device import Allocation, whole_region
from krn.runtime.faults.watch import Record
from krn.runtime.launching.helpers import launch_helper
from krn.runtime.launching.sites import Site
from krn.runtime.process import COUNTERS
from krn.runtime.programs.frames import Cycle, Queue
from krn.runtime.programs.linking import Link
from krn.runtime.programs.memories import Memory
from krn.runtime.ranks.world import SOLO
from krn.runtime.recent import Recent

_BATCH = 128  # launching a graph costs as much as several of its kernels
_MIN_BATCH, _MAX_NODES = 3, 4096
_KEPT_GRAPHS = 256


@dataclass(frozen=True)
class _Fills:
    """Stands in a batch as a site does."""

    device: Any

    def launch(self, pattern: bytes, sizes: tuple[int], handles: tuple[int], *_: object) -> None:
        self.device.fill(whole_region(Allocation(handles[0], sizes[0], None), sizes[0]), pattern)


@dataclass(frozen=True)
class _Graph:
    play: Callable[[], None]
    first_id: int  # that its launches were captured with
    launches: int
    may_fault: list[tuple[int, int]]  # the place of each such launch in the batch, and among the launches


class Batches(Queue):
    def __init__(self, device: Any, settle: Callable[[], None]) -> None:
        super().__init__(settle)
        self._device, self._fills = device, _Fills(device)
        self._batch: list[tuple[Any, ...]] = []
        self._wheres: list[Any] = []
        self._seen: Recent[int, None] = Recent(_KEPT_GRAPHS)
        self._graphs: Recent[Hashable, _Graph | None] = Recent(_KEPT_GRAPHS)

    def launch(self, link: Link | None, arguments: tuple[Any, ...], where: Any) -> None:
        self._batch.append(arguments)
        self._wheres.append(where)

    def fill(self, memory: Memory[Any], name: str, shape: tuple[int, ...], pattern: bytes) -> None:
        if size := prod(shape) * len(pattern):
            self._batch.append((self._fills, pattern, (size,), (memory.operands[name],)))
            self._wheres.append(None)

    def turn(self, count: int = 1) -> None:
        if len(self._batch) >= _BATCH:
            self.flush()
        super().turn(count)

    def repeat(self, cycle: Cycle, times: int) -> Iterator[int]:
        if times * cycle.launches < 2 * _BATCH:
            return
        self.flush()
        cycle.make()
        batch, wheres, step = self._batch, self._wheres, -(-_BATCH // cycle.launches)
        self.flush()
        yield 1
        if any(run and run[0].may_fault for run in _runs(batch).values()):
            return  # a report names its turn
        for done in range(1, times, step):
            count = min(step, times - done)
            self._batch, self._wheres = batch * count, wheres * count
            self.turn(count * cycle.turns)
            yield done + count

    def flush(self) -> None:
        batch, wheres, self._batch, self._wheres = tuple(self._batch), self._wheres, [], []
        if len(batch) < _MIN_BATCH:
            return _run(batch, wheres)
        key = SOLO.watch.by_thread(self._device, None).own, batch
        if (graph := self._graphs.get(key)) is None and key not in self._graphs and hash(key) in self._seen:
            graph = self._graphs.add(key, self._capture(key[0], batch, wheres))
        if graph is None:
            self._seen.add(hash(key), None)
            return _run(batch, wheres)
        return self._play(graph, key[0], batch, wheres)

    def _capture(self, record: Record, batch: tuple[Any, ...], wheres: list[Any]) -> _Graph | None:
        """The batch has run before, so its code is loaded and its scratch memory is there."""
        runs = _runs(batch)
        executables = [run[0].executable for run in runs.values() if run]
        if not executables or len(batch) > _MAX_NODES or not all(own.is_replayable for own in executables):
            return None
        may_fault = [(place, k) for k, (place, run) in enumerate(runs.items()) if run and run[0].may_fault]
        if may_fault:
            SOLO.watch.make_room(record, len(batch))  # now, as the host cannot wait during a capture
        first_id, launches = SOLO.calls + 1, COUNTERS.launches
        play = self._device.graph(partial(_run, batch, wheres))
        COUNTERS.launches = launches
        return _Graph(play, first_id, len(runs), may_fault)

    def _play(self, graph: _Graph, record: Record, batch: tuple[Any, ...], wheres: list[Any]) -> None:
        first_id = SOLO.calls + 1
        SOLO.calls += graph.launches
        COUNTERS.launches += graph.launches
        if graph.may_fault:
            SOLO.watch.make_room(record, len(batch))
            for place, number in graph.may_fault:
                record.pending[first_id + number] = batch[place][0].launch_shape, batch[place][2], wheres[place]
        graph.play()
        if graph.may_fault:
            ids = graph.first_id, graph.first_id + graph.launches - 1
            launch_helper("relabel_fault", self._device, [record.allocation.handle], *ids, first_id - graph.first_id)


def _runs(batch: Sequence[tuple[Any, ...]]) -> dict[int, Any]:
    """Of the launches, by their places."""
    return {place: site.runs[integers] for place, (site, _, integers, _) in enumerate(batch) if isinstance(site, Site)}


def _run(batch: tuple[Any, ...], wheres: list[Any]) -> None:
    for (site, values, integers, operands), where in zip(batch, wheres, strict=True):
        site.launch(values, integers, operands, (), where)
