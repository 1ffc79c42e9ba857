"""A sample of an iteration space as a grid of dots, in SVG and in text."""

from collections.abc import Iterable, Iterator, Mapping
from math import dist

from polysched.views.html import Html, fitting, shortened, size, tag
from polysched.views.sample import Dot, Sample
from polysched.views.svg import LETTER, Point, arrowhead, canvas, label, spelled, toward

RED = "#f0383b"

# Dots are opaque and pale, with dark digits, so they read on any page.
_INK, _PLAIN = "#1b1f24", "#b9c0c9"
_PALETTE = ("#8ec1fb", "#ffb866", "#8fd99b", "#f79ac0", "#c5adf7", "#f0dd6e", "#79d9d6", "#d3b198", "#c3de73")

_LONGEST_NAME = 16

Pair = tuple[Dot, Dot]


class Lattice:
    """A column for each value across, and a row for each statement at each value down.

    A statement that lacks an axis has a column, or rows, to itself.
    """

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        names = list(sample.axes)
        across = [name for name, (_, column) in sample.axes.items() if column is not None]
        down = [name for name, (row, _) in sample.axes.items() if row is not None]

        def place(value: int | None, name: str, having: list[str]) -> tuple[int, int]:
            """Before or after the statements that have the axis, as in the program."""
            after = bool(having) and names.index(name) > names.index(having[0])
            return (0, value) if value is not None else (1 if after else -1, 0)

        keys = {}
        for dot in sample.dots:
            name, (at_row, at_column) = dot.statement, sample.cell(dot)
            keys[dot] = (*place(at_row, name, down), names.index(name)), place(at_column, name, across)
        rows, columns = sorted({row for row, _ in keys.values()}), sorted({column for _, column in keys.values()})
        self._cells = {dot: (rows.index(row), columns.index(column)) for dot, (row, column) in keys.items()}
        self._columns = ["" if apart else str(value) for apart, value in columns]
        self._rows = [
            " ".join([shortened(names[n], _LONGEST_NAME)] * (len(names) > 1) + [str(value)] * (not apart))
            for apart, value, n in rows
        ]
        self._down, self._across = (
            shortened(", ".join(dict.fromkeys(self._iterator(name, side) for name in having)), 2 * _LONGEST_NAME)
            for side, having in enumerate((down, across))
        )
        self._pitch = 38 if max(len(rows), len(columns)) <= 12 else 28 if max(len(rows), len(columns)) <= 20 else 22
        self._radius = {38: 10, 28: 8, 22: 7}[self._pitch]
        self._left = round(LETTER * max(map(len, [f"{self._down} ↓", *self._rows]))) + 8

    def _iterator(self, name: str, side: int) -> str:
        return self._sample.state.statements[name].iterators[self._sample.axes[name][side] or 0]

    def text(self, marks: Mapping[Dot, object]) -> list[str]:
        """An instance without a mark is a full stop."""
        grid = [[""] * len(self._columns) for _ in self._rows]
        for dot, (row, column) in self._cells.items():
            grid[row][column] = str(marks.get(dot, "."))
        corner = " \\ ".join(filter(None, [self._down, self._across]))
        left = max(map(len, [corner, *self._rows]))
        width = max(len(cell) for line in [self._columns, *grid] for cell in line)
        lines = zip([corner, *self._rows], [self._columns, *grid], strict=True)
        return [f"{head:>{left}} | {' '.join(cell.rjust(width) for cell in line)}".rstrip() for head, line in lines]

    def draw(
        self,
        numbers: Mapping[Dot, int],
        arrows: Mapping[Pair, bool],
        room: int,
        *,
        ordered: bool = False,
        marked: tuple[Dot, ...] = (),
        labels: Mapping[Dot, int] | None = None,
    ) -> tuple[Html, int]:
        """The SVG, and how many of the `arrows` have found room in it.

        `numbers` decide the colours, which form a scale if they are `ordered`. The `marked` dots stand out in red.
        The dots show their numbers, unless other `labels` are given.
        """
        parts = [*self._axes(), *self._dots(self._shades(numbers) if ordered else self._colours(numbers))]
        parts += self._marks(marked)
        written = self._labels(numbers if labels is None else labels)
        parts += [written] * (size(written) < room // 2)
        pairs = sorted(arrows, key=lambda pair: max(self._cells[dot] for dot in pair))
        drawn = fitting(map(self._arrow, pairs), room - sum(map(size, parts)) - 800)
        strokes = []
        for solid in True, False:
            own = [way.partition("z") for pair, way in zip(pairs, drawn, strict=False) if arrows[pair] == solid]
            if own:
                line = {"fill": "none", "stroke": "currentColor", "stroke_dasharray": None if solid else "3 2"}
                strokes += [tag("path", d="".join(shaft for _, _, shaft in own), **line)]
                strokes += [tag("path", d="".join(f"{head}z" for head, _, _ in own))]
        faded = tag("g", *strokes, opacity=0.3 if marked else 0.7)
        width = self._left + max(self._pitch * (len(self._columns) + 0.3), LETTER * (len(self._across) + 4))
        height = 34 + self._pitch * (len(self._rows) + 0.3)
        return canvas(width, height, "iteration space", [faded, *parts]), len(drawn)

    def _at(self, row: int, column: int) -> Point:
        return self._left + self._pitch * (column + 0.5), 34 + self._pitch * (row + 0.5)

    def _axes(self) -> Iterator[Html]:
        yield label(f"{self._across} →" if self._across else "", self._left + 8, 8)
        yield label(f"{self._down} ↓" if self._down else "", self._left - 4, 25, "end")
        stride = 1 + int(LETTER * max(map(len, self._columns)) + 4) // self._pitch
        ticks = [label(text, self._at(0, n)[0], 25, "middle") for n, text in enumerate(self._columns)][::stride]
        ticks += [label(text, self._left - 4, self._at(n, 0)[1], "end") for n, text in enumerate(self._rows)]
        yield tag("g", *ticks, opacity=0.75)

    def _dots(self, colours: Mapping[Dot, str]) -> Iterator[Html]:
        """A dot is a line of no length with round ends, which takes a quarter of the bytes of a circle."""
        ways: dict[str, list[str]] = {}
        for dot, cell in self._cells.items():
            ways.setdefault(colours.get(dot, _PLAIN), []).append(f"M{spelled(self._at(*cell))}h0")
        for colour, way in ways.items():
            yield tag("path", d="".join(way), stroke=colour, stroke_width=2 * self._radius, stroke_linecap="round")

    def _labels(self, numbers: Mapping[Dot, int]) -> Html:
        longest = len(str(max(numbers.values(), default=0)))
        font = min(self._radius + 1, round(3.2 * self._radius / longest))
        spots = ((number, *self._at(*self._cells[dot])) for dot, number in numbers.items())
        texts = (tag("text", number, x=round(x), y=round(y + 0.36 * font)) for number, x, y in spots)
        return tag("g", *texts, fill=_INK, font_size=font, text_anchor="middle")

    def _colours(self, numbers: Mapping[Dot, int]) -> dict[Dot, str]:
        """The palette in turn, but for a colour that a neighbouring group has already."""
        at = {self._cells[dot]: number for dot, number in numbers.items()}
        earlier: dict[int, set[int]] = {number: set() for number in sorted(at.values())}
        for (row, column), number in at.items():
            for other in at.get((row - 1, column), number), at.get((row, column - 1), number):
                earlier[max(number, other)].add(min(number, other))
        chosen: dict[int, str] = {}
        for number, neighbours in earlier.items():
            rotated = [_PALETTE[(number + n) % len(_PALETTE)] for n in range(len(_PALETTE))]
            taken = {chosen.get(other) for other in neighbours}
            chosen[number] = next((colour for colour in rotated if colour not in taken), rotated[0])
        return {dot: chosen[number] for dot, number in numbers.items()}

    def _shades(self, numbers: Mapping[Dot, int]) -> dict[Dot, str]:
        """From yellow through green to blue, in 32 steps at most."""
        last = max(max(numbers.values(), default=0), 1)
        steps = {dot: round(31 * number / last) for dot, number in numbers.items()}
        return {dot: f"hsl({52 + 6 * step},72%,{66 + step // 3}%)" for dot, step in steps.items()}

    def _arrow(self, pair: Pair, head: float = 5) -> Html:
        """The paths of the head and of the shaft. One that would run through other dots bows around them."""
        start, end = (self._at(*self._cells[dot]) for dot in pair)
        length = dist(start, end)
        bow = 0 if length < 1.5 * self._pitch else min(0.3, 0.9 * self._pitch / length)
        (x, y), (u, v) = start, end
        middle = (x + u) / 2 + bow * (v - y), (y + v) / 2 - bow * (u - x)
        tail, tip = toward(start, middle, self._radius), toward(end, middle, self._radius + 0.5)
        neck = toward(tip, middle, head - 1)
        shaft = f"Q{spelled(middle, neck)}" if bow else f" {spelled(neck)}"
        return Html(f"{arrowhead(middle if bow else start, tip, head)}M{spelled(tail)}{shaft}")

    def _marks(self, marked: Iterable[Dot]) -> Iterator[Html]:
        dots = list(marked)
        for number, dot in enumerate(dots, 1):
            x, y = self._at(*self._cells[dot])
            yield tag("circle", cx=x, cy=y, r=self._radius, fill=RED)
            yield tag("g", label(number, x, y, "middle"), fill="#fff", font_weight="bold")
        if len(dots) == 2:
            head, _, shaft = self._arrow((dots[0], dots[1]), 9).partition("z")
            yield tag("path", d=shaft, fill="none", stroke=RED, stroke_width=2.5)
            yield tag("path", d=f"{head}z", fill=RED)
