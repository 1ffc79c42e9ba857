"""What pictures share. Lines and letters take the colour of the text around them."""

import math
from collections.abc import Iterable

from polysched.views.html import Html, tag

Point = tuple[float, float]

# The width of a letter.
LETTER = 6.7


def canvas(width: float, height: float, description: str, parts: Iterable[Html]) -> Html:
    width, height = math.ceil(width), math.ceil(height)
    font = {"font_family": "Menlo, Consolas, 'DejaVu Sans Mono', monospace", "font_size": 11}
    box = {"width": width, "height": height, "viewBox": f"0 0 {width} {height}"}
    about = {"role": "img", "aria_label": description}
    return tag("svg", *parts, xmlns="http://www.w3.org/2000/svg", fill="currentColor", **box, **font, **about)


def label(text: object, x: float, y: float, anchor: str = "start") -> Html:
    """`y` is the middle of the letters."""
    return tag("text", text, x=round(x), y=round(y + 4), text_anchor=None if anchor == "start" else anchor)


def spelled(*points: Point) -> str:
    return " ".join(f"{round(x, 1):g} {round(y, 1):g}" for x, y in points)


def toward(start: Point, end: Point, distance: float) -> Point:
    share = distance / (math.dist(start, end) or 1)
    return start[0] + share * (end[0] - start[0]), start[1] + share * (end[1] - start[1])


def arrowhead(start: Point, tip: Point, length: float) -> str:
    """The path of a triangle at `tip`, which points away from `start`."""
    x, y = toward(tip, start, length)
    across, along = 0.42 * (tip[1] - y), 0.42 * (x - tip[0])
    return f"M{spelled(tip, (x + across, y + along), (x - across, y - along))}z"
