"""A dependence graph in SVG: statements in a column, arrows forward on the right, and all others on the left."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from polysched.views.html import Html, shortened, tag
from polysched.views.svg import LETTER, arrowhead, canvas, label

_PITCH, _HALF, _PORT, _LONGEST_LABEL = 56, 16, 11, 40


@dataclass(frozen=True)
class Link:
    """All dependences from one node to another, which are given by position. A `solid` one carries a value."""

    source: int
    sink: int
    text: str
    solid: bool


def graph(nodes: Sequence[str], links: Sequence[Link]) -> Html:
    names = [shortened(node, 56) for node in nodes]
    width = round(LETTER * max(map(len, names))) + 20
    left, left_end = _lanes([link for link in links if link.sink <= link.source])
    right, right_end = _lanes([link for link in links if link.sink > link.source])
    parts = []
    for position, name in enumerate(names):
        y = _middle(position)
        paint = {"fill": "#2f81f7", "fill_opacity": 0.14, "stroke": "#2f81f7"}
        parts += [tag("rect", x=left_end, y=y - _HALF, width=width, height=2 * _HALF, rx=6, **paint)]
        parts += [label(name, left_end + 10, y)]
    for lanes, edge, side in (left, left_end, -1), (right, left_end + width, 1):
        parts += [part for link, offset in lanes.items() for part in _arrow(link, edge, offset, side)]
    return canvas(left_end + width + right_end, _middle(len(nodes) - 1) + _HALF + 2, "dependence graph", parts)


def _middle(position: int) -> int:
    return _HALF + 2 + _PITCH * position


def _lanes(links: Sequence[Link]) -> tuple[dict[Link, int], int]:
    """How far out each link runs, and the width of all. Short links lie inside; a lane has room for its labels."""
    lanes: list[tuple[set[float], list[Link]]] = []
    for link in sorted(links, key=lambda link: abs(link.sink - link.source)):
        low, high = sorted((link.source, link.sink))
        covered = {n / 2 for n in range(2 * low + 1, 2 * high)} or {float(low)}
        if (lane := next((lane for lane in lanes if lane[0].isdisjoint(covered)), None)) is None:
            lanes.append(lane := (set(), []))
        lane[0].update(covered)
        lane[1].append(link)
    offsets: dict[Link, int] = {}
    offset = 22 if links else 2
    for _, members in lanes:
        offsets |= dict.fromkeys(members, offset)
        offset += round(LETTER * min(max(len(link.text) for link in members), _LONGEST_LABEL)) + 14
    return offsets, offset


def _arrow(link: Link, edge: int, offset: int, side: int) -> Iterator[Html]:
    down = 1 if link.sink > link.source else -1
    port = 5 if link.source == link.sink else down * _PORT
    start, end, x = _middle(link.source) + port, _middle(link.sink) - port, edge + side * offset
    bend, turn = x - 5 * side, 5 * down
    way = f"M{edge} {start}H{bend}Q{x} {start} {x} {start + turn}V{end - turn}Q{x} {end} {bend} {end}H{edge}"
    yield tag("path", d=way, fill="none", stroke="currentColor", stroke_dasharray=None if link.solid else "4 3")
    yield tag("path", d=arrowhead((x, end), (edge, end), 7), fill="currentColor")
    y = _middle(link.source) + (0 if link.source == link.sink else down * _PITCH // 2)
    yield label(shortened(link.text, _LONGEST_LABEL), x + 5 * side, y, "start" if side > 0 else "end")
