"""The iteration space at small sizes, coloured by tile, block, thread or time, with its dependences."""

import textwrap
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from polysched.errors import ArgumentError
from polysched.model.index import Call
from polysched.model.state import State
from polysched.model.tree import Place, statement_names
from polysched.polyhedra.context import budget, locked
from polysched.views.colorings import COLORS, Color, key, numbered, offered
from polysched.views.html import ROOM, Html, View, counted, markup, note, shortened
from polysched.views.lattice import Lattice
from polysched.views.sample import Dot, Sample, check_size, lay_out, moving_iterators, sample, small_sizes

MOST_STATEMENTS, MOST_ROWS, MOST_COLUMNS = 6, 24, 32

_MEANINGS = {
    "tile": "Equal numbers are in one tile.",
    "block": "Equal numbers run in one block.",
    "thread": "Equal numbers run in the same thread of a block.",
    "time": "Numbers give the order in time; equal ones may run at once.",
}
_LACKING = {"tile": "is tiled or split", "block": "is bound to a block axis", "thread": "is bound to a thread axis"}


class Picture(View):
    """A sample of a space under a caption, as a grid of numbers or of coloured dots."""

    _sample: Sample
    _numbers: dict[Dot, int]

    @abstractmethod
    def _caption(self) -> str: ...

    @abstractmethod
    def _drawn(self, room: int) -> tuple[Html, list[str]]:
        """The SVG, and the sentences that the caption needs beside it."""

    @property
    def svg(self) -> str:
        """The picture as the text of a file."""
        if not self._sample.dots:
            raise ArgumentError(f"there is nothing to draw. {self._caption()}")
        return str(self._drawn(ROOM)[0])

    def __repr__(self) -> str:
        grid = Lattice(self._sample).text(self._numbers) if self._sample.dots else []
        return "\n".join([*grid, *textwrap.wrap(self._caption(), 100)])

    def _html(self, room: int) -> Html:
        svg, legend = self._drawn(room - 1500) if self._sample.dots else (Html(), [])
        return markup(svg, note(" ".join([self._caption(), *legend])))


class Plot(Picture):
    """What `Schedule.plot` returns."""

    @locked
    def __init__(
        self,
        state: State,
        sizes: Mapping[str, int],
        color: Color | None = None,
        statements: str | Sequence[str] | None = None,
        axes: str | Sequence[str] | None = None,
        arrows: bool = True,
    ) -> None:
        names = _statements(state, statements)
        self._omitted = len(state.leaves) - len(names) if statements is None else 0
        layout = lay_out([state.statements[name] for name in names], _axes(state, names, axes))
        places = [place for name in names for place in state.places_of(name)]
        with budget("plotting the iteration space"):
            self.colors = tuple(offered(state, places))
            if color is not None and color not in self.colors:
                cause = f"no loop in view {_LACKING[color]}" if color in COLORS else "there is no such colouring"
                choices = ", ".join(self.colors)
                raise ArgumentError(f"cannot colour by {color!r}: {cause}; choose from {choices}", argument="color")
            window = MOST_ROWS // max(len(names), 1), MOST_COLUMNS
            self._sample = sample(state, chosen_sizes(state, sizes, places), layout, window)
            self.color, self._numbers = _colouring(self._sample, (color,) if color else self.colors)
            self._arrows, self._is_all = self._sample.arrows() if arrows else ({}, True)

    def __repr__(self) -> str:
        kinds = Counter(self._kind(*pair) for pair in self._arrows)
        arrows = [f"{kind}: {counted(count, 'pair')}" for kind, count in kinds.most_common(8)]
        if len(kinds) > len(arrows):
            arrows.append(f"... and {counted(len(kinds) - len(arrows), 'more kind')} of pair")
        return "\n".join([super().__repr__(), *arrows])

    def _kind(self, source: Dot, sink: Dot) -> str:
        cells = zip(self._sample.cell(source), self._sample.cell(sink), strict=True)
        steps = [str(b - a) for a, b in cells if a is not None and b is not None]
        return f"{source.statement} -> {sink.statement}" + (f" by ({', '.join(steps)})" if steps else "")

    def _drawn(self, room: int) -> tuple[Html, list[str]]:
        svg, shown = Lattice(self._sample).draw(self._numbers, self._arrows, room, ordered=self.color == "time")
        legend = [] if all(self._arrows.values()) else ["A dashed arrow carries no value."]
        if shown < len(self._arrows):
            legend.append(f"Only the first {shown} of {len(self._arrows)} arrows are drawn.")
        return svg, legend

    def _caption(self) -> str:
        meaning = _MEANINGS[self.color] if self._sample.dots else "No instance runs."
        omitted = [f"It leaves out {counted(self._omitted, 'statement')}; see statements=."] * bool(self._omitted)
        thinned = ["Of a dense dependence, only each instance's first arrow is kept."] * (not self._is_all)
        return " ".join([meaning, *conditions(self._sample), *omitted, *thinned])


