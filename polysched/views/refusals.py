"""A refusal with its two instances drawn on the iteration space, and the errors of `why_not` that show it."""

from functools import cached_property
from typing import cast

from polysched.analysis.dependences import dependences
from polysched.errors import DeviceLimit, IllegalSchedule, Instance
from polysched.model.state import State
from polysched.model.tree import statement_names
from polysched.polyhedra.context import budget, locked
from polysched.polyhedra.sets import at_sizes, only
from polysched.views.html import Html, View, markup, note, tag
from polysched.views.lattice import Lattice, Pair
from polysched.views.plot import conditions
from polysched.views.sample import Dot, Sample, lay_out, sample, small_sizes

_SIZE, _WINDOW = 6, (6, 10)
_REWRITTEN = "The step would make these instances, so there is no space to draw them on."


class Witness(View):
    """`state` is the one that the refused step was asked of."""

    def __init__(self, state: State, error: IllegalSchedule | DeviceLimit) -> None:
        self._state, self._error = state, error
        self._kind, self._ends, self._sizes = "DeviceLimit", list[Instance](), dict[str, int]()
        if isinstance(error, IllegalSchedule):
            self._kind, self._sizes = "IllegalSchedule", dict(error.sizes)
            self._ends = [end for end in (error.source, error.sink) if end is not None]
        self._dots = tuple(dict.fromkeys(map(Dot.of, self._ends)))

    @cached_property
    @locked
    def _space(self) -> tuple[Sample, dict[Pair, bool]] | None:
        """A refusal has the smallest sizes. Larger ones show more, and are used if the pair is dependent there too."""
        state = self._state
        if not self._ends or not all(map(self._is_known, self._ends)):
            return None
        names = [name for name in statement_names(state.tree) if any(end.statement == name for end in self._ends)]
        layout = lay_out([state.statements[name] for name in names], self._axes())
        with budget("drawing the refusal"):
            large = {name: n for name, n in self._sizes.items() if name in state.sizes.symbols and n > _SIZE}
            sizes = small_sizes(state, large, _SIZE)
            if not self._is_dependent(sizes):
                sizes = small_sizes(state, self._sizes, _SIZE)
            found = sample(state, sizes, layout, _WINDOW, self._dots)
            return (found, found.arrows()[0]) if all(dot in found.dots for dot in self._dots) else None

    def _is_known(self, end: Instance) -> bool:
        statement = self._state.statements.get(end.statement)
        return statement is not None and statement.iterators == tuple(end.iterators)

    def _axes(self) -> list[str]:
        """Two iterators of the deeper instance. Those in which the instances differ come first."""
        deep, other = sorted([self._ends[0], self._ends[-1]], key=lambda end: -len(end.iterators))
        names = sorted(deep.iterators, key=lambda name: other.iterators.get(name) == deep.iterators[name])[:2]
        return [name for name in deep.iterators if name in names]

    def _is_dependent(self, sizes: dict[str, int]) -> bool:
        source, sink = self._dots[0], self._dots[-1]
        links = dependences(self._state, {source.statement, sink.statement})
        between = (link.relation for link in links if (link.source, link.sink) == (source.statement, sink.statement))
        return any(not only(at_sizes(pairs, sizes).wrap(), source.values + sink.values).is_empty() for pairs in between)

    def _caption(self, found: Sample) -> str:
        ends = " must run before ".join(f"({n}) {end}" for n, end in enumerate(self._ends, 1))
        return " ".join([f"{ends}.", *conditions(found, "as in the refusal")])

    def __repr__(self) -> str:
        message = f"{self._kind}: {self._error}"
        if self._space is None:
            return message
        found = self._space[0]
        grid = Lattice(found).text({dot: n for n, dot in enumerate(self._dots, 1)})
        return "\n".join([message, *(f"  {line}" for line in [*grid, self._caption(found)])])

    def _html(self, room: int) -> Html:
        first, *rest = str(self._error).split("\n")
        lines = [tag("div", tag("b", self._kind), " ", first), *(tag("div", line.strip()) for line in rest[:8])]
        message = tag("div", *lines, class_="refused")
        if self._space is None:
            return markup(message, note(_REWRITTEN) if self._ends else "")
        found, arrows = self._space
        svg, _ = Lattice(found).draw({}, arrows, room // 2, marked=self._dots)
        return markup(message, svg, note(self._caption(found)))


class _DrawnError(Exception):
    """`str` gives the message, as of any error. `repr` and a notebook add the picture."""

    _view: Witness

    def __repr__(self) -> str:
        return repr(self._view)

    def _repr_html_(self) -> str:
        return self._view._repr_html_()


class IllegalStep(_DrawnError, IllegalSchedule):
    """An `IllegalSchedule` that `why_not` has returned."""


class StepOverLimit(_DrawnError, DeviceLimit):
    """A `DeviceLimit` that `why_not` has returned."""


def drawn(state: State, error: IllegalSchedule | DeviceLimit) -> IllegalSchedule | DeviceLimit:
    """`error`, with all its fields, as a value that draws itself on the iteration space of `state`."""
    kind = IllegalStep if isinstance(error, IllegalSchedule) else StepOverLimit
    shown = Exception.__new__(kind, *error.args)
    vars(shown).update(vars(error), _view=Witness(state, error.with_traceback(None)))
    return cast(IllegalSchedule | DeviceLimit, shown)
