"""Why each step of a schedule was taken, and what was assumed or given up."""

import textwrap
from collections.abc import Sequence

from polysched.passes.step import Step
from polysched.views.highlighting import LOOPS, highlighted
from polysched.views.html import Html, View, fitting, heading, left_out, markup, note, tag

_NO_STEPS = "No steps: this is the source's order."
_NO_REASON = "Taken by hand, or replayed."
_NOTES = "Assumed or given up:"


class Explanation(View):
    """`reasons` pairs each step with why `auto` took it, which is empty for any other step."""

    def __init__(self, steps: Sequence[Step], reasons: Sequence[str], notes: Sequence[str]) -> None:
        self.reasons = tuple(zip(steps, reasons, strict=True))
        self.notes = tuple(notes)

    def __repr__(self) -> str:
        lines = [] if self.reasons else [_NO_STEPS]
        for number, (step, reason) in enumerate(self.reasons, 1):
            lines += [f"{number}. {step}", _wrapped(reason or _NO_REASON, " " * len(f"{number}. "))]
        if self.notes:
            lines += [_NOTES, *(_wrapped(text, "- ") for text in self.notes)]
        return "\n".join(lines)

    def _html(self, room: int) -> Html:
        steps = fitting((_item(step, reason) for step, reason in self.reasons), room * 3 // 4)
        parts = [tag("ol", *steps) if self.reasons else note(_NO_STEPS)]
        parts.append(left_out(len(self.reasons) - len(steps), "step"))
        if self.notes:
            notes = fitting((tag("li", text) for text in self.notes), room // 4)
            parts += [heading(_NOTES), tag("ul", *notes), left_out(len(self.notes) - len(notes), "note")]
        return markup(*parts)


def _item(step: Step, reason: str) -> Html:
    return tag("li", tag("code", highlighted(str(step), LOOPS)), tag("div", reason) if reason else note(_NO_REASON))


def _wrapped(text: str, start: str) -> str:
    return textwrap.fill(text, 100, initial_indent=start, subsequent_indent=" " * len(start), break_long_words=False)
