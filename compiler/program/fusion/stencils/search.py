"""Walks a program's host IR for time loops and chains, and notes why any that looks like one stays as it is."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from krn.compiler.nest.model import Refused
from krn.compiler.program import host
from krn.compiler.program.fusion.context import Context
from krn.compiler.program.fusion.stencils.chains import fuse_chain, launched_on
from krn.compiler.program.fusion.stencils.loops import tile_loop
from krn.compiler.program.fusion.stencils.region import RefusedAt

_MAX_LAUNCHES = 16  # in a pipeline
# A kernel is compiled once however often it is launched, but once for each launch in a pipeline. So these bound a first
# call's time: for each of the program's kernels, how many launches may be in chains, and how many may be looked at.
_FUSED, _EXAMINED = 3, 16
_IN_CHAINS = host.Launch | host.Allocate | host.Fill | host.Free | host.Guard


def find_pipelines(body: host.Block, context: Context) -> host.Block:
    return _Search(context).block(body, {own.name for own in context.program.signature.accessors}, repeats=False)


def _used(block: host.Block) -> set[str]:
    """The buffers whose contents may matter to it."""
    found = launched_on(block)
    for own in host.walk(block):
        found |= {own.first, own.second} if isinstance(own, host.Swap) else set()
        found |= {own.cell} if isinstance(own, host.Fetch) else set()
    return found


def _launches(block: host.Block) -> list[host.Launch]:
    return [own for own in host.walk(block) if isinstance(own, host.Launch)]


class _Search:
    def __init__(self, context: Context) -> None:
        self._context = context
        kernels = len(context.program.kernels) + 1
        self._may_fuse, self._may_examine = _FUSED * kernels, _EXAMINED * kernels
        self._explained: set[int] = set()  # the launches of chains whose refusal has a note, by identity

    def block(self, block: host.Block, later: set[str], repeats: bool) -> host.Block:
        """`later` has the buffers that are needed outside the block. One that `repeats` is inside a loop."""

        def live(begin: int, end: int) -> set[str]:
            return later | _used(block[end:]) | _used(block[:begin] if repeats else ())

        out, at = list[host.Statement](), 0
        while at < len(block):
            statement, end = block[at], at + 1
            if isinstance(statement, host.For | host.Loop):
                out += self._loop(statement, live(at, end), repeats)
            elif isinstance(statement, host.If):
                needed = live(at, end) | _used((statement,) if repeats else ())  # a loop may come to the other branch
                out.append(host.map_blocks(statement, partial(self.block, later=needed, repeats=repeats)))
            else:
                fused, end = self._longest_chain(block, at, live, repeats)
                out += fused
            at = end
        return tuple(out)

    def _has_axes(self, launch: host.Launch) -> bool:
        return bool(self._context.program.kernels[launch.kernel].domain)

    def _loop(self, loop: host.For | host.Loop, live: set[str], repeats: bool) -> host.Block:
        launches = list(filter(self._has_axes, _launches(loop.body)))
        try:
            if launches and not any(isinstance(own, host.For | host.Loop) for own in host.walk(loop.body)):
                if isinstance(loop, host.Loop):
                    raise Refused("it is a `while`, whose turns are not counted ahead")
                if len(launches) > _MAX_LAUNCHES:
                    raise Refused(f"a turn has more than {_MAX_LAUNCHES} launches")
                return tile_loop(loop, live, self._context, repeats)
        except Refused as refusal:
            self._context.note(launches[0].span.line, f"this loop takes one turn at a time: {refusal}")
        return (host.map_blocks(loop, partial(self.block, later=live, repeats=True)),)

    def _longest_chain(
        self, block: host.Block, begin: int, live: Callable[[int, int], set[str]], repeats: bool
    ) -> tuple[host.Block, int]:
        """That begins there, and its end. If there is none, the statements up to the next launch's end as they are."""
        end, places = begin, list[int]()
        while end < len(block) and isinstance(block[end], _IN_CHAINS) and len(places) < _MAX_LAUNCHES:
            places += [end] * isinstance(block[end], host.Launch)
            end += 1
        after_first, launches, reason = (
            places[0] + 1 if places else max(end, begin + 1),
            _launches(block[begin:end]),
            "",
        )
        while len(places) > 1 and self._has_axes(launches[0]):
            end = places[-1] + 1
            while end < len(block) and isinstance(block[end], host.Free):
                end += 1
            if len(places) > min(self._may_fuse, self._may_examine):
                reason = "so many launches of so few kernels would take too long to compile; write a loop"
                break
            self._may_examine -= len(places)
            try:
                fused = fuse_chain(block[begin:end], live(begin, end), self._context, repeats)
            except RefusedAt as refusal:
                reason = str(refusal)
                culprit = next((at for at in range(begin, end) if block[at] is refusal.statement), end - 1)
                places = [at for at in places[:-1] if at < culprit]
            except Refused as refusal:
                reason = str(refusal)
                break
            else:
                self._may_fuse -= len(places)
                return fused, end
        if reason and id(launches[0]) not in self._explained:
            self._context.note(launches[0].span.line, f"no pipeline begins here: {reason}")
        self._explained |= set(map(id, launches if reason else ()))
        return block[begin:after_first], after_first
