"""A split as SVG: a row for each kernel, with its domain and then each buffer's parts and halos."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from krn.compiler.boxes import describe, whole
from krn.compiler.signature import Box
from krn.runtime.planning.explanation import Explanation
from krn.runtime.planning.placement import Layout
from krn.runtime.planning.splits import grid_of

_SIDE, _GAP, _HEADING = 280, 30, 50
_THINNEST = 4  # a halo of one row would not show at scale
_LABELLED_FROM = 22


@dataclass(frozen=True)
class Panel:
    title: str
    box: Box
    parts: Layout
    halos: tuple[tuple[int, int, Box], ...] = ()  # receiver, sender, box


def panels(domain: Box, explanation: Explanation) -> list[Panel]:
    buffers = [
        Panel(
            f"{own.name}{list(own.shape)}",
            whole(own.shape),
            own.home,
            tuple((sent.target, sent.source, sent.box) for sent in explanation.transfers if sent.buffer == own.name),
        )
        for own in explanation.buffers
        if own.shape and 0 not in own.shape
    ]
    return [Panel(f"work-items {describe(domain)}", domain, explanation.parts), *buffers]


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    spelled = {
        name.replace("_", "-"): f"{value:g}" if isinstance(value, float) else str(value)
        for name, value in attributes.items()
    }
    element = SubElement(parent, tag, spelled)
    element.text = text
    return element


def _colour(rank: int, lightness: int) -> str:
    return f"hsl({round(210 + rank * 137.5) % 360}, 65%, {lightness}%)"  # the golden angle keeps neighbours apart


def _shown_axes(panel: Panel) -> list[int]:
    """Of more than two, those with the most cuts."""
    cuts = grid_of(panel.parts)
    return sorted(sorted(range(len(panel.box)), key=lambda axis: -cuts[axis])[:2])


def _spans(panel: Panel, box: Box) -> Iterator[tuple[float, float]]:
    """Where a box begins and how long it is: across, and then down."""
    axes = _shown_axes(panel)
    longest = max((panel.box[axis][1] - panel.box[axis][0] for axis in axes), default=1)
    for axis in reversed(axes):
        origin, extent = panel.box[axis][0], panel.box[axis][1] - panel.box[axis][0]
        side = _SIDE * max(extent / longest, 0.25)
        length = max((box[axis][1] - box[axis][0]) * side / extent, _THINNEST)
        yield min((box[axis][0] - origin) * side / extent, side - length), length
    yield from [(0.0, _SIDE / 4)] * (2 - len(axes))


def _draw(group: Element, panel: Panel) -> None:
    seen = f", axes {' and '.join(map(str, _shown_axes(panel)))}" if len(panel.box) > 2 else ""
    _add(group, "text", panel.title + seen, y=-8)
    parts = [(rank, part) for rank, part in enumerate(panel.parts) if part is not None][::-1]
    shapes = [(part, _colour(rank, 85), f"rank {rank}: {describe(part)}") for rank, part in parts]
    shapes += [
        (box, _colour(to, 40), f"halo {describe(box)}: rank {to} from rank {peer}") for to, peer, box in panel.halos
    ]
    for index, (box, fill, tip) in enumerate(shapes):
        (x, width), (y, height) = _spans(panel, box)
        style = {"stroke": "white"} if index < len(parts) else {"fill_opacity": 0.7}
        _add(_add(group, "rect", x=x, y=y, width=width, height=height, fill=fill, **style), "title", tip)
    for (across, down), rank in {tuple(_spans(panel, part)): rank for rank, part in parts}.items():
        if min(across[1], down[1]) >= _LABELLED_FROM:
            _add(
                group, "text", str(rank), x=across[0] + across[1] / 2, y=down[0] + down[1] / 2 + 4, text_anchor="middle"
            )


def as_svg(rows: dict[str, list[Panel]]) -> str:
    width = _GAP + max(2, *map(len, rows.values())) * (_SIDE + _GAP)
    height = len(rows) * (_HEADING + _SIDE + _GAP) + _GAP
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}", width=str(width))
    svg.set("style", "font: 13px sans-serif")
    _add(svg, "rect", width=width, height=height, fill="white")
    for row, (name, own) in enumerate(rows.items()):
        top = row * (_HEADING + _SIDE + _GAP) + _HEADING
        _add(svg, "text", f"kernel {name} on {len(own[0].parts)} ranks", x=_GAP, y=top - 28, font_weight="bold")
        for column, panel in enumerate(own):
            _draw(_add(svg, "g", transform=f"translate({_GAP + column * (_SIDE + _GAP)} {top})"), panel)
    _add(svg, "text", "Pale: a rank's part. Dark: what the rank of that colour receives.", x=_GAP, y=height - 20)
    indent(svg)
    return tostring(svg, "unicode") + "\n"
