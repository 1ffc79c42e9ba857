"""The explorer's views of one schedule."""

from collections.abc import Mapping

from polysched.errors import Error
from polysched.model.tree import statement_names
from polysched.schedule import Schedule
from polysched.views.colorings import Color
from polysched.views.html import Html, note
from polysched.views.plot import MOST_STATEMENTS

# In bytes. Together, and with the controls, they stay under 100 kB.
_TEXT, _PLOT, _CUDA = 11_000, 36_000, 18_000


def text_panes(schedule: Schedule) -> dict[str, Html]:
    """A schedule that cannot be compiled yet has the reason in place of its CUDA."""
    try:
        cuda = schedule.compile(target="cuda")._summary()._html(_CUDA)
    except Error as error:
        cuda = note(f"{type(error).__name__}: {error}")
    return {"tree": schedule.outline()._html(_TEXT), "loops": schedule.loops()._html(_TEXT), "cuda": cuda}


def plot_pane(schedule: Schedule, color: Color | None, loop: str | None) -> Mapping[str, object]:
    """The plot, and its colourings. If there are too many statements to draw, it has those under `loop`."""
    statements = None
    if loop is not None and len(schedule._state.leaves) > MOST_STATEMENTS:
        statements = statement_names(schedule._state.loop(loop))[:MOST_STATEMENTS]
    try:
        plot = schedule.plot(statements=statements)
        if color in plot.colors and color != plot.color:
            plot = schedule.plot(statements=statements, color=color)
    except Error as error:
        return {"plot": note(error), "colors": [], "color": None}
    return {"plot": plot._html(_PLOT), "colors": list(plot.colors), "color": plot.color}