@locked
def conditions(found: Sample, hidden: str = "at its first value") -> list[str]:
    """Sentences on what part of the space is in view."""
    state = found.state
    sizes = ", ".join(f"{name} = {found.sizes[name]}" for name in state.sizes.symbols)
    others: dict[str, None] = {}  # The iterators that are on neither axis.
    for name, axes in found.axes.items():
        statement = state.statements[name]
        others |= {x: None for x in moving_iterators(statement) if statement.iterators.index(x) not in axes}
    return [
        *[f"{shortened(sizes, 120)}."] * bool(sizes),
        *[f"{shortened(', '.join(others), 80)}: {hidden}."] * bool(others),
        *["The space goes on beyond the picture."] * found.is_cut,
    ]


def _statements(state: State, given: str | Sequence[str] | None) -> list[str]:
    names = statement_names(state.tree)
    if given is None:
        return names[:MOST_STATEMENTS]
    wanted = _names(given, names, "statement", MOST_STATEMENTS, "statements")
    return [name for name in names if name in wanted]


def _axes(state: State, names: Sequence[str], given: str | Sequence[str] | None) -> list[str]:
    known = list(dict.fromkeys(iterator for name in names for iterator in state.statements[name].iterators))
    return [] if given is None else _names(given, known, "iterator", 2, "axes")


def _names(given: object, known: list[str], noun: str, most: int, argument: str) -> list[str]:
    names: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    for name in names:
        if not isinstance(name, str) or name not in known:
            listed = shortened(", ".join(known), 300) or "none"
            raise ArgumentError(f"there is no {noun} {name!r}; the {noun}s are {listed}", argument=argument)
    if not 1 <= len(set(names)) == len(names) <= most:
        raise ArgumentError(f"{argument} takes from 1 to {most} different {noun}s, not {given!r}", argument=argument)
    return names


def chosen_sizes(state: State, given: Mapping[str, int], places: Sequence[Place]) -> dict[str, int]:
    """A size that is not given is 8, or a tile and a half where that is more and still fits."""
    symbols = state.sizes.symbols
    atoms = (atom for place in places for value in key(state, place, "tile") for atom, _ in value.terms)
    tile = max((atom.operands[1].constant for atom in atoms if isinstance(atom, Call)), default=0)
    values = {name: check_size(state, name, value) for name, value in given.items()}
    sizes = small_sizes(state, values, min(max(8, tile + tile // 2), 20))
    return state.sizes.complete({name: sizes[name] for name in symbols})


def _colouring(found: Sample, colors: Sequence[Color]) -> tuple[Color, dict[Dot, int]]:
    """The first of these that tells some dots apart, with hardware before tiles."""
    for color in sorted(colors, key=("block", "thread", "tile", "time").index):
        numbers = numbered(found, color)
        if any(numbers.values()):
            break
    return color, numbers
