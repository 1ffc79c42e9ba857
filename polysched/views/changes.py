"""What differs between two schedules: in their steps, their trees and their loops."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import cached_property

from polysched.model.state import State
from polysched.passes.step import Step
from polysched.views.highlighting import LOOPS, highlighted
from polysched.views.html import Html, View, fitting, heading, left_out, markup, note, tag
from polysched.views.outline import Outline
from polysched.views.text import loop_text

_CONTEXT = 3
_ELEMENTS = {"+": "ins", "-": "del"}
_SAME = "The trees and the loops are the same."

# A sign and a line.
_Change = tuple[str, str]


class Diff(View):
    """Lines that went (-), came (+), or only moved in or out (~). It is false if no tree or loop differs."""

    def __init__(self, old: State, new: State, old_steps: Sequence[Step], new_steps: Sequence[Step]) -> None:
        self._states = old, new
        pairs = enumerate(zip(old_steps, new_steps, strict=False))
        shared = next((n for n, (a, b) in pairs if a != b), min(len(old_steps), len(new_steps)))
        self._steps = [
            (sign, f".{step}") for sign, own in (("-", old_steps), ("+", new_steps)) for step in own[shared:]
        ]

    @cached_property
    def _sections(self) -> dict[str, list[_Change]]:
        trees = [repr(Outline(state)).split("\n") for state in self._states]
        loops = [loop_text(state).split("\n") for state in self._states]
        sections = {"steps": self._steps, "tree": list(_changes(*trees)), "loops": list(_changes(*loops))}
        return {title: changes for title, changes in sections.items() if changes}

    def __bool__(self) -> bool:
        return bool(self._sections.keys() - {"steps"})

    def __repr__(self) -> str:
        blocks = [[f"{title}:", *map(" ".join, changes)] for title, changes in self._sections.items()]
        return "\n".join([*(line for block in blocks for line in block), *([] if self else [_SAME])])

    def _html(self, room: int) -> Html:
        parts = []
        for title, changes in self._sections.items():
            kept = fitting(map(_line, changes), room // len(self._sections))
            parts += [heading(title), tag("pre", *kept), left_out(len(changes) - len(kept), "line")]
        return markup(*parts, *([] if self else [note(_SAME)]))


def _changes(old: list[str], new: list[str]) -> Iterator[_Change]:
    """The changed lines with a few around them. Lines are matched without their indentation."""
    matcher = SequenceMatcher(None, [line.lstrip() for line in old], [line.lstrip() for line in new])
    lines: list[_Change] = []
    for kind, a, a_end, b, b_end in matcher.get_opcodes():
        if kind == "equal":
            lines += [(" " if x == y else "~", y) for x, y in zip(old[a:a_end], new[b:b_end], strict=True)]
        else:
            lines += [*(("-", line) for line in old[a:a_end]), *(("+", line) for line in new[b:b_end])]
    near = {n + step for n, (sign, _) in enumerate(lines) if sign != " " for step in range(-_CONTEXT, _CONTEXT + 1)}
    for n, line in enumerate(lines if near else []):
        if n in near:
            yield line
        elif n == 0 or n - 1 in near:
            yield " ", "..."


def _line(change: _Change) -> Html:
    sign, text = change
    line = markup(sign, " ", highlighted(text, LOOPS))
    return markup(tag(_ELEMENTS[sign], line) if sign in _ELEMENTS else line, "\n")
