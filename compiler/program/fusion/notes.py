"""Says for `krn explain` what became of a run of launches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, product

from krn.compiler.program import host
from krn.compiler.program.fusion.costs import Tier
from krn.compiler.program.fusion.parts import Part
from krn.compiler.program.fusion.plans import Plan, outline_of

_CONDITIONS = {"cached": "unless the rows are short, ", "large": "for large arrays, "}


def _listed(words: Iterable[object]) -> str:
    *first, last = map(str, words)
    return f"{', '.join(first)} and {last}" if first else last


def what_is_fused(plans: Sequence[tuple[Tier, Plan]], temporaries: Mapping[str, host.Temporary]) -> Iterator[host.Note]:
    """For the last of the plans."""
    parts = [own for own in plans[-1][1].items if isinstance(own, Part)]
    stored = frozenset().union(*(own.writes for own in parts))
    for part in (own for own in parts if len(own.origins) > 1):
        lines = sorted({own.line for own in part.origins})
        text = f"lines {_listed(lines)}" if len(lines) > 1 else f"{len(part.origins)} launches at line {lines[0]}"
        tier = next(tier for tier, plan in plans if outline_of(part) in plan.outline)
        text = f"{_CONDITIONS[tier] if tier != plans[0][0] else ''}{text} run as one launch"
        gone = (name for own in part.origins for name in own.writes - stored if name in temporaries)
        if labels := sorted({temporaries[name].label for name in gone}):
            text += f", and {_listed(labels)} {'is' if len(labels) == 1 else 'are'} never stored"
        yield host.Note(lines[0], text, is_fused=True)


def why_not(plan: Plan) -> Iterator[host.Note]:
    """For the launches over a domain that are still neighbours."""
    parts = [own for own in plan.items if isinstance(own, Part) and own.axes]
    for part in (own for own in parts if own.obstacle and len(own.origins) == 1 and len(parts) > 1):
        yield host.Note(part.line, f"line {part.line} runs by itself: it {part.obstacle}", is_fused=False)
    for first, second in pairwise(parts):
        pairs = (pair for pair in product(first.origins, second.origins) if pair in plan.reasons)
        pairs = (pair for pair in pairs if pair[0] not in second.origins and pair[1] not in first.origins)
        if not second.obstacle and (pair := min(pairs, key=lambda own: abs(own[1].line - own[0].line), default=None)):
            one, other = (own.line for own in pair)
            both = f"lines {one} and {other}" if one != other else f"two launches at line {one}"
            yield host.Note(other, f"{both} stay apart: {plan.reasons[pair]}", is_fused=False)
