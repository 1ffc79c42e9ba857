"""The widget. All its state is here: the page shows `_shown`, and sends back what is clicked."""

from importlib.resources import files
from typing import Any

import anywidget
import traitlets

from polysched.errors import ArgumentError, DeviceLimit, Error, IllegalSchedule
from polysched.explorer.history import History
from polysched.explorer.step_text import call_text, called, code, read_calls
from polysched.model.tree import leaves, statement_names
from polysched.passes.step import Step
from polysched.schedule import Pass, Schedule
from polysched.views.colorings import Color
from polysched.views.html import Html, note, shortened, style_sheet, tag
from polysched.views.plot import MOST_STATEMENTS
from polysched.views.refusals import Witness

_HERE = files("polysched.explorer")
# In bytes. Together, and with the controls, the panes stay under 100 kB.
_TEXT_ROOM, _PLOT_ROOM, _CUDA_ROOM = 11_000, 36_000, 18_000
_REFUSAL_ROOM = 16_000
_LONGEST_CALL = 2_000

# Each move is verified in full, so a loop with more statements than this waits until it is picked.
_MOST_UNASKED = 40


class Explorer(anywidget.AnyWidget):
    """What `explore` returns. Whatever the page can do, a method can too, and the page follows."""

    _esm = (_HERE / "widget.js").read_text(encoding="utf-8")
    _css = style_sheet() + (_HERE / "widget.css").read_text(encoding="utf-8")

    _shown = traitlets.Dict().tag(sync=True)

    def __init__(self, schedule: Schedule) -> None:
        super().__init__()
        self._history = History(schedule)
        self._loop: str | None = None
        self._color: Color | None = None
        self._answers = 0
        self._show()
        self.on_msg(self._receive)

    @property
    def schedule(self) -> Schedule:
        """The schedule on show."""
        return self._history.schedule

    @property
    def code(self) -> str:
        """Python that makes `schedule` from `program`."""
        return code(self.schedule)

    def select(self, loop: str) -> None:
        """Offer the steps that are legal at `loop`."""
        self._loop = self.schedule._state.loop(loop).name
        self._show(panes=False)

    def apply(self, step: Step | Pass | str) -> None:
        """Take a step, a pass, or a call such as "tile(i=16)". A refusal is raised, and changes nothing."""
        self._history.extend(self._typed(step) if isinstance(step, str) else self.schedule.apply(step))
        self._show()

    def go(self, position: int) -> None:
        """Show the schedule after the first `position` steps. The later ones stay until another is taken."""
        last = len(self._history.steps)
        if type(position) is not int or not 0 <= position <= last:
            raise ArgumentError(f"the history goes from 0 to {last}, not to {position!r}", argument="position")
        self._history.position = position
        self._show()

    def undo(self) -> None:
        self.go(max(self._history.position - 1, 0))

    def redo(self) -> None:
        self.go(min(self._history.position + 1, len(self._history.steps)))

    def _typed(self, text: str) -> Schedule:
        if len(text) > _LONGEST_CALL:
            raise ArgumentError(f"a typed step may have {_LONGEST_CALL} characters, not {len(text)}")
        if len(calls := read_calls(text)) > 1:
            raise ArgumentError(f"expected one step, such as tile(i=16), not {text!r}")
        return called(self.schedule, calls[0])

    def _paint(self, color: Color) -> None:
        self._color = color
        self._show(panes=False)

    def _receive(self, widget: object, message: dict[str, Any], buffers: object) -> None:
        """The page waits for an answer, so it gets one even if the action fails."""
        actions: dict[str, Any] = {"select": self.select, "apply": self.apply, "go": self.go, "color": self._paint}
        try:
            actions[message["action"]](message["value"])
        except (IllegalSchedule, DeviceLimit) as refusal:
            self._answer(problem=Witness(self.schedule._state, refusal)._html(_REFUSAL_ROOM))
        except BaseException as error:
            self._answer(problem=_problem(error))
            if not isinstance(error, Error):
                raise

    def _show(self, panes: bool = True) -> None:
        history, schedule = self._history, self.schedule
        loops = list(schedule.loops())
        if self._loop not in loops:
            # After `tile` or `split`, the selection passes to the first loop that came of it.
            successors = [name for name in loops if self._loop and name.startswith(f"{self._loop}.")]
            self._loop = next((name for name in successors + loops if self._is_small(name)), None)
        try:
            moves, problem = schedule.moves(self._loop), Html()
        except Error as error:
            moves, problem = [], _problem(error)
        self._answer(
            **(_text_panes(schedule) if panes else {}),
            **_plot_pane(schedule, self._color, self._loop),
            names=loops,
            loop=self._loop,
            moves=[call_text(step) for step in moves],
            steps=[shortened(str(step), 80) for step in history.steps],
            position=history.position,
            reason=schedule._reasons[-1] if schedule.steps else "",
            code=self.code,
            problem=problem,
        )

    def _is_small(self, loop: str) -> bool:
        return len(leaves(self.schedule._state.loop(loop))) <= _MOST_UNASKED

    def _answer(self, **changes: object) -> None:
        self._answers += 1
        self._shown = {**self._shown, **changes, "answer": self._answers}

    def __repr__(self) -> str:
        return f"{self.code}\n\n{self.schedule!r}"

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """Where no kernel runs, as in an exported notebook, the schedule stands in for the widget."""
        if bundle := super()._repr_mimebundle_(**options):
            bundle[0].update({"text/plain": repr(self), "text/html": self.schedule._repr_html_()})
        return bundle


def _problem(error: BaseException) -> Html:
    return tag("div", tag("b", type(error).__name__), " ", error, class_="refused")


def _text_panes(schedule: Schedule) -> dict[str, Html]:
    """A schedule that cannot be compiled yet has the reason in place of its CUDA."""
    try:
        cuda = schedule.compile(target="cuda")._summary()._html(_CUDA_ROOM)
    except Error as error:
        cuda = note(f"{type(error).__name__}: {error}")
    return {"tree": schedule.outline()._html(_TEXT_ROOM), "loops": schedule.loops()._html(_TEXT_ROOM), "cuda": cuda}


def _plot_pane(schedule: Schedule, color: Color | None, loop: str | None) -> dict[str, object]:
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
    return {"plot": plot._html(_PLOT_ROOM), "colors": list(plot.colors), "color": plot.color}
